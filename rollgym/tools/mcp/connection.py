"""One connection to an MCP server, through the official SDK."""

import asyncio
import json
import math
import os
import tempfile
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from http import HTTPStatus
from typing import IO, Any, TextIO, cast

import anyio
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.shared.exceptions import ConnectionClosedError

from rollgym.core.text import note_for_media
from rollgym.errors import Refused, ToolError, Unavailable, first_line
from rollgym.tools.mcp.transport import Address, Command, HttpExchange, HttpTransport, watch_exchange
from rollgym.tools.tool import Result

START_SECONDS = 120.0
_GOODBYE_SECONDS = 60.0
_MOST_LOG_BYTES = 1 << 20
_DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN)


class Connection:
    """It starts at once, in a task of its own, since the SDK's contexts must be left where they were entered.

    That task is never cancelled through asyncio, which would defeat the SDK's shutdown of a process.
    `starts` caps how many servers start at a time. With `session`, it speaks a version of the protocol
    that has sessions, which the newest over HTTP has not.
    """

    def __init__(
        self, address: Address, starts: AbstractAsyncContextManager[Any], *, session: bool = False
    ) -> None:
        self._address, self._wants_session = address, session
        self._http: HttpTransport | None = None
        self._client: Client | None = None
        self._log: IO[bytes] | None = None
        self._scope = anyio.CancelScope()
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        #: Why it can take no more calls.
        self.failure: str | None = None
        self.task = asyncio.create_task(self._hold(starts))

    async def ready(self) -> Client:
        await self._settled.wait()
        if self.failure is not None or self._client is None:
            raise Unavailable(self.failure or f"{self._address.label} has been closed")
        return self._client

    @property
    def has_session(self) -> bool:
        return self._http is not None and self._http.has_session

    async def list_tools(self) -> list[types.Tool]:
        client = await self.ready()
        try:
            with anyio.fail_after(START_SECONDS):
                page = await client.list_tools()
                tools, cursors = list(page.tools), set()
                while cursor := page.next_cursor:
                    if cursor in cursors:
                        raise ValueError("it gave the same cursor twice, so its list never ends")
                    cursors.add(cursor)
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
        except Exception as error:
            raise Unavailable(self.fail("did not list its tools", error)) from None
        return tools

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        _check_sendable(name, arguments)
        client = await self.ready()
        if self._log is not None and os.fstat(self._log.fileno()).st_size > _MOST_LOG_BYTES:
            self._log.truncate(0)
        with watch_exchange() as exchange:
            try:
                return result_of(await client.call_tool(name, arguments))
            except Exception as error:
                raise self._fault_of(name, error, exchange) from None

    def close(self) -> None:
        """Begin to close. `task` ends when the server has."""
        if self._closing.is_set():
            return
        self._closing.set()
        if not self._settled.is_set():
            self._scope.cancel()
        elif self._http is not None:
            # The SDK would wait for ever to end its session on a server that hangs.
            self._scope.deadline = anyio.current_time() + _GOODBYE_SECONDS

    def _fault_of(self, name: str, error: Exception, exchange: HttpExchange) -> Exception:
        if exchange.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            return ToolError(f"the arguments are too long for {name}")
        if isinstance(error, MCPError) and _is_the_tools_answer(error, exchange):
            return ToolError(error.message)
        status = "" if exchange.status in (None, HTTPStatus.OK) else f" with HTTP {exchange.status}"
        fault = Refused if exchange.status in _DENIALS else Unavailable
        return fault(self.fail(f"failed{status} during a call of {name}", error))

    async def _hold(self, starts: AbstractAsyncContextManager[Any]) -> None:
        with tempfile.TemporaryFile("a+b", buffering=0) as self._log:
            try:
                with self._scope:
                    async with AsyncExitStack() as stack:
                        async with starts:
                            self._scope.deadline = anyio.current_time() + START_SECONDS
                            self._client = await self._connect(stack)
                            self._scope.deadline = math.inf
                        self._settled.set()
                        await self._closing.wait()
                if not self._closing.is_set():
                    self.fail("did not start", TimeoutError(f"no answer in {START_SECONDS:g} s"))
            except Exception as error:
                self.fail("has failed" if self._client else "did not start", error)
            finally:
                self._client = self._log = None
                self._settled.set()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        if isinstance(self._address, Command):
            program, *arguments = self._address.words
            command = StdioServerParameters(command=program, args=arguments, env=dict(self._address.env))
            transport = stdio_client(command, errlog=cast(TextIO, self._log))
        else:
            self._http = HttpTransport(self._address)
            transport = self._http.open()
        mode = "legacy" if self._http and self._wants_session else "auto"
        # A result that breaks the tool's own output schema is still the answer to the model's call.
        return await stack.enter_async_context(Client(transport, mode=mode, validate_tool_results=False))

    def fail(self, what: str, error: BaseException) -> str:
        """Take no more calls, and say why."""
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


def _check_sendable(name: str, arguments: dict[str, Any]) -> None:
    """The SDK drops the whole connection over what it cannot write, such as half a surrogate pair."""
    try:
        json.dumps(arguments, ensure_ascii=False).encode()
    except ValueError as error:
        raise ToolError(f"bad arguments for {name}: {first_line(error)}") from None


def _is_the_tools_answer(error: MCPError, exchange: HttpExchange) -> bool:
    """The code alone cannot tell: servers use the same ones for a handler's error and a lost session."""
    if isinstance(error, ConnectionClosedError):
        return False
    if exchange.status is None:
        return True
    if exchange.status == HTTPStatus.OK:
        return exchange.readable and error.code != types.PARSE_ERROR  # the SDK's code for a garbled reply
    return exchange.status == HTTPStatus.BAD_REQUEST and error.code == types.INVALID_PARAMS


def result_of(result: types.CallToolResult) -> Result:
    texts = [_block_text(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_shown(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(texts)
    if result.is_error and not text.startswith("Error"):
        text = f"Error: {text}"
    return Result(text, ok=not result.is_error)


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return note_for_media(block.type)


def _is_shown(value: Any, texts: list[str]) -> bool:
    """Servers wrap a plain value, as in {"result": 2}, and may give each item of a list its own text."""
    if any(_spells(text, value) for text in texts):
        return True
    if isinstance(value, list):
        return len(value) == len(texts) > 0 and all(map(_spells, texts, value))
    return isinstance(value, dict) and len(value) == 1 and _is_shown(next(iter(value.values())), texts)


def _spells(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
