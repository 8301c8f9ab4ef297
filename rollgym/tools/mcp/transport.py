"""How an MCP server is reached: by a command, or over streamable HTTP."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

# Loading the certificates for each episode's client would block the event loop.
_tls = cache(httpx2.create_ssl_context)
Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Url:
    url: str = field(repr=False)
    headers: Pairs = field(repr=False)

    @property
    def label(self) -> str:
        """Its name in errors, which runs store. The rest of a URL may hold a key."""
        parts = urlsplit(self.url)
        return f"the MCP server at {parts.scheme}://{parts.netloc.rpartition('@')[2]}"


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...] = field(repr=False)
    env: Pairs = field(repr=False)

    @property
    def label(self) -> str:
        """Its name in errors, which runs store. Other arguments may hold a key."""
        files = [Path(self.words[0]), *self.scripts]
        return f"the MCP server `{' '.join(dict.fromkeys(file.name for file in files))}`"

    @property
    def scripts(self) -> list[Path]:
        """The source files that it names."""
        paths = (Path(word) for word in self.words if word.endswith((".py", ".js", ".mjs", ".ts", ".sh")))
        return [path for path in paths if path.is_file()]


Address = Url | Command


@dataclass
class HttpExchange:
    """The HTTP response to a task's latest request. It has no status over stdio, or if none came."""

    status: int | None = None
    #: Whether it has a type that can hold an MCP message.
    readable: bool = False


# The SDK sends each request in a copy of its caller's context.
_exchange: ContextVar[HttpExchange] = ContextVar("exchange")


@contextmanager
def watch_exchange() -> Iterator[HttpExchange]:
    token = _exchange.set(exchange := HttpExchange())
    try:
        yield exchange
    finally:
        _exchange.reset(token)


class HttpTransport:
    def __init__(self, address: Url) -> None:
        self._address = address
        #: Whether the server has given this client a session.
        self.has_session = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        # The tools' own limits apply to a call's time, and to how many are made at once.
        http = httpx2.AsyncClient(
            headers=dict(self._address.headers),
            verify=_tls(),
            timeout=httpx2.Timeout(None, connect=30),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"response": [self._note]},
        )
        transport = streamable_http_client(
            self._address.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        async with http, transport as streams:
            yield streams

    async def _note(self, response: httpx2.Response) -> None:
        self.has_session |= MCP_SESSION_ID in response.headers
        if response.request.method == "POST" and (exchange := _exchange.get(None)):
            kind = response.headers.get("content-type", "").lower()
            exchange.status = response.status_code
            exchange.readable = kind.startswith(("application/json", "text/event-stream"))
