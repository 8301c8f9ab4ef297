"""Starts a fork server, and sends it jobs."""

import asyncio
import marshal
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path

from msgspec.structs import asdict

from rollgym.errors import Unavailable
from rollgym.tools.python import buffers, seccomp
from rollgym.tools.python.guest import confine, wire
from rollgym.tools.python.packages import Packages
from rollgym.tools.python.readable import Readable
from rollgym.tools.python.records import Caps

_BOOT = "import sys; sys.path.append(sys.argv[1]); from guest.server import main; sys.path.pop(); main()"
# A fixed hash seed makes grading repeatable, and one arena lets many threads fit the memory limit.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1"}
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "PYTHONHOME")
_PATIENCE_SECONDS = 120.0
_STREAMS = ("stdin", "stdout", "stderr")


class ForkServer:
    """Once it is `lost`, every request raises `Unavailable`. With `bwrap`, it runs under that program."""

    def __init__(self, packages: Packages, preload: Sequence[str], bwrap: str | None = None) -> None:
        self.lost: str | None = None
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, asyncio.Future[wire.Reply | None]] = {}
        self._numbers = count(1)
        self._ready = asyncio.Event()
        self._received = b""
        self._root = tempfile.mkdtemp(prefix="rollgym-sandbox-")
        self._files = buffers.Buffers()
        try:
            self._launch(packages, preload, bwrap)
        except OSError:
            self._files.close()
            shutil.rmtree(self._root)
            raise
        self._loop.add_reader(self._link, self._receive)

    def _launch(self, packages: Packages, preload: Sequence[str], bwrap: str | None) -> None:
        setup = _setup(self._root, packages, preload, in_bubblewrap=bwrap is not None)
        command = [sys.executable, "-S", "-P", "-B", "-c", _BOOT, str(Path(__file__).parent)]
        if bwrap:
            command = under_bubblewrap(bwrap, command[1:], self._root, packages.paths)
        self._log = self._files.new()
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_PATIENCE_SECONDS)
        with theirs, buffers.Buffers() as passing:
            self.process = subprocess.Popen(
                command,
                stdin=passing.new(marshal.dumps(tuple(setup))),
                stdout=theirs.fileno(),
                stderr=self._log,
                cwd=self._root,
                env=_ENVIRONMENT
                | {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ},
                start_new_session=True,  # Ctrl-C is for the sandbox's owner to handle
            )

    async def ready(self) -> None:
        if not self._ready.is_set():
            timer = self._loop.call_later(_PATIENCE_SECONDS, self._lose, "did not start")
            try:
                await self._ready.wait()
            finally:
                timer.cancel()

    def send(self, action: int, caps: Caps, *processes: Sequence[int], job: int | None = None) -> int:
        """Returns the job's number, for `wait`. Each process is given as its descriptors."""
        job = job or next(self._numbers)
        request = wire.ChildRequest(action, job, len(processes), **asdict(caps))
        self._transmit(request, [descriptor for process in processes for descriptor in process])
        return job

    async def wait(self, job: int, caps: Caps) -> wire.Reply:
        """Call this straight after `send`, before the loop can deliver the reply."""
        self._waiting[job] = self._loop.create_future()
        seconds = wire.WALL_FACTOR * caps.seconds + wire.WALL_GRACE + _PATIENCE_SECONDS
        timer = self._loop.call_later(seconds, self._lose, "stopped answering")
        try:
            reply = None if self.lost else await self._waiting[job]
        except asyncio.CancelledError:
            self.kill(job)
            raise
        finally:
            timer.cancel()
            del self._waiting[job]
        if reply and reply.ending == wire.FAULT:
            self._lose("could not start a process")
        if reply is None or reply.ending == wire.FAULT:
            raise Unavailable(self.lost)
        return reply

    def kill(self, job: int) -> None:
        self._transmit(wire.ChildRequest(wire.KILL, job), [])

    def close(self) -> None:
        self._lose("is closed")

    def _transmit(self, request: wire.ChildRequest, descriptors: list[int]) -> None:
        if not self.lost:
            try:
                socket.send_fds(self._link, [wire.REQUEST.pack(*request)], descriptors)
            except OSError as error:
                self._lose(f"cannot be reached ({error})")

    def _receive(self) -> None:
        data = b""
        with suppress(OSError):
            data = self._link.recv(1 << 16)
        if not data:
            return self._lose("died")
        data = self._received + data
        whole = len(data) - len(data) % wire.REPLY.size
        self._received = data[whole:]
        for fields in wire.REPLY.iter_unpack(data[:whole]):
            reply = wire.Reply(*fields)
            if reply.ending == wire.READY:
                self._ready.set()
            elif (future := self._waiting.get(reply.job)) and not future.done():
                future.set_result(reply)
        return None

    def _lose(self, how: str) -> None:
        if self.lost:
            return
        said = buffers.read(self._log).decode(errors="replace").strip().rpartition("\n")[2]
        self.lost = f"the sandbox's fork server {how}{said and ': '}{said}"
        self._loop.remove_reader(self._link)
        # Closing is not enough while a process forked from this one has the socket too.
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self._link.close()
        try:
            self.process.wait(2)  # it kills and reaps its children first
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)  # under bubblewrap, there are two
            self.process.wait()
        self._files.close()
        shutil.rmtree(self._root, ignore_errors=True)
        self._ready.set()
        for future in self._waiting.values():
            if not future.done():
                future.set_result(None)


@lru_cache(16)
def _readable(packages: Packages) -> tuple[list[str], str]:
    readable = Readable(packages.paths)
    return readable.whole(), str(readable.stdlib)


def _setup(root: str, packages: Packages, preload: Sequence[str], *, in_bubblewrap: bool) -> wire.Setup:
    machine = platform.machine()
    files = root, packages.modules, packages.metadata, *_readable(packages), list(preload)
    if sys.platform != "linux" or machine not in seccomp.ARCHITECTURES or sys.maxsize < 2**32:
        return wire.Setup(*files, {}, b"", b"", b"")
    asking, plain = [seccomp.server_filter(machine, ask) for ask in (seccomp.ASK_SERVER, seccomp.ALLOW)]
    calls = seccomp.numbers(machine)
    child = seccomp.child_filter(machine)
    return wire.Setup(*files, calls, asking, plain, child, in_bubblewrap)


def under_bubblewrap(
    bwrap: str, arguments: Sequence[str], scratch: str, packages: Iterable[str]
) -> list[str]:
    """Hide the machine's files where the kernel has no Landlock.

    Python with `arguments`, able to read what Landlock would let it, and to write only `scratch`.
    """
    python = os.path.realpath(sys.executable)
    readable = Readable([python, f"{sys.prefix}/pyvenv.cfg", str(Path(confine.__file__).parent), *packages])
    # As the first process of its own namespace, the server sees no others, and its children die with it.
    options = ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--cap-drop", "ALL"]
    for path, allowed in readable.rules.items():
        options += ["--ro-bind", str(path), str(path)] if allowed else ["--tmpfs", str(path)]
    for link in _links(readable):
        options += ["--symlink", str(link.resolve()), str(link)]
    for path, allowed in readable.rules.items():
        options += [] if allowed else ["--remount-ro", str(path)]
    for device in (os.devnull, *confine.DEVICES):
        options += ["--dev-bind", device, device]
    for number, stream in enumerate(_STREAMS):
        options += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{stream}"]
    options += ["--proc", "/proc", "--remount-ro", "/proc", "--tmpfs", scratch, "--remount-ro", "/"]
    return [bwrap, *options, "--chdir", scratch, "--", python, *arguments]


def _links(readable: Readable) -> list[Path]:
    """Those on the way to a readable path, such as /lib, that no mount shows already."""
    steps = {step for path in readable.named if path.exists() for step in (path, *path.parents)}
    links = {step.parent.resolve() / step.name for step in steps if step.is_symlink()}
    return sorted(link for link in links if not readable.allows(link))
