"""`mcp_tools`, the entry of `tools` that stands for an MCP server's."""

import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollgym.concurrency.limiter import Limiter
from rollgym.errors import InputError, Unavailable, require_extra
from rollgym.tools.mcp.transport import Address, Command, Url
from rollgym.tools.tool import (
    RESERVED_TAGS,
    ServerSession,
    ServerTool,
    ToolServer,
    check_limits,
    is_valid_name,
)

if TYPE_CHECKING:
    from rollgym.tools.mcp.connection import Connection
    from rollgym.tools.mcp.sessions import Connections


def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    per_episode: bool | None = None,
    only: Iterable[str] | None = None,
    prefix: str = "",
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = 60.0,
    concurrency: int | None = None,
    rate: float | None = None,
) -> ToolServer:
    """The tools of an MCP server, as one entry of `tools`. `server` is a URL, or a command as a list.

    Each episode gets its own process, or its own session at a URL, unless the server marks all the tools
    as read-only. `per_episode` decides that in the marks' place. A tool without that mark is `ordered`.

    `only` names the tools to take, as the server has them, and `prefix` goes before each name. A character
    that a tag cannot hold becomes `_`, and a name that is still no valid tag, such as `answer`, gets `tool_`
    before it.

    A command gets the variables in `env`, and inherits only HOME, LOGNAME, PATH, SHELL, TERM and USER.
    A URL gets `headers`, such as Authorization.

    `timeout` is the seconds for a call, not counting the server's start. `concurrency` and `rate` hold for
    all of the server's tools together, across episodes.

    The tools are listed once, when the engine opens, and the run stops if that fails. The server checks each
    call's arguments. The model reads a result's text, and then its `structuredContent` as JSON unless the
    text holds that. Images and audio are replaced by a note.
    """
    check_limits("mcp_tools", timeout=timeout, concurrency=concurrency, rate=rate)
    address = _address(server, env, headers)
    if isinstance(only, str):
        only = [only]
    names = None if only is None else tuple(only)
    return McpServer(address, per_episode, names, prefix, timeout, concurrency, rate)


@dataclass(frozen=True)
class McpServer(ToolServer):
    address: Address
    per_episode: bool | None
    only: tuple[str, ...] | None
    prefix: str
    timeout: float | None
    concurrency: int | None
    rate: float | None

    @property
    def files(self) -> list[Path]:
        return self.address.scripts if isinstance(self.address, Command) else []

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sequence[ServerTool]]:
        require_extra("mcp", "mcp", "mcp_tools")
        from rollgym.tools.mcp.sessions import Connections, SharedServer

        connections = Connections(self.address)
        try:
            first = connections.connect()
            try:
                wanted = self._wanted(await first.list_tools())
            except Unavailable as error:
                raise InputError(str(error)) from None
            read_only = {each.name for each in wanted if each.annotations and each.annotations.read_only_hint}
            all_read_only = all(each.name in read_only for each in wanted)
            shared = all_read_only if self.per_episode is None else not self.per_episode
            new_session: Callable[[], ServerSession]
            if shared:
                new_session = SharedServer(connections, first, self.timeout).new_session
            else:
                new_session = await self._own_sessions(connections, first, read_only)
            limiter = Limiter(self.concurrency, self.rate)
            yield [
                ServerTool(
                    _signature,
                    _as_tag(self.prefix + found.name),
                    (found.description or "").strip(),
                    timeout=self.timeout,
                    # A process that serves others too may hang through no fault of this episode.
                    remote=shared or isinstance(self.address, Url),
                    ordered=found.name not in read_only,
                    parameters=found.input_schema,
                    own_name=found.name,
                    new_session=new_session,
                    limiter=limiter,
                )
                for found in wanted
            ]
        finally:
            await connections.aclose()

    async def _own_sessions(
        self, connections: "Connections", first: "Connection", read_only: set[str]
    ) -> Callable[[], ServerSession]:
        from rollgym.net import raise_file_limit
        from rollgym.tools.mcp.sessions import OwnSession, close_all

        raise_file_limit()  # each episode's server takes three descriptors
        await close_all(first)
        if isinstance(self.address, Url):
            trial = connections.connect(session=True)
            with suppress(Unavailable):  # as from a server that speaks only the newest protocol
                await trial.ready()
            await close_all(trial)
            if not trial.has_session:
                cause = f" ({trial.failure})" if trial.failure else ""
                raise InputError(
                    f"{self.address.label} gives no sessions{cause}, so an episode could find what another "
                    "has changed. Give mcp_tools the server's command in place of its URL, or "
                    "per_episode=False if its tools change nothing"
                )
        # A user who asks for a server each knows of state that the marks do not show.
        return partial(OwnSession, connections, () if self.per_episode else read_only)

    def _wanted(self, listed: Sequence[Any]) -> list[Any]:
        names = [found.name for found in listed]
        if missing := [name for name in self.only or () if name not in names]:
            raise InputError(f"{self.address.label} has no tool {missing[0]!r}; it has {', '.join(names)}")
        wanted = [found for found in listed if self.only is None or found.name in self.only]
        if not wanted:
            raise InputError(f"{self.address.label} gives no tools")
        return wanted


def _address(
    server: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    headers: Mapping[str, str] | None,
) -> Address:
    for name, value in {**(env or {}), **(headers or {})}.items():
        if not isinstance(value, str):
            raise InputError(f"mcp_tools: the value of {name} must be text, not {type(value).__name__}")
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        if env:
            raise InputError("mcp_tools: `env` is for a command; a URL takes `headers`")
        return Url(server, tuple((headers or {}).items()))
    if not (isinstance(server, list | tuple) and server):
        raise InputError('mcp_tools takes an http(s) URL, or a command as a list: ["python", "server.py"]')
    if headers:
        raise InputError("mcp_tools: `headers` are for a URL; a command takes `env`")
    return Command(tuple(map(str, server)), tuple((env or {}).items()))


def _as_tag(name: str) -> str:
    tag = re.sub(r"[^\w.-]", "_", name)
    return tag if is_valid_name(tag) and tag not in RESERVED_TAGS else f"tool_{tag}"


def _signature(**arguments: Any) -> str:
    raise TypeError("an MCP server's tool runs only through the environment: await self.run_calls([...])")
