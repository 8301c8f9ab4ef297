"""Aborts: passing a caller's on to the policy, and going on after a server's own."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from rollgym.rollout.plan import ShouldAbort
from rollgym.rollout.trajectory import Trajectory, as_failed

T = TypeVar("T")
POLL_SECONDS = 0.1
MOST_STALLS = 8


async def through_aborts(
    play: Callable[[Any], Awaitable[T]], resume: object, should_abort: ShouldAbort | None
) -> T | Trajectory:
    """Call `play(resume)` again after each abort that the caller did not ask for.

    A server aborts on its own when it pauses to load weights. An episode that stops growing fails.
    """
    kept, stalls = 0, 0
    while True:
        episode = resume = await play(resume)
        if not isinstance(episode, Trajectory) or episode.status != "aborted":
            return episode
        if should_abort and should_abort():
            return episode
        before, kept = kept, episode.response_tokens if episode.checkpoint else 0
        stalls = 0 if kept > before else stalls + 1
        if stalls > MOST_STALLS:
            return as_failed(episode, "service", "the server kept aborting it")
        await asyncio.sleep(POLL_SECONDS * stalls)


class AbortRelay:
    """Watches callers' abort flags while the policy is generating."""

    def __init__(
        self, abort: Callable[[str], None], spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
    ) -> None:
        self._abort, self._spawn = abort, spawn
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
                    self._abort(key)
