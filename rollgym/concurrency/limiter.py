"""Caps how many calls are in flight, and how many start each second."""

import asyncio

from asyncio_throttle import Throttler


class Limiter:
    def __init__(self, concurrency: int | None, rate: float | None) -> None:
        self._slots = asyncio.Semaphore(concurrency) if concurrency else None
        burst = max(1, int(rate or 1))
        self._throttle = Throttler(burst, period=burst / rate) if rate else None
        # Each waiter on a Throttler polls, so only the head of the queue gets to wait there.
        self._queue = asyncio.Lock()

    async def acquire(self) -> None:
        if self._slots:
            await self._slots.acquire()
        try:
            if self._throttle:
                async with self._queue:
                    await self._throttle.acquire()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        if self._slots:
            self._slots.release()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()
