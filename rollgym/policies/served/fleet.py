"""Spreads episodes over some servers, and sees each generation through failures and aborts."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from yarl import URL

from rollgym.errors import InputError
from rollgym.net import Retrier, Transient, parse_url
from rollgym.policies.policy import Generation

ServerT = TypeVar("ServerT")
PATIENCE = 60.0
_AVOID_SECONDS = 5.0


def parse_urls(urls: str | Sequence[str]) -> list[URL]:
    """A list of addresses, or one text with commas between them."""
    parsed = [parse_url(url.strip()) for url in (urls.split(",") if isinstance(urls, str) else urls)]
    if not parsed:
        raise InputError("no server address was given")
    return parsed


@dataclass(slots=True)
class PendingGeneration:
    """A generation, across its attempts."""

    failures: int = 0
    aborted: bool = False
    #: Set by an attempt once it sends its request. It ends that request early, and may be called again.
    interrupt: Callable[[], object] | None = None
    _woken: asyncio.Event | None = None

    def abort(self) -> None:
        self.aborted = True
        if self._woken:
            self._woken.set()
        if self.interrupt:
            self.interrupt()

    async def sleep(self, seconds: float) -> None:
        """Waits between two attempts, or until the generation is aborted."""
        if not self.aborted:
            self._woken = asyncio.Event()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), seconds)


@dataclass(slots=True)
class _Home(Generic[ServerT]):
    server: ServerT
    episodes: int = 0
    avoid_until: float = 0.0


Attempt = Callable[[ServerT, PendingGeneration], Awaitable[Generation]]


class Fleet(Generic[ServerT]):
    """An episode stays on one server, to reuse its cache, and moves if that server keeps failing."""

    def __init__(self, patience: float) -> None:
        self._retrier = Retrier(patience)
        self._servers: list[_Home[ServerT]] = []
        self._homes: dict[str, _Home[ServerT]] = {}
        self._pending: dict[str, PendingGeneration] = {}

    def use(self, servers: Sequence[ServerT]) -> None:
        self._servers = [_Home(server) for server in servers]
        self._homes.clear()

    async def generate(self, key: str, attempt: Attempt[ServerT]) -> Generation:
        """Repeats `attempt` while it raises `Transient`, until the patience runs out."""
        pending = self._pending[key] = PendingGeneration()
        try:
            return await self._retrier.run(partial(self._attempt, key, attempt, pending), pending.sleep)
        finally:
            self._pending.pop(key, None)

    def place(self, key: str, number: int) -> None:
        """Make a server the episode's home, unless it has been failing."""
        home = self._servers[number]
        if home.avoid_until <= time.monotonic():
            self.release(key)
            self._homes[key] = home
            home.episodes += 1

    def abort(self, key: str) -> None:
        if pending := self._pending.get(key):
            pending.abort()

    def release(self, key: str) -> None:
        if home := self._homes.pop(key, None):
            home.episodes -= 1

    async def _attempt(self, key: str, attempt: Attempt[ServerT], pending: PendingGeneration) -> Generation:
        if pending.aborted:
            return Generation([], [], "abort")
        home = self._home(key)
        try:
            return await attempt(home.server, pending)
        except Transient:
            # One failure may be a stale connection, and is not worth losing the server's cache for.
            pending.failures += 1
            if pending.failures > 1:
                home.avoid_until = time.monotonic() + _AVOID_SECONDS
                self.release(key)
            raise
        except asyncio.CancelledError:
            pending.abort()  # else a server may notice the closed connection only seconds later
            raise
        finally:
            pending.interrupt = None

    def _home(self, key: str) -> _Home[ServerT]:
        if key not in self._homes:
            now = time.monotonic()
            self._homes[key] = min(self._servers, key=lambda s: (max(s.avoid_until, now), s.episodes))
            self._homes[key].episodes += 1
        return self._homes[key]
