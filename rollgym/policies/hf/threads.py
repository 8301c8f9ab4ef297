"""Chooses how many threads torch uses for a model on the CPU.

Torch's threads wait for each other after every operation. If one has to share its core, they all do,
and a pass takes several times as long as on one thread.
"""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

_USERS_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# The system counts in hundredths of a second, so a shorter stretch would be mostly noise.
_MEASURED_SECONDS = 0.5
#: How much of a core other programs may take while it still counts as free.
_TOLERATED_LOAD = 0.25
_changing = threading.Lock()


class _Reading(NamedTuple):
    at: float
    #: The CPU time that other programs have taken on our cores. None where the system does not tell.
    others_seconds: float | None


class Threads:
    """Sets the count for the thread that made it, and for no other. It never exceeds torch's own."""

    def __init__(self) -> None:
        self._most = self._count = torch.get_num_threads()
        # Only OpenMP keeps a count for each thread.
        per_thread = "backend: OpenMP" in torch.__config__.parallel_info()
        self._may_change = per_thread and not any(map(os.environ.get, _USERS_SETTINGS))
        self._cores = _our_cores()
        self._steady = self._free = max(1, len(self._cores) // 2)
        self._last = _read(self._cores)

    def adjust(self, *, repeatable: bool) -> None:
        """Take the free cores. The count moves a sum's last digits, so `repeatable` work has a fixed one."""
        if not self._may_change:
            return
        count = min(self._most, self._steady if repeatable else self._free_cores())
        if count != self._count:
            _set_for_this_thread(count)
            self._count = count

    def _free_cores(self) -> int:
        if time.monotonic() - self._last.at >= _MEASURED_SECONDS:
            before, now = self._last, _read(self._cores)
            if before.others_seconds is not None and now.others_seconds is not None:
                load = (now.others_seconds - before.others_seconds) / (now.at - before.at)
                self._free = max(1, int(len(self._cores) - load + _TOLERATED_LOAD))
            self._last = now
        return self._free


def _our_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _read(cores: set[int]) -> _Reading:
    try:
        lines = Path("/proc/stat").read_text().splitlines()
    except OSError:
        return _Reading(time.monotonic(), None)
    names, ticks = {f"cpu{core}" for core in cores}, 0
    for name, *times in map(str.split, lines):
        if name in names:
            user, nice, system, _idle, _waiting, interrupts, soft_interrupts = map(int, times[:7])
            ticks += user + nice + system + interrupts + soft_interrupts
    return _Reading(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time())


def _set_for_this_thread(count: int) -> None:
    """Torch also gives the count to every thread that starts later, so a spare thread puts that back."""
    with _changing, ThreadPoolExecutor(1) as spare:
        default = spare.submit(torch.get_num_threads).result()
        torch.set_num_threads(count)
        spare.submit(torch.set_num_threads, default).result()
