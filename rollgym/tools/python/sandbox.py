"""Runs programs, calls their functions and checks them against asserts, each time in a fresh process."""

import logging
import marshal
import os
import shutil
import signal
import socket
import sys
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, Self

from msgspec.structs import replace

from rollgym.errors import InputError, Unavailable
from rollgym.tools.python import guards
from rollgym.tools.python.buffers import Buffers, read
from rollgym.tools.python.fork_server import ForkServer
from rollgym.tools.python.free_names import helpers_of
from rollgym.tools.python.guest import wire
from rollgym.tools.python.guest.asserts.collecting import FILE
from rollgym.tools.python.packages import find_packages
from rollgym.tools.python.records import Caps, Outcome, Program, Status

log = logging.getLogger(__name__)

_TRIES = 3
# Slow to import, but they would slow every fork, so programs that name them get a server of their own.
_HEAVY = ("numpy", "sympy")
_VERDICTS: dict[int, Status] = {wire.PASSED: "ok", wire.FAILED: "wrong", wire.OUT_OF_MEMORY: "memory"}


class Sandbox:
    """Use as `async with Sandbox() as sandbox`. A fault that outlasts the retries raises `Unavailable`.

    `unguarded` names the guards to do without, if the machine lacks them. `concurrency` can lower the
    number of executions at once, which is one for each CPU. `packages` names installed packages that
    programs may use besides the common ones.
    """

    def __init__(
        self,
        unguarded: str | Iterable[str] = (),
        concurrency: int | None = None,
        packages: str | Iterable[str] = (),
    ) -> None:
        if sys.platform == "win32":
            raise InputError("the sandbox needs fork, which Windows lacks; use WSL")
        from rollgym.tools.python.slots import Slots

        self._waived = guards.parse_names(unguarded)
        self.packages = find_packages(packages)
        self._slots = Slots(concurrency)
        self._servers: dict[tuple[str, ...], ForkServer] = {}
        self._bwrap: str | None = None
        #: The guards that held when they were tried.
        self.guards: list[str] = []

    async def __aenter__(self) -> Self:
        try:
            self.guards = await guards.find_guards(self.run)
            # bubblewrap can stand in for Landlock, but the guard needs seccomp too.
            if "files" not in self.guards and "processes" in self.guards:
                await self._try_bubblewrap()
            level = logging.INFO if len(self.guards) == len(guards.GUARDS) else logging.WARNING
            log.log(level, "%s", guards.describe(self.guards, self._waived))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._slots.close()
        self._close_servers()

    async def _try_bubblewrap(self) -> None:
        if (bwrap := shutil.which("bwrap")) is None:
            return
        self._close_servers()
        self._bwrap = bwrap
        try:
            held = await guards.find_guards(self.run)
            problem = None if set(held) > set(self.guards) else f"under it, the guards are {', '.join(held)}"
        except Unavailable as error:
            problem = str(error)
        if problem is None:
            self.guards = held
            log.info("this kernel has no Landlock, so the sandbox runs under %s", bwrap)
        else:
            self._close_servers()
            self._bwrap = None
            log.warning("this kernel has no Landlock, and %s cannot stand in for it: %s", bwrap, problem)

    def _close_servers(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    async def run(self, program: Program, stdin: bytes, caps: Caps) -> Outcome:
        return await self.retrying(program.source, lambda s: _execute(s, caps, program, stdin, "run"))

    async def call(self, program: Program, name: str, arguments: bytes, caps: Caps) -> Outcome:
        """Call `Solution().name` or `name`, with a JSON array of arguments."""
        return await self.retrying(
            program.source, lambda s: _execute(s, caps, program, b"", "call", name, arguments)
        )

    async def check(
        self, program: Program, tests: str, names: tuple[str, ...], caps: Caps, setup: str = ""
    ) -> Outcome:
        """Run `setup` and then `tests` in a second process, where `names` stand for the program's objects.

        With no `names`, a name that the tests lack is the program's, unless it is a standard helper of
        theirs. "ok" means that they ran to their end.
        """
        helpers = {} if names else helpers_of(tests, setup)
        code = _compiled(setup, "<setup>"), _compiled(tests, FILE)
        judging = marshal.dumps(("judge", tests, tuple(names), helpers, *code))
        return await self.retrying(program.source + tests, lambda s: _check(s, caps, program, judging))

    async def check_in_same_process(self, program: Program, tests: str, caps: Caps) -> Outcome:
        """Run `tests` after the program, in its namespace. They can patch it, and it can cheat them."""
        return await self.retrying(program.source + tests, lambda s: _check_inside(s, caps, program, tests))

    async def retrying(self, source: str, attempt: Callable[[ForkServer], Awaitable[Outcome]]) -> Outcome:
        """Run again after a fault, and after a kill from outside, such as the system's when memory is short.

        A program can kill itself too, so a kill that recurs is its own error, and never an outage.
        """
        for remaining in reversed(range(_TRIES)):
            try:
                async with self.turn_on(source) as server:
                    return await attempt(server)
            except Killed as killed:
                outcome = killed.outcome
            except Unavailable:
                if not remaining:
                    raise
        return outcome

    @asynccontextmanager
    async def turn_on(self, source: str | ForkServer) -> AsyncIterator[ForkServer]:
        """Wait for a slot, and give the server that suits some source code, or the one given."""
        try:
            async with self._slots.hold():
                server = self._server_for(source) if isinstance(source, str) else source
                await server.ready()
                yield server
        except OSError as error:
            raise Unavailable(f"the sandbox cannot start a program: {error}") from None

    def _server_for(self, source: str) -> ForkServer:
        preload = tuple(name for name in _HEAVY if name in source and self.packages.has(name))
        if preload not in self._servers or self._servers[preload].lost:
            self._servers[preload] = ForkServer(self.packages, preload, self._bwrap)
        return self._servers[preload]


class Killed(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@lru_cache(256)
def _compiled(source: str, file: str) -> str | bytes:
    """Tests are not the policy's, so they can be compiled here, where the compiler is warm."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # Not optimised, whatever this process is: that would remove the asserts.
            return marshal.dumps(compile(source, file, "exec", dont_inherit=True, optimize=0))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source


async def _execute(
    server: ForkServer, caps: Caps, program: Program, stdin: bytes, mode: str, *more: Any
) -> Outcome:
    with Buffers() as files:
        process = _process(files, program, stdin, mode, *more)
        channel = [files.new()] if mode == "call" else []
        reply = await server.wait(server.send(wire.START, caps, process + channel), caps)
        outcome = _outcome(program, process, status_of(reply, reply.last))
        if reply.last == -signal.SIGKILL and reply.ending == wire.EXITED:
            raise Killed(outcome)
        return replace(outcome, result=read(channel[0])) if channel else outcome


async def _check(server: ForkServer, caps: Caps, program: Program, judging: bytes) -> Outcome:
    with Buffers() as files:
        solution = _process(files, program, b"", "serve")
        report = files.new()
        judge = [files.new(), files.new(), report, files.new(judging)]
        # Our copies are closed at once, so that each process notices the other's end.
        one, other = socket.socketpair()
        with one, other:
            job = server.send(wire.START, caps, [*solution, one.fileno()], [*judge, other.fileno()])
        reply = await server.wait(job, caps)
        if reply.ending != wire.EXITED or reply.last == wire.SOLUTION_LOST:
            status = status_of(reply, reply.first or wire.RAISED)
        else:
            status = _VERDICTS.get(reply.last, "error")
        outcome = replace(_outcome(program, solution, status), result=read(report))
        culprit = reply.first if reply.last == wire.SOLUTION_LOST else reply.last
        if culprit == -signal.SIGKILL and reply.ending == wire.EXITED:
            raise Killed(outcome)
        return outcome


async def _check_inside(server: ForkServer, caps: Caps, program: Program, tests: str) -> Outcome:
    proof = os.urandom(16)
    with Buffers() as files:
        process = _process(files, program, b"", "test", tests, _compiled(tests, FILE), proof)
        report = files.new()
        reply = await server.wait(server.send(wire.START, caps, [*process, report]), caps)
        said = read(report)
        if reply.ending == wire.EXITED and reply.last == wire.PASSED and said == proof:
            return _outcome(program, process, "ok")
        failed = reply.ending == wire.EXITED and reply.last == wire.FAILED
        status = "wrong" if failed else status_of(reply, reply.last or wire.RAISED)
        outcome = replace(_outcome(program, process, status), result=said)
        if reply.last == -signal.SIGKILL and reply.ending == wire.EXITED:
            raise Killed(outcome)
        return outcome


def _process(files: Buffers, program: Program, stdin: bytes, mode: str, *more: Any) -> list[int]:
    # A program that names its own file may read it.
    needs_source = not program.bytecode or "__file__" in program.source
    orders = marshal.dumps((mode, program.source if needs_source else "", program.bytecode, *more))
    return [files.new(stdin), files.new(), files.new(), files.new(orders)]


def _outcome(program: Program, process: list[int], status: Status) -> Outcome:
    _, stdout, stderr, orders = process
    if not program.bytecode:
        note = read(orders)
        if note.startswith(wire.COMPILED):
            program.bytecode = note[1:]
        elif note == wire.NOT_COMPILED and status in ("error", "memory"):
            status = "compile"
    return Outcome(status, read(stdout), read(stderr))


def status_of(reply: wire.Reply, code: int) -> Status:
    endings: dict[int, Status] = {wire.OUT_OF_TIME: "timeout", wire.OUT_OF_SCRATCH: "scratch"}
    codes: dict[int, Status] = {0: "ok", wire.OUT_OF_MEMORY: "memory", -signal.SIGXFSZ: "output"}
    return endings.get(reply.ending) or codes.get(code, "error")
