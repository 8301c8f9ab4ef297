"""Where the time of many episodes went. Failed episodes count, since they took time too."""

from array import array
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollgym.concurrency.stopwatch import TOOL_PREFIX
from rollgym.runs.spending import TOTAL, Spending

#: As an episode goes through them.
_PHASE_ORDER = (
    *("containers", "reset", "group", "paused", "model", "tools"),
    *("grade", "teardown", "scorer", "other"),
)
# Each task may bring tools of its own.
_MOST_TOOLS = 20
_DIGITS = 6


class Spread(NamedTuple):
    """The seconds of a phase or a tool, over all episodes. One that did not have it counts as 0."""

    #: Of all the episodes' time.
    share: float
    mean: float
    p50: float
    p90: float
    p99: float
    most: float


class TimeTotals:
    """Running sums, from which an episode can be taken back. An older record's seconds are left out."""

    def __init__(self) -> None:
        self.episodes = 0
        self.prompt_tokens = self.cached_tokens = self.resent_tokens = self.refilled_tokens = 0
        self.sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add(self, spending: Spending) -> None:
        self._count(spending, 1)

    def remove(self, spending: Spending) -> None:
        self._count(spending, -1)

    @property
    def cached_share(self) -> float | None:
        """None if the server never said."""
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    def share(self, name: str) -> float:
        total = self.sums.get(TOTAL, 0.0)
        return self.sums.get(name, 0.0) / total if total > 0 else 0.0

    def means(self) -> dict[str, float]:
        """An episode's mean seconds: in all, in each phase, and in the tools that took longest."""
        known = [name for name in (TOTAL, *_PHASE_ORDER) if name in self.sums]
        others = sorted(self.sums.keys() - known, key=lambda name: (-self.sums[name], name))[:_MOST_TOOLS]
        others.sort(key=lambda name: name.startswith(TOOL_PREFIX))
        return {name: round(max(0.0, self.sums[name]) / self.episodes, _DIGITS) for name in known + others}

    def _count(self, spending: Spending, sign: int) -> None:
        self.prompt_tokens += sign * spending.prompt_tokens
        self.cached_tokens += sign * spending.cached_tokens
        self.resent_tokens += sign * spending.resent_tokens
        self.refilled_tokens += sign * spending.refilled_tokens
        if not spending.is_timed:
            return
        self.episodes += sign
        for name, seconds in spending.seconds.items():
            self.sums[name] += sign * seconds
            self._counts[name] += sign
            if not self._counts[name]:
                del self.sums[name]


class Timing:
    """The totals, with each episode's seconds kept for percentiles. Arrays keep a large run small."""

    def __init__(self) -> None:
        self.totals = TimeTotals()
        self._unpaused = array("d")
        #: For each name, the numbers of the episodes that have it, and their seconds.
        self._rows: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))
        self._seconds: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, spending: Spending) -> None:
        self.totals.add(spending)
        if not spending.is_timed:
            return
        for name, seconds in spending.seconds.items():
            self._rows[name].append(len(self._unpaused))
            self._seconds[name].append(seconds)
        self._unpaused.append(spending.unpaused_seconds)

    def unpaused(self) -> NDArray[np.float64]:
        """Each episode's seconds without its pauses."""
        return np.array(self._unpaused)

    def column(self, name: str) -> NDArray[np.float64]:
        """Each episode's seconds in a phase or a tool."""
        column = np.zeros(len(self._unpaused))
        column[np.array(self._rows[name])] = self._seconds[name]
        return column

    def spreads(self) -> dict[str, Spread]:
        spreads = {}
        for name, mean in self.totals.means().items():
            percentiles = np.percentile(self.column(name), [50, 90, 99, 100]).round(_DIGITS).tolist()
            spreads[name] = Spread(self.totals.share(name), mean, *percentiles)
        return spreads
