"""Shares an episode's limit on tokens among the requests that overlap."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Allowance:
    """A request waits while the running ones might use up what it needs, so none is cut for their sake."""

    def __init__(self) -> None:
        self._promised = 0
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, needed: Callable[[], int], left: Callable[[], int]) -> AsyncIterator[None]:
        """Both counts are asked for again after a wait. `left` takes no account of the running requests."""
        while self._promised and needed() + self._promised > left():
            self._returned.clear()
            await self._returned.wait()
        tokens = max(0, needed())
        self._promised += tokens
        try:
            yield
        finally:
            self._promised -= tokens
            self._returned.set()
