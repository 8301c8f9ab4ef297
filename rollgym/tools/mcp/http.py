"""MCP over streamable HTTP, with the facts of HTTP that the SDK does not pass on."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx2
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from rollgym.tools.mcp.address import Url

# Loading the certificates for each episode's client would block the event loop.
_tls = cache(httpx2.create_ssl_context)


@dataclass
class Exchange:
    """The HTTP response to a task's latest request. It has no status over stdio, or if none came."""

    status: int | None = None
    #: Whether it has a type that can hold an MCP message.
    readable: bool = False


# The SDK sends each request in a copy of its caller's context.
_exchange: ContextVar[Exchange] = ContextVar("exchange")


@contextmanager
def watch_exchange() -> Iterator[Exchange]:
    token = _exchange.set(exchange := Exchange())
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
