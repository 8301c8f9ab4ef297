"""Gives each episode its MCP server: one that all share, or one of its own."""

import asyncio
import os
from collections import Counter
from typing import Any

from mcp import types

from rollgym.net import raise_file_limit
from rollgym.tools.mcp.address import Address
from rollgym.tools.mcp.connection import Connection
from rollgym.tools.tool import Result


class Connections:
    """A pool's connections to one address. Closing it waits for them all, even those being closed already."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self._open: set[Connection] = set()

    def connect(self) -> Connection:
        connection = Connection(self._address, self._starts)
        self._open.add(connection)
        connection.task.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    async def aclose(self) -> None:
        await _close(*self._open)


class SharedServer(Connections):
    """After a failure, the next call starts it or reaches it again."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._current = self.connect()
        self._calls: Counter[Connection] = Counter()

    async def list_tools(self) -> list[types.Tool]:
        return await self._current.list_tools()

    def new_session(self) -> "SharedSession":
        return SharedSession(self)

    async def start(self) -> None:
        if self._current.failure is not None:
            failed, self._current = self._current, self.connect()
            self._close_if_idle(failed)
        await self._current.ready()

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        connection = self._current
        self._calls[connection] += 1
        try:
            return await connection.call(name, arguments)
        finally:
            self._calls[connection] -= 1
            if connection is not self._current:
                self._close_if_idle(connection)

    def _close_if_idle(self, connection: Connection) -> None:
        """One call's HTTP error need not fail the others that are under way."""
        if not self._calls[connection]:
            del self._calls[connection]
            connection.close()


class SharedSession:
    holds_state = False

    def __init__(self, server: SharedServer) -> None:
        self._server = server

    async def start(self) -> None:
        await self._server.start()

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        return await self._server.call(name, arguments)

    async def aclose(self) -> None:
        pass


class OwnServers(Connections):
    async def list_tools(self) -> list[types.Tool]:
        raise_file_limit()  # each episode's server takes three descriptors
        connection = self.connect()
        try:
            return await connection.list_tools()
        finally:
            await _close(connection)

    def new_session(self) -> "OwnSession":
        return OwnSession(self.connect())


class OwnSession:
    """Made at the episode's first call. Its server is never restarted, since its state would be lost."""

    holds_state = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def start(self) -> None:
        await self._connection.ready()

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        return await self._connection.call(name, arguments)

    async def aclose(self) -> None:
        await _close(self._connection)


async def _close(*connections: Connection) -> None:
    for connection in connections:
        connection.close()
    if connections:
        await asyncio.wait([connection.task for connection in connections])  # which never cancels them
