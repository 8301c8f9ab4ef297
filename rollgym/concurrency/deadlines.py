"""Time limits that do not run while the event loop is blocked, and that say where code hung."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, Self, TypeVar

from rollgym.errors import Hung

_TICKS = 10
_LONGEST_TICK = 1.0
#: A limit also ends after this many times its length by the wall clock, however blocked the loop was.
_MOST_STRETCH = 10
_LEAST_PATIENCE = 30.0
T = TypeVar("T")
#: How long a hook or a scorer may take, unless the whole episode has a limit.
HOOK_SECONDS = 3600.0
# Every running episode has such a limit, so its timer is a slow one.
_HOOK_TICK = 30.0


class Overdue(Exception):
    """A `Deadline` has passed. If it was `starved`, most of its time went to whatever blocked the loop."""

    def __init__(self, starved: bool = False) -> None:
        self.starved = starved


class Deadline:
    """As `asyncio.timeout`, but raises `Overdue`. Time passes in ticks, and a late tick counts for less.

    With a plain timeout, one episode's `time.sleep` would use up the time of every other's tools.
    `on_expiry` is called just before the block is cancelled. The time starts again at each tick at which
    `is_alive()` is true. Any growth of `excused()` is added to the time.
    """

    def __init__(
        self,
        seconds: float,
        on_expiry: Callable[[], None] | None = None,
        is_alive: Callable[[], bool] | None = None,
        excused: Callable[[], float] = float,
    ) -> None:
        self._seconds, self._on_expiry, self._is_alive = seconds, on_expiry, is_alive
        self._excused, self._excused_so_far = excused, excused()
        self._tick = min(seconds / _TICKS, _LONGEST_TICK if seconds < HOOK_SECONDS else _HOOK_TICK)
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
        counted = elapsed if excess <= 0 else max(0.0, self._tick - excess)
        excused = self._excused() - self._excused_so_far
        self._excused_so_far += excused
        self._left -= max(0.0, counted - excused)
        self._give_up_at += excused
        if self._is_alive is not None and self._is_alive():
            self._start()
        if self._left > 0 and now < self._give_up_at:
            self._schedule()
            return
        if self._on_expiry is not None:
            self._on_expiry()
        self._timeout.reschedule(0)


async def unless_hung(
    call: Awaitable[T],
    seconds: float | None,
    activity: Callable[[], str],
    stack: Callable[[], str] | None = None,
    is_alive: Callable[[], bool] | None = None,
    excused: Callable[[], float] = float,
) -> T:
    """Await `call`, or raise `Hung` with what `activity` and `stack` said when the time ran out."""
    if seconds is None:
        return await call
    hung: list[Hung] = []

    def note() -> None:
        where = stack() if stack else waiting_at(call)
        hung.append(Hung(f"over {seconds:g} s, waiting for {activity()}", where))

    try:
        async with Deadline(seconds, note, is_alive, excused):
            return await call
    except Overdue:
        if not hung:  # it is that of a limit inside the call
            raise
        raise hung[0] from None


def waiting_at(waiter: Any) -> str:
    """Where a task or a coroutine is waiting, in the layout of a traceback."""
    coroutine = waiter.get_coro() if isinstance(waiter, asyncio.Task) else waiter
    frames = ((frame, frame.f_lineno) for frame in _frames(coroutine))
    return "".join(traceback.StackSummary.extract(frames).format())


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
