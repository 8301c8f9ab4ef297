"""JSON over HTTP, for model servers and retrievers: one pooled client, and one rule for trying again."""

import asyncio
import logging
import random
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import aiohttp
import httpx
import msgspec
from httpx_aiohttp import AiohttpTransport

from rollgym.errors import InputError, Unavailable, first_line

T = TypeVar("T")
log = logging.getLogger(__name__)

_WANTED_FILES = 65_536
_SPARE_FILES = 64
# SGLang drops a connection after 5 idle seconds; letting go first avoids most stale ones.
_KEEP_ALIVE = 4.0
_CONNECT_TIMEOUT = 30.0
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0


class Transient(Exception):
    """This attempt failed, and another may succeed."""


class Unreachable(Transient):
    """No whole reply came."""


class Reply(NamedTuple):
    status: int
    body: bytes


def parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise InputError(f"not a valid URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise InputError(f"{shown(url)!r} is not an address like http://127.0.0.1:30000")
    return url


def shown(url: httpx.URL) -> str:
    """The address without the parts that may hold a secret."""
    return str(url.copy_with(userinfo=b"", query=None))


class HttpClient:
    """At most `concurrency` requests at once, or as many as the open-file limit allows."""

    def __init__(self, *, timeout: float, concurrency: int | None = None, api_key: str | None = None) -> None:
        # Half of the descriptors, since an episode talks to a model server and to a tool's.
        sockets = max(1, (raise_file_limit() - _SPARE_FILES) // 2)
        self._slots = asyncio.Semaphore(min(concurrency or sockets, sockets))
        self._timeout = timeout
        self._api_key = api_key
        self._headers = [(b"content-type", b"application/json")]
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise InputError("the API key holds a line break or another character that no header can")
            self._headers.append((b"authorization", f"Bearer {api_key}".encode()))
        # Requests go straight to the transport: AsyncClient's cookie, redirect and URL-merging
        # layers cost as much CPU again, and nothing here needs them.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE)
        self._transport = AiohttpTransport(limits=limits)

    async def send(
        self,
        url: httpx.URL,
        body: object = None,
        *,
        headers: tuple[tuple[bytes, bytes], ...] = (),
        timeout: float | None = None,
    ) -> Reply:
        """GET, or POST `body` as JSON. Raises `Transient` for a lost connection, 408, 429 or 5xx."""
        async with self._slots:
            request = httpx.Request(
                "GET" if body is None else "POST",
                url,
                headers=[*self._headers, *headers],
                content=None if body is None else msgspec.json.encode(body),
                extensions={"timeout": {"connect": _CONNECT_TIMEOUT, "read": timeout or self._timeout}},
            )
            try:
                response = await self._transport.handle_async_request(request)
                try:
                    reply = Reply(response.status_code, await response.aread())
                finally:
                    await response.aclose()
            except (httpx.RequestError, aiohttp.ClientError, OSError) as error:
                cause = first_line(error).replace(str(url), shown(url))
                raise Unreachable(f"{shown(url)}: {cause}") from None
        if reply.status in (408, 429) or reply.status >= 500:
            raise Transient(self.explain(url, reply))
        return reply

    def explain(self, url: httpx.URL, reply: Reply) -> str:
        """An error reply in words."""
        text = reply.body.decode(errors="replace")
        with suppress(msgspec.DecodeError, UnicodeError):
            match msgspec.json.decode(reply.body):
                case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
                    pass
        if self._api_key:
            text = text.replace(self._api_key, "[API key]")
        return f"{shown(url)} answered {reply.status}: {' '.join(text.split())[:400]}"

    async def aclose(self) -> None:
        await self._transport.aclose()


class Retrier:
    """Repeats an attempt with jittered backoff until it has failed for `patience` seconds.

    The clock of an outage is shared, so requests that come late to it give up after a few tries.
    """

    def __init__(self, patience: float, *, quiet: bool = False) -> None:
        self._patience = patience
        self._failing_since: float | None = None
        self._warned_at = float("inf" if quiet else "-inf")

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        tries, since = 0, float("inf")
        while True:
            try:
                result = await attempt()
            except Transient as error:
                now = time.monotonic()
                tries += 1
                since = min(since, now)
                self._failing_since = self._failing_since or now
                if tries >= 3 and now - min(since, self._failing_since) >= self._patience:
                    raise Unavailable(f"{error} (gave up after {tries} tries)") from None
                if now - self._warned_at > 10:
                    self._warned_at = now
                    log.warning("%s; trying again", error)
            else:
                self._failing_since = None
                return result
            await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(tries - 1, 16), _LONGEST_DELAY) * _jitter())


def _jitter() -> float:
    # Not the module's generator: retries must not move a sequence that the user has seeded.
    return random.SystemRandom().uniform(0.5, 1.0)


def raise_file_limit() -> int:
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    # macOS refuses more than its own per-process maximum, whatever the hard limit says.
    for limit in (wanted, min(wanted, 10_240)):
        with suppress(ValueError, OSError):
            if limit > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return limit
    return soft
