"""Tells a lasting outage from scattered failures."""

from collections import deque


class Breaker:
    """Trips once `limit` of the last `window` outcomes are failures. By default that is `limit` in a row."""

    def __init__(self, limit: int, window: int | None = None) -> None:
        self._limit = limit
        self._recent: deque[bool] = deque(maxlen=window or limit)

    def record(self, failed: bool) -> None:
        self._recent.append(failed)

    @property
    def failures(self) -> int:
        return sum(self._recent)

    @property
    def outcomes(self) -> int:
        return len(self._recent)

    @property
    def tripped(self) -> bool:
        return self.failures >= self._limit
