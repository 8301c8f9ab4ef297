"""`mcp_tools`, the entry of `tools` that stands for an MCP server's."""

import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollgym.errors import InputError, Unavailable, require_extra
from rollgym.tools.limiter import Limiter
from rollgym.tools.mcp.address import Address, Command, Url
from rollgym.tools.servers import ServerTool, ToolServer
from rollgym.tools.tool import check_limits, is_tag


def mcp_tools(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    per_episode: bool = False,
    only: Iterable[str] | None = None,
    prefix: str = "",
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = 60.0,
    concurrency: int | None = None,
    rate: float | None = None,
) -> ToolServer:
    """The tools of an MCP server, as one entry of `tools`. `server` is a URL, or a command as a list.

    Episodes share the server, unless it is started `per_episode` because it holds state.
    `only` names the tools to take, and `prefix` goes before their names.
    A command gets the variables in `env`, and of ours only such as PATH and HOME. A URL gets `headers`.
    `concurrency` and `rate` hold for all of the server's tools together, across episodes.
    """
    check_limits("mcp_tools", timeout=timeout, concurrency=concurrency, rate=rate)
    address = _address(server, env, headers)
    if per_episode and isinstance(address, Url):
        raise InputError("mcp_tools: a server at a URL cannot be started per episode; give its command")
    if isinstance(only, str):
        only = [only]
    names = None if only is None else tuple(only)
    return McpServer(address, per_episode, names, prefix, timeout, concurrency, rate)


@dataclass(frozen=True)
class McpServer(ToolServer):
    address: Address
    per_episode: bool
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
        from rollgym.tools.mcp.sessions import OwnServers, SharedServer

        servers = OwnServers(self.address) if self.per_episode else SharedServer(self.address)
        try:
            try:
                listed = await servers.list_tools()
            except Unavailable as error:
                raise InputError(str(error)) from None
            limiter = Limiter(self.concurrency, self.rate)
            yield [
                ServerTool(
                    _signature,
                    _as_tag(self.prefix + found.name),
                    (found.description or "").strip(),
                    timeout=self.timeout,
                    # A shared server that hangs may do so through no fault of this episode.
                    remote=not self.per_episode,
                    ordered=not (found.annotations and found.annotations.read_only_hint),
                    parameters=found.input_schema,
                    own_name=found.name,
                    new_session=servers.new_session,
                    limiter=limiter,
                )
                for found in self._wanted(listed)
            ]
        finally:
            await servers.aclose()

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
    return tag if is_tag(tag) else f"tool_{tag}"


def _signature(**arguments: Any) -> str:
    raise TypeError("an MCP server's tool runs only through the environment: await self.run_calls([...])")
