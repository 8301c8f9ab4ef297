"""Lets a container with no network reach one loopback port of this machine, under the same address.

`relay.pl` listens on that port in the container, and passes the connections through its own pipes.
"""

import asyncio
import shlex
import struct
from contextlib import suppress
from importlib.resources import files

from rollgym.concurrency.cancelling import cancel_all
from rollgym.concurrency.deadlines import Deadline, Overdue
from rollgym.errors import Refused
from rollgym.sandboxes.container import Container, ContainerBroken, Pipe

LOOPBACK = "127.0.0.1"
_SCRIPT = (files(__package__) / "relay.pl").read_text()
_HEADER = struct.Struct("!cIH")
_CHUNK = 60_000
#: What runs in the container is not trusted, and must not use up this process's files.
_MOST_CONNECTIONS = 256
_START_SECONDS, _END_SECONDS = 120.0, 5.0


class Relay:
    def __init__(self, pipe: Pipe, port: int) -> None:
        self._pipe, self._port, self._unread = pipe, port, b""
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._serving: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, container: Container, port: int) -> "Relay":
        """Raises `ContainerBroken` if the relay does not start."""
        pipe = await container.attach(shlex.join(["exec", "perl", "-e", _SCRIPT, str(port)]), "root")
        if pipe is None:
            raise Refused("a program in a container needs podman or Docker, to reach its endpoint")
        relay, first = cls(pipe, port), None
        try:
            with suppress(Overdue):
                async with Deadline(_START_SECONDS):
                    first = await relay._next_frame()
            if first != (b"R", 0, b""):
                await container.run(":", user="root")  # which raises if the container has gone
                raise ContainerBroken("a program's container needs perl, which relays its requests")
        except BaseException:
            await relay.aclose()
            raise
        relay._serving = asyncio.create_task(relay._serve())
        return relay

    async def aclose(self) -> None:
        self._send(b"Q", 0)
        tasks = [self._serving] if self._serving else []
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=_END_SECONDS)
        finally:
            await cancel_all([*tasks, *self._answering])
            for writer in self._connections.values():
                writer.close()
            await self._pipe.aclose()

    def _send(self, kind: bytes, number: int, data: bytes = b"") -> None:
        self._pipe.write(_HEADER.pack(kind, number, len(data)) + data)

    async def _next_frame(self) -> tuple[bytes, int, bytes] | None:
        while True:
            if len(self._unread) >= _HEADER.size:
                kind, number, length = _HEADER.unpack_from(self._unread)
                if len(self._unread) >= (end := _HEADER.size + length):
                    data, self._unread = self._unread[_HEADER.size : end], self._unread[end:]
                    return kind, number, data
            if not (more := await self._pipe.read()):
                return None
            self._unread += more

    async def _serve(self) -> None:
        while frame := await self._next_frame():
            kind, number, data = frame
            try:
                if writer := self._connections.get(number):
                    writer.write(data)
                    await writer.drain()
                    if kind == b"C":
                        self._drop(number)
                elif kind == b"O":
                    await self._connect(number)
            except OSError:
                self._drop(number)

    async def _connect(self, number: int) -> None:
        if len(self._connections) >= _MOST_CONNECTIONS:
            self._drop(number)
            return
        reader, self._connections[number] = await asyncio.open_connection(LOOPBACK, self._port)
        answering = asyncio.create_task(self._pass_back(number, reader))
        self._answering.add(answering)
        answering.add_done_callback(self._answering.discard)

    async def _pass_back(self, number: int, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while data := await reader.read(_CHUNK):
                self._send(b"D", number, data)
        self._drop(number)

    def _drop(self, number: int) -> None:
        if writer := self._connections.pop(number, None):
            writer.close()
        self._send(b"C", number)
