"""Passes callers' abort flags on to the policy while it is generating."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from rollgym.policies.policy import Policy

POLL_SECONDS = 0.1


class AbortRelay:
    def __init__(
        self, policy: Policy, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    ) -> None:
        self._policy, self._spawn = policy, spawn
        self._watched: dict[str, Callable[[], bool]] = {}
        self._watcher: asyncio.Task[None] | None = None

    def watch(self, key: str, should_abort: Callable[[], bool]) -> None:
        self._watched[key] = should_abort
        if self._watcher is None or self._watcher.done():
            self._watcher = self._spawn(self._relay())

    def forget(self, key: str) -> None:
        self._watched.pop(key, None)

    async def _relay(self) -> None:
        # Repeated while the flag is up, since a server loses an abort that overtakes its request.
        while self._watched:
            await asyncio.sleep(POLL_SECONDS)
            for key, should_abort in list(self._watched.items()):
                if should_abort():
                    self._policy.abort(key)
