"""The fork server: forks a confined child for each job, enforces its limits, and reaps it."""

import _socket
import gc
import marshal
import os
import select
import signal
import struct
import sys
import time
from contextlib import suppress
from typing import NoReturn

from . import child, preamble, questions, wire
from .confine import Confinement
from .finder import Finder
from .job import TICK, Job
from .scratch import Folder, Folders, make_hidden
from .wire import ChildRequest, Reply

_EMPTY_BYTES = b"".__sizeof__()
_MOST_FILLING = 50_000
_ANCILLARY_BYTES = _socket.CMSG_SPACE(2 * wire.DESCRIPTORS * 4)


def main() -> None:
    """Standard input is the setup, and standard output the socket to the sandbox."""
    setup = wire.Setup(*marshal.loads(os.pread(0, os.fstat(0).st_size, 0)))
    # While the server holds a child's descriptor numbers, nothing that it opens or receives can take them.
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, wire.CHANNEL)
    link = _socket.socket(fileno=os.dup(1))
    os.dup2(null, 0)
    os.dup2(null, 1)
    sys.meta_path.append(Finder(setup.modules, setup.metadata))
    preamble.install(setup.preload)
    Server(link, setup).serve()


class Server:
    def __init__(self, link: _socket.socket, setup: wire.Setup) -> None:
        self._link, self._clone = link, setup.calls.get("clone", -1)
        hidden = make_hidden(setup.root) if setup.in_bubblewrap else []
        self._confinement = Confinement(setup)
        self._folders = Folders(setup.root, self._confinement, hidden)
        self._jobs: dict[int, Job] = {}
        self._by_pid: dict[int, Job] = {}
        self._signals, wakeup = os.pipe()
        # A child that cannot confine itself says so here. It closes the pipe before any program runs.
        self._faults, self._report_fault = os.pipe()
        os.set_blocking(wakeup, False)
        os.set_blocking(self._faults, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        self._highest = self._report_fault

    def serve(self) -> None:
        """Until the sandbox closes its end of the socket, or dies."""
        listener, link = self._confinement.listener, self._link.fileno()
        events = select.poll()
        for descriptor in filter(None, (link, self._signals, listener)):
            events.register(descriptor, select.POLLIN)
        # A collection in a child would write to every object, and so copy every page.
        gc.collect()
        gc.freeze()
        self._filling = _fill_gaps()
        try:
            self._send(Reply(0, wire.READY))
            while True:
                running = [job for job in self._jobs.values() if not job.paused]
                now = time.monotonic()
                for job in running:
                    job.check(now)
                for descriptor, _ in events.poll(1000 * TICK if running else None):
                    if descriptor == link:
                        self._obey()
                    elif descriptor == listener:
                        questions.answer(listener, self._by_pid, self._clone)
                    else:
                        self._reap()
        except (EOFError, ConnectionError):
            pass
        finally:
            for pid in self._by_pid:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                self._kill_strays(pid)
            self._folders.remove()

    def _obey(self) -> None:
        data, ancillary, _, _ = self._link.recvmsg(wire.REQUEST.size, _ANCILLARY_BYTES)
        if not data:
            raise EOFError
        request = ChildRequest(*wire.REQUEST.unpack(data))
        job = self._jobs.get(request.job)
        if request.action in (wire.START, wire.START_PAUSING):
            self._start(request, [fd for _, _, packed in ancillary for fd in memoryview(packed).cast("i")])
        elif job and request.action == wire.KILL:
            job.kill(wire.KILLED)
        elif job:
            job.begin(request)
            os.kill(job.alive[0], signal.SIGCONT)
        elif request.action == wire.RESUME:
            self._send(Reply(request.job, wire.KILLED))

    def _start(self, request: ChildRequest, descriptors: list[int]) -> None:
        job = self._jobs[request.job] = Job(request)
        # Without the kernel's questions, there is no telling.
        job.made_files = self._confinement.listener is None
        each = len(descriptors) // request.processes
        try:
            for at in range(0, len(descriptors), each):
                job.folders.append(folder := self._folders.take())
                self._highest = max(self._highest, folder.ruleset or 0, *descriptors)
                if (pid := os.fork()) == 0:
                    self._become_child(request, descriptors[at : at + each], folder)
                job.processes[pid], self._by_pid[pid] = None, job
        except OSError as error:
            _complain(error)
            job.kill(wire.FAULT)
            if not job.alive:
                self._finish(job)
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_child(self, request: ChildRequest, descriptors: list[int], folder: Folder) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            os.chdir(folder.path)
            self._confinement.enter(folder.ruleset, request)
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
            os.closerange(len(descriptors), self._highest + 1)
        except BaseException as error:
            os.write(self._report_fault, struct.pack("i", os.getpid()))
            _complain(error)
        else:
            child.main()
        finally:
            os._exit(wire.RAISED)

    def _reap(self) -> None:
        os.read(self._signals, 256)
        while self._by_pid:
            pid, status, usage = os.wait4(-1, os.WNOHANG | os.WUNTRACED)
            if not pid:
                return
            job = self._by_pid[pid]
            if os.WIFSTOPPED(status):
                self._pause(job)
                continue
            del self._by_pid[pid]
            self._kill_strays(pid)
            job.reaped(pid, os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime)
            if status:
                self._note_faults(pid, job)
            if not job.alive:
                self._finish(job)

    def _pause(self, job: Job) -> None:
        """A job that may not pause is left stopped, and runs out of time."""
        if job.request.action != wire.START and job.reply().ending == wire.EXITED:
            job.paused = True
            self._send(Reply(job.request.job, wire.PAUSED))

    def _note_faults(self, reaped: int, its_job: Job) -> None:
        with suppress(BlockingIOError):
            for pid in memoryview(os.read(self._faults, 4096)).cast("i"):
                (its_job if pid == reaped else self._by_pid[pid]).kill(wire.FAULT)

    def _kill_strays(self, pid: int) -> None:
        if not self._confinement.filtered:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def _finish(self, job: Job) -> None:
        reply = self._jobs.pop(job.request.job).reply()
        for folder in job.folders:
            self._folders.give_back(folder, used=job.made_files)
        self._send(reply)

    def _send(self, reply: Reply) -> None:
        self._link.sendall(wire.REPLY.pack(*reply))


def _fill_gaps() -> list[bytes]:
    """Take the free places among the server's objects. Each that a child used would cost it a page."""
    filling: list[bytes] = []
    for size in range(48, 513, 16):
        adjacent = 0
        while adjacent < 8192 // size and len(filling) < _MOST_FILLING:
            filling.append(bytes(size - _EMPTY_BYTES))
            follows = len(filling) > 1 and id(filling[-1]) - id(filling[-2]) == size
            adjacent = adjacent + 1 if follows else 0
    return filling


def _complain(error: BaseException) -> None:
    os.write(2, f"{error}\n".encode())
