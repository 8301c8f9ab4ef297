"""JSON over HTTP, for model servers and retrievers: one pooled client, and one rule for trying again."""

import asyncio
import ipaddress
import logging
import random
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from yarl import URL

from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.secrets.hiding import hide, remember
from rollgym.errors import InputError, ServerError, Unavailable, first_line

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_REPLY_BYTES = 64 * 2**20
_WANTED_FILES = 65_536
_SPARE_FILES = 64
# SGLang drops a connection after 5 idle seconds; letting go first avoids most stale ones.
_KEEP_ALIVE = 4.0
_CONNECT_TIMEOUT = 30.0
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
_LEAST_TRIES = 3
_SECONDS_BETWEEN_WARNINGS = 10.0


class HttpReply(NamedTuple):
    status: int
    body: bytes


class Transient(Exception):
    """This attempt failed, and another may succeed.

    The server may have asked for a wait, in seconds. `reply` is its error reply, if it sent one.
    """

    def __init__(self, message: str, retry_after: float = 0.0, reply: HttpReply | None = None) -> None:
        super().__init__(message)
        self.retry_after, self.reply = retry_after, reply


class Unreachable(Transient):
    """No whole reply came."""


def parse_url(text: str) -> URL:
    remember(text)
    try:
        url = URL(text)
        host = url.host
    except ValueError as error:
        raise InputError(f"not a valid URL: {error}") from None
    if url.scheme not in ("http", "https") or not host:
        raise InputError(f"{shown(url)!r} is not an address like http://127.0.0.1:30000")
    return url


def shown(url: URL) -> str:
    """The address without the parts that may hold a secret."""
    if url.absolute:
        url = url.with_user(None)
    return str(url.with_query(None))


class HttpClient:
    """Sends at most `concurrency` requests at once, or as many as the open-file limit allows.

    A request has `timeout` seconds from when it is sent until the last byte of its reply. `key_name` is
    where the user puts the `api_key`. A redirect is never followed, so it cannot take the key elsewhere.
    """

    def __init__(
        self,
        *,
        timeout: float,
        concurrency: int | None = None,
        api_key: str | None = None,
        key_name: str = "`api_key`",
        max_reply_bytes: int = MAX_REPLY_BYTES,
    ) -> None:
        # Half of the descriptors, since an episode talks to a model server and to a tool's.
        sockets = max(1, (raise_file_limit() - _SPARE_FILES) // 2)
        self._slots = asyncio.Semaphore(min(concurrency or sockets, sockets))
        self._timeout = timeout
        self._max_reply_bytes = max_reply_bytes
        self._api_key = api_key
        remember({"api_key": api_key})
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key holds a line break or another character that no header can")
        self.key_name = key_name
        #: The origins that are sent no key.
        self.strangers: set[URL] = set()
        self._session: aiohttp.ClientSession | None = None
        #: How many connections have been opened so far.
        self.connections = 0

    async def send(
        self,
        url: URL,
        body: object = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> HttpReply:
        """GET, or POST `body` as JSON. Raises `Transient` for no whole reply in time, 408, 429 or 5xx."""
        if self._api_key and not (self.strangers and url.origin() in self.strangers):
            if url.raw_user:
                raise InputError(f"{shown(url)} has both a user name and an API key; give only one")
            headers = {**(headers or {}), "Authorization": f"Bearer {self._api_key}"}
        timeout = timeout or self._timeout
        session = self._session or self._open()
        async with self._slots:
            try:
                async with session.request(
                    "GET" if body is None else "POST",
                    url,
                    data=None if body is None else msgspec.json.encode(body),
                    headers=headers,
                    timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_TIMEOUT),
                    allow_redirects=False,
                    ssl=_tls_context() if url.scheme == "https" else True,
                ) as response:
                    reply = HttpReply(response.status, await self._read(url, response))
            except (aiohttp.ClientError, OSError) as error:
                if type(error) is TimeoutError:
                    raise Unreachable(f"{shown(url)}: no whole reply within {timeout:g} s") from None
                cause = first_line(error).replace(str(url), shown(url))
                raise Unreachable(f"{shown(url)}: {cause}") from None
        if reply.status in (408, 429) or reply.status >= 500:
            wait = _seconds_until(response.headers.get("Retry-After", ""))
            raise Transient(self.explain(url, reply), wait, reply)
        return reply

    def explain(self, url: URL, reply: HttpReply) -> str:
        """An error reply in words."""
        text = reply.body.decode(errors="replace")
        with suppress(msgspec.DecodeError, UnicodeError):
            match msgspec.json.decode(reply.body):
                case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
                    pass
        return f"{shown(url)} answered {reply.status}: {self.quote(text)}"

    def quote(self, text: str) -> str:
        """A server's words on one short line, without the key that they may repeat."""
        if self._api_key:
            text = text.replace(self._api_key, HIDDEN)
        return " ".join(hide(text).split())[:400]

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _open(self) -> aiohttp.ClientSession:
        """A session needs a running loop, so it is made at the first request."""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=self._new_socket
            ),
            headers={"Content-Type": "application/json"},
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding"),
        )
        return self._session

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        self.connections += 1
        family, kind, protocol, *_ = address
        return socket.socket(family, kind, protocol)

    async def _read(self, url: URL, response: aiohttp.ClientResponse) -> bytes:
        chunks, size = [], 0
        while chunk := await response.content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > self._max_reply_bytes:
                limit = self._max_reply_bytes / 2**20
                raise ServerError(f"{shown(url)} sent a reply of more than {limit:g} MiB, which is the limit")
        return b"".join(chunks)


@cache
def _tls_context() -> ssl.SSLContext:
    """Trusts SSL_CERT_FILE or certifi's authorities, since some builds of Python come with none."""
    import httpx

    return httpx.create_ssl_context()


def _seconds_until(retry_after: str) -> float:
    """Reads a Retry-After header, which holds seconds or a date. Anything else asks for no wait."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return max(0.0, mktime_tz(date) - time.time())
    return 0.0


class Retrier:
    """Repeats an attempt with jittered backoff until it has failed for `patience` seconds.

    The clock of an outage is shared, so requests that come late to it give up after a few tries.
    A wait that the server asks for is added to the backoff, as far as the patience reaches.
    """

    def __init__(self, patience: float, *, quiet: bool = False) -> None:
        self._patience = patience
        self._failing_since: float | None = None
        self._warned_at = float("inf" if quiet else "-inf")

    async def run(
        self, attempt: Callable[[], Awaitable[T]], sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    ) -> T:
        tries, first_failure = 0, float("inf")
        while True:
            try:
                result = await attempt()
            except Transient as error:
                now = time.monotonic()
                tries += 1
                first_failure = min(first_failure, now)
                self._failing_since = self._failing_since or now
                patience_left = max(0.0, min(first_failure, self._failing_since) + self._patience - now)
                if tries >= _LEAST_TRIES and not patience_left:
                    raise Unavailable(f"{error} (gave up after {tries} tries)") from None
                if now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                    self._warned_at = now
                    log.warning("%s; trying again", error)
                delay = min(error.retry_after, patience_left) + _backoff(tries)
            else:
                self._failing_since = None
                return result
            await sleep(delay)


def _backoff(tries: int) -> float:
    longest: float = min(_FIRST_DELAY * 2 ** min(tries - 1, 16), _LONGEST_DELAY)
    # Not the module's generator: retries must not move a sequence that the user has seeded.
    return random.SystemRandom().uniform(longest / 2, longest)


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


def is_loopback(url: URL) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(url.host or "")
        return address.is_loopback or address.is_unspecified
    return url.host == "localhost"
