"""Ends a wait for code that hangs, and says where it was."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from rollgym.concurrency.deadlines import Deadline, Overdue
from rollgym.errors import Hung

T = TypeVar("T")
#: How long a hook or a scorer may take, unless the whole episode has a limit.
HOOK_SECONDS = 3600.0


async def unless_hung(
    call: Awaitable[T],
    seconds: float | None,
    activity: Callable[[], str],
    stack: Callable[[], str] | None = None,
    is_alive: Callable[[], bool] | None = None,
) -> T:
    """Await `call`, or raise `Hung` with what `activity` and `stack` said when the time ran out."""
    if seconds is None:
        return await call
    hung: list[Hung] = []

    def note() -> None:
        where = stack() if stack else waiting_at(call)
        hung.append(Hung(f"over {seconds:g} s, waiting for {activity()}", where))

    try:
        async with Deadline(seconds, note, is_alive):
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
