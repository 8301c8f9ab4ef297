"""A program on the host, such as `podman exec`, run without blocking the event loop."""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, Self

from rollgym.concurrency.threads import start_thread
from rollgym.errors import Unavailable
from rollgym.sandboxes.container import MOST_BYTES, ContainerBroken, Pipe

_CHUNK = 1 << 16
_COMPLAINT_BYTES = 2000


class Finished(NamedTuple):
    status: int
    output: bytes
    #: The end of its standard error.
    complaint: str


class Process(Pipe):
    """It is started and awaited on a thread, since a fork of a trainer's process takes a long time.

    It has a session of its own, so that Ctrl-C does not stop an engine half-way through a change.
    """

    _writer: asyncio.StreamWriter
    _reader: asyncio.StreamReader
    _reading_end: asyncio.StreamWriter
    _ended: asyncio.Future[int]

    def __init__(self) -> None:
        self._started: Future[subprocess.Popen[bytes]] = Future()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `aclose`)

    @classmethod
    async def start(cls, arguments: Sequence[str]) -> Self:
        self = cls()
        (to_it, stdin), (from_it, stdout) = socket.socketpair(), socket.socketpair()
        _, self._writer = await asyncio.open_connection(sock=to_it)
        self._reader, self._reading_end = await asyncio.open_connection(sock=from_it)

        def run() -> int:
            try:
                with stdin, stdout:
                    child = subprocess.Popen(
                        arguments,
                        stdin=stdin.fileno(),
                        stdout=stdout.fileno(),
                        stderr=self._errors,
                        start_new_session=True,
                        cwd=tempfile.gettempdir(),  # conmon leaves a file named oom there
                    )
            except OSError as error:
                raise Unavailable(f"cannot start {arguments[0]}: {error.strerror}") from None
            self._started.set_result(child)
            return child.wait()

        self._ended = asyncio.wrap_future(start_thread(run))
        return self

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def read(self) -> bytes:
        return await self._reader.read(_CHUNK)

    def end_input(self) -> None:
        if not self._writer.is_closing():
            with suppress(OSError):  # it has ended already
                self._writer.write_eof()

    async def wait(self) -> int:
        return await asyncio.shield(self._ended)

    async def finish(self, stdin: bytes) -> Finished:
        """Give it all of its input, and wait for its end."""
        self.write(stdin)
        self._writer.close()
        output = bytearray()
        while chunk := await self.read():
            output += chunk
            if len(output) > MOST_BYTES:
                raise ContainerBroken(f"a command printed more than {MOST_BYTES >> 20} MB")
        status = await self.wait()
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _COMPLAINT_BYTES))
        return Finished(status, bytes(output), self._errors.read().decode(errors="replace").strip())

    async def aclose(self) -> None:
        self._started.add_done_callback(lambda started: _kill(started.result()))
        # asyncio fails to abort a transport that has closed after draining.
        if not self._writer.is_closing() or self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()
        self._reading_end.close()
        try:
            with suppress(Unavailable):
                await asyncio.shield(self._ended)
        finally:
            self._errors.close()


def _kill(child: "subprocess.Popen[bytes]") -> None:
    if child.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


async def run_process(arguments: Sequence[str], stdin: bytes = b"") -> Finished:
    process = await Process.start(arguments)
    try:
        return await process.finish(stdin)
    finally:
        await process.aclose()
