"""Learns how a route's episodes grow and when they end, to say how much cache they will need."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rollgym.core.settings import Limits

Floats = NDArray[np.float64]

#: How many turns ahead a forecast looks.
HORIZON = 64
#: Until some have ended, episodes are taken to last this long, or as long as any has so far.
_ASSUMED_TURNS = 8
#: The most that an agent is assumed to grow in a turn, before any has been seen to.
_ASSUMED_GROWTH = 2048
#: The counts are halved after so many episodes, since a policy that is being trained changes its habits.
_MEMORY = 1024
#: How many turns of the route's mean growth weigh against an episode's own.
_PRIOR_TURNS = 2


class _Tables(NamedTuple):
    """By an episode's turn, and then by turns ahead."""

    #: The chance that it is still playing.
    alive: Floats
    #: How many tokens it has gained, if it is.
    gained: Floats
    #: The mean gain of one turn.
    growth: float
    most_gained: float


class Forecast:
    """A `cautious` one assumes fast growth until it has seen some, for episodes that are hard to pause."""

    def __init__(self, limits: Limits, *, cautious: bool) -> None:
        self._limits, self._cautious = limits, cautious
        #: By turn: how many episodes went on, the tokens that those gained, and how many ended.
        self._went_on, self._gained, self._ended = Counter[int](), Counter[int](), Counter[int]()
        self._episodes = 0
        self._prompt: dict[int, int] = {}
        #: How many tokens of a first prompt the one before it did not hold, on average.
        self.new_in_prompt: float | None = None
        self._prompts = 0
        #: Goes up whenever the forecast changes, which is at every turn at first, and then ever more rarely.
        self.revision = 0
        self._notes, self._notes_until_revision = 0, 1
        self._tables = self._tabulate()

    def note_start(self, blocks: dict[int, int]) -> None:
        """Take in an episode's first prompt, as `blocks_of` cuts it."""
        new = sum(length for block, length in blocks.items() if block not in self._prompt)
        self._prompt, self._prompts = blocks, self._prompts + 1
        usual = self.new_in_prompt or 0.0
        self.new_in_prompt = usual + (new - usual) / min(self._prompts, _MEMORY)
        if self._prompts == 1 and self._cautious:
            self._revise()

    def note_turn(self, turn: int, gained: int) -> None:
        """An episode went on after this turn."""
        self._went_on[turn] += 1
        self._gained[turn] += gained
        self._noted()

    def note_end(self, turn: int) -> None:
        self._ended[turn] += 1
        self._episodes += 1
        if self._episodes % _MEMORY == 0:
            self._went_on, self._gained, self._ended = (
                Counter({turn: count // 2 for turn, count in counts.items() if self._is_common(turn)})
                for counts in (self._went_on, self._gained, self._ended)
            )
        self._noted()

    def tokens(self, turns: Floats, lengths: Floats, seen: Floats, gained: Floats) -> Floats:
        """For each episode, the tokens that it is expected to hold now and at each later turn.

        It is at one of `turns` and has one of `lengths`. In the turns that were `seen`, it `gained` so many.
        """
        tables = self._tables
        rows = np.minimum(turns, len(tables.alive) - 1).astype(int)
        pace = np.ones(len(turns))
        if tables.growth > 0:
            pace = (gained / tables.growth + _PRIOR_TURNS) / (seen + _PRIOR_TURNS)
        grown = np.maximum(lengths[:, None] + np.maximum(pace, 0)[:, None] * tables.gained[rows], 0)
        expected: Floats = tables.alive[rows] * grown
        return expected

    @property
    def most_gained(self) -> float:
        """The most that a new episode is expected to add to its prompt."""
        return self._tables.most_gained

    def _is_common(self, turn: int) -> bool:
        return self._went_on[turn] + self._ended[turn] > 1

    def _noted(self) -> None:
        self._notes += 1
        self._notes_until_revision -= 1
        if not self._notes_until_revision:
            self._notes_until_revision = min(math.ceil(self._notes / 8), _MEMORY)
            self._revise()

    def _revise(self) -> None:
        self._tables = self._tabulate()
        self.revision += 1

    def _tabulate(self) -> _Tables:
        limits = self._limits
        turns = range(max(_ASSUMED_TURNS, max(self._went_on, default=0) + 2))
        went_on, gained, ended = (
            np.array([counts[turn] for turn in turns], float)
            for counts in (self._went_on, self._gained, self._ended)
        )
        growth = min(sum(self._prompt.values()), _ASSUMED_GROWTH) if self._cautious else 0.0
        if went_on.any():
            growth = gained.sum() / went_on.sum()
        # One made-up episode of mean growth, which plays until the limit, stands in for missing counts.
        may_go_on = np.array(turns) + 1 < min(limits.turns or math.inf, len(turns))
        goes_on = (went_on + may_go_on) / (went_on + ended + 1)
        length = np.cumsum([0, *((gained + growth) / (went_on + 1))])[:-1]
        length = np.minimum(length, min(limits.tokens or math.inf, limits.context or math.inf))

        chances = sliding_window_view(np.pad(goes_on, (0, HORIZON - 2)), HORIZON - 1)
        alive = np.cumprod(np.insert(chances, 0, 1, axis=1), axis=1)
        ahead = sliding_window_view(np.pad(length, (0, HORIZON - 1), "edge"), HORIZON) - length[:, None]
        return _Tables(alive, ahead, growth, float((alive[0] * ahead[0]).max()))
