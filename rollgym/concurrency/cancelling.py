"""Ends concurrent work together, so that none of it is still running when what it uses is closed."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
CANCEL_GRACE_SECONDS = 3.0
_MOST_CANCELLATIONS = 3


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all the work, and cancel the rest when one part fails.

    Unlike a TaskGroup, it raises the first error as it is, so that callers can catch it by type.
    """
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def in_order(work: Iterable[Awaitable[T]], at_once: int) -> AsyncGenerator[T, None]:
    """Run `at_once` of the work at a time, and yield the results in the work's own order."""
    running: deque[asyncio.Future[T]] = deque()
    waiting = map(asyncio.ensure_future, work)
    try:
        while True:
            running += islice(waiting, at_once - len(running))
            if not running:
                return
            yield await running[0]
            running.popleft()
    finally:
        await cancel_all(running)


async def run_with_cleanup(body: Callable[[], Awaitable[T]], cleanup: Callable[[bool], Awaitable[None]]) -> T:
    """Await `body` and then `cleanup(failed)`, in one task. A cancellation stops only the body.

    With a plain `finally`, a cancellation that came during the cleanup would leave it half done.
    A body that goes on although it was cancelled is cancelled again, and at last left behind.
    """
    cleaning = False

    async def both() -> T:
        nonlocal cleaning
        failed = True
        try:
            try:
                result = await body()
                failed = False
                return result
            finally:
                cleaning = True
                await cleanup(failed)
        except SystemExit as error:  # which would end the event loop, and so every other task
            raise RuntimeError(f"sys.exit({error.code!r}) was called during an episode") from error

    task = asyncio.create_task(both())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        await _stop(task, lambda: cleaning)
        raise
    try:
        return task.result()
    except asyncio.CancelledError as error:
        # Not ours to pass on: the caller would take it for its own cancellation.
        raise RuntimeError("CancelledError was raised, though nothing cancelled the episode") from error


async def _stop(task: asyncio.Task[Any], cleaning: Callable[[], bool]) -> None:
    loop, cancellations, next_at = asyncio.get_running_loop(), 0, 0.0
    while not task.done():
        if not cleaning() and loop.time() >= next_at:
            if cancellations == _MOST_CANCELLATIONS:
                return
            task.cancel()
            cancellations, next_at = cancellations + 1, loop.time() + CANCEL_GRACE_SECONDS
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task], timeout=CANCEL_GRACE_SECONDS)
    if not task.cancelled():
        task.exception()  # nobody wants it now, and asyncio would log it
