"""Tells a lasting outage from scattered failures, and from a few tasks that always fail."""

from collections import deque
from collections.abc import Hashable

#: Failures of fewer tasks than this may be the fault of those tasks, however many samples they have.
_FEW_TASKS = 8


class Breaker:
    """Trips once `limit` of the last `window` outcomes are failures, or by default `limit` in a row."""

    def __init__(self, limit: int, window: int | None = None) -> None:
        self._limit = limit
        #: What each outcome is blamed on. None for a success.
        self._recent: deque[Hashable | None] = deque(maxlen=window)
        self._in_a_row = window is None

    def record(self, failed: bool, task: Hashable | None = None) -> None:
        """Give the `task` if the failure may be that task's own."""
        if failed:
            self._recent.append(object() if task is None else task)
        elif self._in_a_row:
            self._recent.clear()
        else:
            self._recent.append(None)

    @property
    def failures(self) -> int:
        return len(self._recent) - self._recent.count(None)

    @property
    def outcomes(self) -> int:
        return len(self._recent)

    @property
    def tripped(self) -> bool:
        if self.failures < self._limit:
            return False
        blamed = set(self._recent) - {None}
        return len(blamed) >= min(self._limit, _FEW_TASKS)
