"""A shell in a container that keeps its folder, variables and jobs from one command to the next.

`shell.sh` runs in the container, and keeps to each command's time limit. After each command the shell saves
its folder, variables and functions, so that another can take its place however it ends.
"""

import asyncio
import math
import os
import re
from contextlib import suppress
from importlib.resources import files
from typing import Literal, NamedTuple, cast

from rollgym.concurrency.cancelling import cancel_all
from rollgym.concurrency.deadlines import Deadline, Overdue
from rollgym.errors import ToolError
from rollgym.sandboxes.container import Container, Pipe

#: How much of the start of a command's output is kept, and how much of its end.
END_BYTES = 5000
_SUPERVISOR = (files(__package__) / "shell.sh").read_bytes()
#: How much longer than its command the supervisor may take, before it is given up too.
_GRACE_SECONDS = 15.0
# Beyond this, output is read slowly, so that a flood takes little of the event loop's time.
_FLOOD_BYTES = 8 << 20
_FLOOD_PAUSE = 0.005
_REPORT_BYTES = 128

Outcome = Literal["done", "exited", "timeout", "killed"]


class ShellResult(NamedTuple):
    outcome: Outcome
    status: int
    text: str


class Ends:
    """The start and the end of a stream, however long it grows."""

    def __init__(self, kept: int) -> None:
        self._kept, self._start, self._end, self.size = kept, b"", b"", 0

    def add(self, data: bytes) -> None:
        room = self._kept - len(self._start)
        self._start += data[:room]
        self._end = (self._end + data[room:])[-self._kept :]
        self.size += len(data)

    async def slow_a_flood(self) -> None:
        if self.size > _FLOOD_BYTES:
            await asyncio.sleep(_FLOOD_PAUSE)

    @property
    def text(self) -> str:
        left_out = self.size - len(self._start) - len(self._end)
        gap = f"\n[... {left_out} bytes left out ...]\n" if left_out else ""
        return (self._start + gap.encode() + self._end).decode(errors="replace")


class Shell:
    def __init__(self, container: Container, user: str | None, end_bytes: int = END_BYTES) -> None:
        self._container, self._user, self._end_bytes = container, user, end_bytes
        self._state = f"/dev/shm/.shell-{os.urandom(4).hex()}"
        self._mark = os.urandom(8).hex()
        self._report = re.compile(rf"{self._mark} (done|exited|timeout) (\d+) ([\d ]+)\n".encode())
        self._pipe: Pipe | None = None
        self._reading: asyncio.Task[None] | None = None
        self._reported: asyncio.Future[ShellResult] | None = None
        #: What jobs print between two commands is shown with the second.
        self._output, self._unread = Ends(self._end_bytes), b""
        #: Those of the supervisor and the shell, in the container.
        self.pids: list[int] = []

    @property
    def enter_folder(self) -> str:
        """A command that takes another bash to this shell's folder."""
        return f'eval "$(tail -n 1 {self._state} 2>/dev/null)" 2>/dev/null'

    @property
    def output(self) -> str:
        """What the running command has printed so far."""
        return self._output.text + self._unread.decode(errors="replace")

    async def run(self, command: str, seconds: float) -> ShellResult:
        if "\0" in command:
            raise ToolError("a command cannot hold a NUL character")
        request = f"{self._mark} {math.ceil(seconds * 10)}\n{command}\0".encode(errors="replace")
        try:
            async with Deadline(seconds + _GRACE_SECONDS):
                result = await self._ask(request)
        except Overdue:
            result = self._result("timeout")
            await self._kill()
        except asyncio.CancelledError:
            await self.aclose()  # or its report would pass for the next command's
            raise
        if result.outcome == "killed":
            await self._kill()
        return result

    async def aclose(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe and self._reading:
            await cancel_all([self._reading])
            await pipe.aclose()

    async def _ask(self, request: bytes) -> ShellResult:
        if self._reading and self._reading.done():
            await self.aclose()
        self._reported = asyncio.get_running_loop().create_future()
        script = _SUPERVISOR + f"_serve {self._state}\n".encode()
        if self._pipe is None:
            self._pipe = await self._container.attach("exec bash -s", self._user)
            if self._pipe is None:
                return await self._ask_once(script + request)
            self._pipe.write(script)
            self._reading = asyncio.create_task(self._read(self._pipe))
        self._pipe.write(request)
        return await self._reported

    async def _ask_once(self, script: bytes) -> ShellResult:
        """Through a file, since a job that holds a pipe open would keep `execute` from returning."""
        most = self._end_bytes + _REPORT_BYTES
        command = (
            'f=$(mktemp /tmp/.XXXXXX) && bash -s >>"$f" 2>&1; wc -c <"$f"; '
            f'{{ head -c {most}; tail -c {most}; }} <"$f"; rm "$f"'
        )
        size, _, output = (await self._container.execute(command, self._user, script))[1].partition(b"\n")
        with suppress(ValueError):
            self._output.size += max(0, int(size) - len(output))
        result = self._take(output) or self._result("killed")
        self._unread, self.pids = b"", []
        return result

    async def _read(self, pipe: Pipe) -> None:
        while data := await pipe.read():
            if result := self._take(data):
                self._answer(result)
            await self._output.slow_a_flood()
        self._answer(self._result("killed"))

    def _take(self, data: bytes) -> ShellResult | None:
        """The result, if the data completes one. A report may come in two pieces, so some is held back."""
        data = self._unread + data
        if not (report := self._report.search(data)):
            self._output.add(data[:-_REPORT_BYTES])
            self._unread = data[-_REPORT_BYTES:]
            return None
        self._unread, self.pids = data[: report.start()], list(map(int, report[3].split()))
        result = self._result(cast(Outcome, report[1].decode()), int(report[2]))
        self._unread = data[report.end() :]
        return result

    def _result(self, outcome: Outcome, status: int = 0) -> ShellResult:
        self._output.add(self._unread)
        output, self._output, self._unread = self._output, Ends(self._end_bytes), b""
        return ShellResult(outcome, status, output.text)

    def _answer(self, result: ShellResult) -> None:
        if self._reported and not self._reported.done():
            self._reported.set_result(result)

    async def _kill(self) -> None:
        """End a shell whose supervisor has gone or hangs. If the container has gone too, this raises."""
        await self.aclose()
        groups, self.pids = " ".join(f"-{pid}" for pid in self.pids), []
        await self._container.run(f"kill -KILL -- {groups}", user="root", seconds=_GRACE_SECONDS)
