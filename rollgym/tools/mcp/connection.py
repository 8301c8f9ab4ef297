"""One connection to an MCP server, through the official SDK."""

import asyncio
import json
import math
import os
import tempfile
from contextlib import AsyncExitStack
from typing import IO, Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from rollgym.errors import Unavailable, first_line
from rollgym.tools.mcp.address import Address, Command, Url
from rollgym.tools.tool import Result

START_SECONDS = 120.0
_MOST_LOG_BYTES = 1 << 20
#: The SDK reports an HTTP error or a garbled response under these codes.
_HTTP_FAULTS = (types.INTERNAL_ERROR, types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.PARSE_ERROR)


class Connection:
    """It starts at once, in a task of its own, since the SDK's contexts must be left where they were entered.

    That task is never cancelled through asyncio, which would defeat the SDK's shutdown of a process.
    `starts` caps how many servers start at a time.
    """

    def __init__(self, address: Address, starts: asyncio.Semaphore) -> None:
        self._address = address
        self._client: Client | None = None
        self._log: IO[bytes] | None = None
        self._starting = anyio.CancelScope()
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        #: Why it can take no more calls.
        self.failure: str | None = None
        self.task = asyncio.create_task(self._hold(starts))

    async def ready(self) -> Client:
        await self._settled.wait()
        if self.failure is not None or self._client is None:
            raise Unavailable(self.failure or f"{self._address.label} has been closed")
        return self._client

    async def list_tools(self) -> list[types.Tool]:
        client = await self.ready()
        try:
            with anyio.fail_after(START_SECONDS):
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor is not None:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            raise Unavailable(self._fail("did not list its tools", error)) from None
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        client = await self.ready()
        if self._log is not None and os.fstat(self._log.fileno()).st_size > _MOST_LOG_BYTES:
            self._log.truncate(0)
        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            over_http = isinstance(self._address, Url) and error.code in _HTTP_FAULTS
            if over_http or isinstance(error, ConnectionClosedError):
                raise Unavailable(self._fail(f"failed during a call of {name}", error)) from None
            return Result(f"Error: {error.message}", ok=False)
        except Exception as error:  # an answer that breaks the protocol
            raise Unavailable(self._fail(f"failed during a call of {name}", error)) from None
        text = _text_of(result)
        if result.is_error and not text.startswith("Error"):
            text = f"Error: {text}"
        return Result(text, ok=not result.is_error)

    def close(self) -> None:
        """Begin to close. `task` ends when the server has."""
        self._closing.set()
        if not self._settled.is_set():
            self._starting.cancel()

    async def _hold(self, starts: asyncio.Semaphore) -> None:
        with tempfile.TemporaryFile("a+b", buffering=0) as self._log:
            try:
                with self._starting:
                    async with AsyncExitStack() as stack:
                        async with starts:
                            self._starting.deadline = anyio.current_time() + START_SECONDS
                            self._client = await self._connect(stack)
                            self._starting.deadline = math.inf
                        self._settled.set()
                        await self._closing.wait()
                if not self._closing.is_set():
                    self._fail("did not start", TimeoutError(f"no answer in {START_SECONDS:g} s"))
            except Exception as error:
                self._fail("has failed" if self._client else "did not start", error)
            finally:
                self._client = self._log = None
                self._settled.set()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        if isinstance(self._address, Command):
            program, *arguments = self._address.words
            command = StdioServerParameters(command=program, args=arguments, env=dict(self._address.env))
            transport = stdio_client(command, errlog=cast(TextIO, self._log))
        else:
            # The tools' own limits apply to a call's time, and to how many are made at once.
            http = httpx2.AsyncClient(
                headers=dict(self._address.headers),
                timeout=httpx2.Timeout(None, connect=30),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            )
            await stack.enter_async_context(http)
            transport = streamable_http_client(
                self._address.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        return await stack.enter_async_context(Client(transport))

    def _fail(self, what: str, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self.failure is None:
            self.failure = f"{self._address.label} {what}: {first_line(error)}{self._last_words()}"
        return self.failure

    def _last_words(self) -> str:
        if self._log is None:
            return ""
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 300))
        line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"; its last output was {line!r}" if line else ""


def _text_of(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} left out: it is not text]"
