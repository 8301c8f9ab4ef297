"""What episodes need of a cache, now and at their fullest. A prefix that several share counts once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rollgym.rollout.scheduling.forecast import HORIZON, Floats, Forecast

_SHORTEST_BLOCK = 32


def blocks_of(ids: Sequence[int]) -> dict[int, int]:
    """Cut ids into blocks, and give each one's length under a hash of everything up to its end.

    Blocks grow with their position, so a long prompt has few, and a shared prefix is found to an eighth.
    """
    blocks, start, digest = {}, 0, 0
    while start < len(ids):
        block = tuple(ids[start : start + max(_SHORTEST_BLOCK, start // 8)])
        digest = hash((digest, block))
        blocks[digest] = len(block)
        start += len(block)
    return blocks


@dataclass(slots=True)
class CachedContext:
    """One token sequence that an episode is adding to."""

    #: Tells it from the sequence that replaces it.
    sequence: object
    #: Those of its first request.
    blocks: dict[int, int]
    length: int
    sent_at: float = 0.0
    #: How many of its tokens the server should still have, and which weights it had then.
    expected: int = 0
    version: str | None = None
    #: What the engine held on that server then, and all that it had ever added there.
    held: float = 0.0
    added: int = 0


@dataclass(eq=False, slots=True)
class Demand:
    """One episode's contexts and their growth. An agent has one for each role, and each request at once."""

    forecast: Forecast
    contexts: dict[tuple[str, str], CachedContext] = field(default_factory=dict)
    length: int = 0
    turn: int = 0
    #: How many turns it has been seen to take, and how many tokens those added.
    seen: int = 0
    gained: int = 0

    def note_request(
        self, name: tuple[str, str], sequence: object, ids: Sequence[int], turn: int
    ) -> CachedContext:
        is_first, context = not self.contexts, self.contexts.get(name)
        gained = len(ids) - (context.length if context else 0)
        if context is None or context.sequence is not sequence:
            context = self.contexts[name] = CachedContext(sequence, blocks_of(ids), 0)
        context.length = len(ids)
        self.length += gained
        if is_first:
            self.turn = turn
            self.forecast.note_start(context.blocks)
        else:
            self.forecast.note_turn(self.turn, gained)
            self.turn, self.seen, self.gained = self.turn + 1, self.seen + 1, self.gained + gained
        return context

    def size(self, unknown: float) -> float:
        """Its tokens. An agent that has not begun is taken for the usual one, or failing that `unknown`."""
        if self.contexts:
            return self.length
        return unknown if self.forecast.new_in_prompt is None else self.forecast.new_in_prompt

    def forget_cache(self) -> None:
        """Nothing protects its contexts any more, so a miss will say nothing about the server."""
        for context in self.contexts.values():
            context.expected = 0


def tokens_ahead(demands: Sequence[Demand], unknown: float) -> Floats:
    """For each n, the tokens that the first n + 1 episodes hold now, and are expected to at each later turn.

    They peak at different turns, so more fit than if each were given its full size from the start.
    """
    known: set[int] = set()
    rows: defaultdict[Forecast, list[tuple[float, ...]]] = defaultdict(list)
    for at, demand in enumerate(demands):
        length = demand.size(unknown)
        for context in demand.contexts.values():
            length -= sum(map(context.blocks.__getitem__, known.intersection(context.blocks)))
            known.update(context.blocks)
        rows[demand.forecast].append((at, demand.turn, length, demand.seen, demand.gained))
    tokens = np.zeros((len(demands), HORIZON))
    for forecast, own in rows.items():
        places, *columns = np.array(own, float).T
        tokens[places.astype(int)] = forecast.tokens(*columns)
    return tokens.cumsum(axis=0)
