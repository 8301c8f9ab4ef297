"""A running program, whose output is kept as it comes."""

import asyncio
import os
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from rollgym.sandboxes.container import Container
from rollgym.sandboxes.process import Process
from rollgym.sandboxes.shell import Ends, Shell

#: How much of the start of a program's output is kept, and how much of its end.
END_BYTES = 8000
#: All that a program on this machine gets of our environment, which may hold keys.
_INHERITED = ("PATH", "LANG", "LC_ALL", "TMPDIR", "TZ")
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
#: Its caller times a program, but the shell needs a limit too.
_SHELL_SECONDS = 30 * 24 * 3600.0
_KILL_SECONDS = 30.0
#: Kills the process group of each child of `$parent`.
_KILL_JOBS = """
for stat in /proc/[0-9]*/stat; do
    read -r line < "$stat" && set -- ${line##*) } && [[ $2 == "$parent" ]] && kill -KILL -- "-$3"
done
"""


class Program(ABC):
    @property
    @abstractmethod
    def output(self) -> str:
        """The start and the end of what it has printed so far."""

    @abstractmethod
    async def run(self) -> int:
        """Run it to its end, and return its exit status."""

    @abstractmethod
    async def kill(self) -> None:
        """Have `run` return."""

    @abstractmethod
    async def aclose(self) -> None: ...


class HostProgram(Program):
    """It has an empty home folder, which is also where it starts unless it is given a `cwd`."""

    def __init__(self, arguments: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        self._home = TemporaryDirectory(prefix="rollgym-program-", ignore_cleanup_errors=True)
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._given = {
            "arguments": arguments,
            "env": {**inherited, "HOME": self._home.name, **env},
            "cwd": str(Path(cwd or self._home.name).absolute()),
        }
        self._output = Ends(END_BYTES)
        self._process: Process | None = None

    @property
    def output(self) -> str:
        return self._output.text

    async def run(self) -> int:
        process = self._process = await Process.start([sys.executable, "-I", "-S", _SUPERVISOR])
        # As input, since any user of the machine can read a command line.
        process.write(msgspec.json.encode(self._given) + b"\n")
        while data := await process.read():
            self._output.add(data)
            await self._output.slow_a_flood()
        return await process.wait()

    async def kill(self) -> None:
        if self._process:
            self._process.end_input()

    async def aclose(self) -> None:
        if process := self._process:
            process.end_input()
            await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=_KILL_SECONDS)
            await process.aclose()
        await asyncio.to_thread(self._home.cleanup)


class ContainerProgram(Program):
    """What it leaves running, such as a server, stays until the container is removed."""

    def __init__(
        self,
        container: Container,
        user: str | None,
        arguments: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
    ) -> None:
        self._container, self.shell = container, Shell(container, user, END_BYTES)
        steps = [
            shlex.join(["cd", "--", cwd or "."]),
            shlex.join(["export", *(f"{name}={value}" for name, value in env.items())]),
            shlex.join(["exec", "--", *arguments]),
        ]
        # Without the shell's own errors, since it would report a killed job with its whole command.
        self._command = f"{{ ({' && '.join(steps)}) 2>&1; }} 2>/dev/null"
        self._output: str | None = None

    @property
    def output(self) -> str:
        return self.shell.output if self._output is None else self._output

    async def run(self) -> int:
        await self.shell.run(":", _KILL_SECONDS)  # which tells its process id, for `kill`
        result = await self.shell.run(self._command, _SHELL_SECONDS)
        self._output = result.text
        return result.status if result.outcome == "done" else 128 + 9

    async def kill(self) -> None:
        if pids := self.shell.pids:
            await self._container.run(f"parent={pids[-1]}; {_KILL_JOBS}", user="root", seconds=_KILL_SECONDS)

    async def aclose(self) -> None:
        await self.shell.aclose()
