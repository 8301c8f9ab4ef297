"""Ends concurrent work together, so that none of it is still running when what it uses is closed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Unlike a TaskGroup, it raises the first error as it is, so that callers can catch it by type."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def run_with_cleanup(body: Callable[[], Awaitable[T]], cleanup: Callable[[bool], Awaitable[None]]) -> T:
    """Await `body` and then `cleanup(failed)`, in one task. A cancellation stops only the body.

    With a plain `finally`, a cancellation that came during the cleanup would leave it half done.
    """
    cleaning = False

    async def both() -> T:
        nonlocal cleaning
        failed = True
        try:
            result = await body()
            failed = False
            return result
        finally:
            cleaning = True
            await cleanup(failed)

    task = asyncio.create_task(both())
    cancelled: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            if not cleaning:
                task.cancel()
    if cancelled is None:
        return task.result()
    if not task.cancelled():
        task.exception()  # nobody wants it now, and asyncio would log it
    raise cancelled
