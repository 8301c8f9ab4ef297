"""A time limit that does not run while the event loop is blocked."""

import asyncio
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

_TICKS = 10
_LONGEST_TICK = 1.0
#: A limit also ends after this many times its length by the wall clock, however blocked the loop was.
_MOST_STRETCH = 10
_LEAST_PATIENCE = 30.0


class Overdue(Exception):
    """A `Deadline` has passed. If it was `starved`, most of its time went to whatever blocked the loop."""

    def __init__(self, starved: bool = False) -> None:
        self.starved = starved


class Deadline:
    """As `asyncio.timeout`, but raises `Overdue`. Time passes in ticks, and a late tick counts for less.

    With a plain timeout, one episode's `time.sleep` would use up the time of every other's tools.
    `on_expiry` is called just before the block is cancelled. The time starts again at each tick at which
    `is_alive()` is true.
    """

    def __init__(
        self,
        seconds: float,
        on_expiry: Callable[[], None] | None = None,
        is_alive: Callable[[], bool] | None = None,
    ) -> None:
        self._seconds, self._on_expiry, self._is_alive = seconds, on_expiry, is_alive
        self._tick = min(seconds / _TICKS, _LONGEST_TICK)
        self._timeout = asyncio.timeout(None)
        self._start()

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._schedule()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            raise Overdue(starved=self._left > 0) from None

    def _start(self) -> None:
        self._left = self._seconds
        self._give_up_at = time.monotonic() + max(_MOST_STRETCH * self._seconds, _LEAST_PATIENCE)

    def _schedule(self) -> None:
        self._scheduled_at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self._tick, self._count)

    def _count(self) -> None:
        now = time.monotonic()
        elapsed = now - self._scheduled_at
        # Timers are always a little late. Beyond that, the loop was blocked for at least the excess.
        excess = elapsed - self._tick - 0.02
        self._left -= elapsed if excess <= 0 else max(0.0, self._tick - excess)
        if self._is_alive is not None and self._is_alive():
            self._start()
        if self._left > 0 and now < self._give_up_at:
            self._schedule()
            return
        if self._on_expiry is not None:
            self._on_expiry()
        self._timeout.reschedule(0)
