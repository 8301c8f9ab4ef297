"""Gives each episode its MCP server: one that all share, or one of its own."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

from rollgym.tools.mcp.connection import START_SECONDS, Connection
from rollgym.tools.mcp.transport import Address, Url
from rollgym.tools.tool import Result


class Connections:
    """A pool's connections to one address. Closing it waits for them all, even those being closed already."""

    def __init__(self, address: Address) -> None:
        self._address = address
        # Processes that all start at once would each take too long.
        processes = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self._starts = nullcontext() if isinstance(address, Url) else processes
        self._open: set[Connection] = set()

    def connect(self, *, session: bool = False) -> Connection:
        connection = Connection(self._address, self._starts, session=session)
        self._open.add(connection)
        connection.task.add_done_callback(lambda _: self._open.discard(connection))
        return connection

    async def aclose(self) -> None:
        await close_all(*self._open)


class SharedServer:
    """It is started or reached again after a failure, and after a call that has no answer in `timeout`."""

    def __init__(self, connections: Connections, first: Connection, timeout: float | None) -> None:
        self._connections, self._current, self._timeout = connections, first, timeout
        self._calls: Counter[Connection] = Counter()

    def new_session(self) -> "SharedSession":
        return SharedSession(self)

    async def start(self) -> None:
        if self._current.failure is not None:
            failed, self._current = self._current, self._connections.connect()
            self._close_if_idle(failed)
        await self._current.ready()

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        connection, began = self._current, time.monotonic()
        self._calls[connection] += 1
        answer = asyncio.create_task(connection.call(name, arguments))
        try:
            await asyncio.wait([answer])
            return answer.result()
        except asyncio.CancelledError:
            left = START_SECONDS if self._timeout is None else began + self._timeout - time.monotonic()
            _await_in_callers_place(connection, answer, left)
            raise
        finally:
            self._calls[connection] -= 1
            if connection is not self._current:
                self._close_if_idle(connection)

    def _close_if_idle(self, connection: Connection) -> None:
        """One call's failure need not fail the others that are under way."""
        if not self._calls[connection]:
            del self._calls[connection]
            connection.close()


def _await_in_callers_place(connection: Connection, answer: asyncio.Task[Result], seconds: float) -> None:
    """A caller also leaves when its episode is cancelled, so only a missing answer shows a hang."""

    def give_up() -> None:
        if answer.cancel():
            connection.fail("hangs", TimeoutError("a call had no answer"))

    def settle(timer: asyncio.TimerHandle, _: object) -> None:
        timer.cancel()
        if not answer.cancelled():
            answer.exception()  # nobody is left to read it

    answer.add_done_callback(partial(settle, asyncio.get_running_loop().call_later(seconds, give_up)))
    if seconds <= 0:
        give_up()  # before the next call can reach it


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


class OwnSession:
    """An episode's own process, or its own session at a URL. It is made at the episode's first call.

    It is never started again, since its state would be lost. Calls to the tools in `stateless` leave none.
    """

    def __init__(self, connections: Connections, stateless: Collection[str]) -> None:
        self._connection, self._stateless = connections.connect(session=True), stateless
        self.holds_state = False

    async def start(self) -> None:
        await self._connection.ready()

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        self.holds_state |= name not in self._stateless
        return await self._connection.call(name, arguments)

    async def aclose(self) -> None:
        await close_all(self._connection)


async def close_all(*connections: Connection) -> None:
    for connection in connections:
        connection.close()
    if connections:
        await asyncio.wait([connection.task for connection in connections])  # which never cancels them
