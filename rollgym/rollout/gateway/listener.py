"""Accepts all the connections that are waiting, where uvloop's own servers take one in each turn of the loop.

A turn of a busy loop plays hundreds of episodes, so at that rate a new connection can wait out a whole run.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Self

log = logging.getLogger(__name__)

#: A whole batch of agents connects at once, and one that finds the queue full tries again only seconds
#: later. The system lowers this to its own limit.
_BACKLOG = 65_535
_RETRY_SECONDS = 1.0


class Listener:
    """Gives each connection to a new protocol, on the running event loop."""

    def __init__(self, listening: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        self._socket, self._protocol = listening, protocol
        self._socket.setblocking(False)
        self.host, self.port = listening.getsockname()[:2]
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        self._accepting = self._loop.create_task(self._accept())

    @classmethod
    async def open(cls, host: str, protocol: Callable[[], asyncio.Protocol]) -> Self:
        """Listen on a free port, at the first of the host's addresses that this machine has."""
        failure = OSError("it has no address")
        found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        for family, _, _, _, address in found:
            try:
                return cls(socket.create_server(address, family=family, backlog=_BACKLOG), protocol)
            except OSError as error:
                failure = error
        raise failure

    async def aclose(self) -> None:
        """Stop accepting. The connections that were accepted are left to their protocols."""
        self._accepting.cancel()
        try:
            await asyncio.wait([self._accepting, *self._connecting])
        finally:
            self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._socket)
                with suppress(BlockingIOError):
                    while True:
                        self._begin(connection)
                        connection, _ = self._socket.accept()
            except ConnectionError:
                continue  # the client gave up while it waited
            except OSError as error:
                log.warning("the agents' endpoint cannot accept a connection: %s; trying again", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _begin(self, connection: socket.socket) -> None:
        task = self._loop.create_task(self._connect(connection))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol, connection)
        except OSError:
            connection.close()  # the client has hung up already
