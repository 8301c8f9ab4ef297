"""Keeps an async context manager open across calls."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar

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


class SharedResource(ABC):
    """Opened by the first user that enters it with `async with`, and closed by the last that leaves."""

    def __init__(self) -> None:
        self._users = 0
        self._changing = asyncio.Lock()

    async def __aenter__(self) -> Self:
        async with self._changing:
            if not self._users:
                try:
                    await self._open()
                except BaseException:
                    await self._close()
                    raise
            self._users += 1
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._changing:
            self._users -= 1
            if not self._users:
                await self._close()

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...
