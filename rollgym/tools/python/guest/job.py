"""A running job, and the measure of what it has used."""

import os
import signal
import time
from contextlib import suppress

from . import scratch
from .wire import EXITED, OUT_OF_SCRATCH, OUT_OF_TIME, WALL_FACTOR, WALL_GRACE, ChildRequest, Reply

TICK = 0.05
_MEASURABLE = os.path.exists("/proc/self/task")


class Job:
    """Its time is CPU time plus sleep: what it would take on an idle machine."""

    def __init__(self, request: ChildRequest) -> None:
        #: Each process, with its exit status once it is reaped.
        self.processes: dict[int, int | None] = {}
        self.folders: list[scratch.Folder] = []
        self.ending = EXITED
        self.made_files = False
        self._reaped_cpu = 0.0
        self.begin(request)

    def begin(self, request: ChildRequest) -> None:
        """Start a fresh budget, as each cell of a session does."""
        self.request, self.paused = request, False
        self._started = self._checked = time.monotonic()
        self._asleep, self._files = 0.0, 0
        self._cpu_before = self._cpu()

    @property
    def alive(self) -> list[int]:
        return [pid for pid, status in self.processes.items() if status is None]

    def check(self, now: float) -> None:
        if now - self._checked < TICK or self.paused:
            return
        if not _MEASURABLE:
            self._asleep += (now - self._checked) / 2
        elif not any(map(_wants_cpu, self.alive)):
            # A long gap means that the server was held up, and says nothing about the job.
            self._asleep += min(now - self._checked, 2 * TICK)
        self._checked = now
        if self._over_time() or now - self._started > WALL_FACTOR * self.request.seconds + WALL_GRACE:
            self.kill(OUT_OF_TIME)
        self.check_scratch()

    def check_scratch(self) -> None:
        if self.made_files and sum(scratch.size(f.path) for f in self.folders) > self.request.scratch_bytes:
            self.kill(OUT_OF_SCRATCH)

    def may_make_file(self) -> bool:
        # Deleted files count too: while open or mapped they keep their space, unseen.
        self._files += 1
        self.check_scratch()
        self.made_files = True
        return self._files <= self.request.files

    def kill(self, ending: int = EXITED) -> None:
        if self.ending == EXITED:
            self.ending = ending
        for pid in self.alive:
            os.kill(pid, signal.SIGKILL)

    def reaped(self, pid: int, status: int, cpu: float) -> None:
        self.processes[pid] = status
        self._reaped_cpu += cpu
        if pid == next(reversed(self.processes)):
            self.kill()

    def reply(self) -> Reply:
        self.check_scratch()
        if self._over_time():
            self.kill(OUT_OF_TIME)
        statuses = [status or 0 for status in self.processes.values()] or [0]
        return Reply(self.request.job, self.ending, statuses[0], statuses[-1])

    def _over_time(self) -> bool:
        return self._cpu() - self._cpu_before + self._asleep > self.request.seconds

    def _cpu(self) -> float:
        seconds = self._reaped_cpu
        for pid in self.alive if _MEASURABLE else ():
            with suppress(OSError):
                seconds += time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid names the clock
        return seconds


def _wants_cpu(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return True  # it is not asleep: gVisor drops this folder while a process is ending
    for thread in threads:
        with suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb") as file:
            if file.read().rpartition(b") ")[2].startswith(b"R"):
                return True
    return False
