"""Keeps an async context manager open across calls."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from rollgym.concurrency.cancelling import cancel_all

T = TypeVar("T")


class Holder(Generic[T]):
    """Enters and leaves `manager` in one task of its own, as clients that are built on anyio require."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self._closing = asyncio.Event()

    async def open(self) -> T:
        entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(entered))
        try:
            either: list[asyncio.Future[Any]] = [entered, self._task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await cancel_all([self._task])
            raise
        if self._task.done():
            self._task.result()  # raises what entering raised
        return entered.result()

    async def close(self) -> None:
        self._closing.set()
        await self._task

    async def _hold(self, entered: asyncio.Future[T]) -> None:
        async with self._manager as value:
            entered.set_result(value)
            await self._closing.wait()
