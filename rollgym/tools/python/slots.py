"""One execution at a time for each CPU, across all of a user's processes on the machine."""

import asyncio
import fcntl
import os
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from rollgym.concurrency.file_locks import try_lock
from rollgym.errors import Unavailable

_POLL_SECONDS = 0.01
# More requests than this at once could fill the socket to the fork server.
_MOST = 128


class Slots:
    """A slot is a lock on an empty file, which the system drops when its holder dies."""

    def __init__(self, concurrency: int | None) -> None:
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        # Not TMPDIR, which may differ between the workers of one machine.
        base = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp")
        self._paths = [base / f"rollgym-{os.getuid()}-cpu{cpu}.lock" for cpu in cpus]
        random.Random().shuffle(self._paths)
        self._idle: list[int] = []
        self._ours = asyncio.Semaphore(min(concurrency or _MOST, len(cpus), _MOST))
        self._queue = asyncio.Lock()
        self._closed = False

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        async with self._ours:
            # Only the head of the queue polls.
            async with self._queue:
                while (slot := self._try_each()) is None:
                    await asyncio.sleep(_POLL_SECONDS)
            try:
                yield
            finally:
                fcntl.flock(slot, fcntl.LOCK_UN)
                self._idle.append(slot)
                if self._closed:
                    self.close()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            os.close(self._idle.pop())

    def _try_each(self) -> int | None:
        if self._closed:
            raise Unavailable("the sandbox is closed")
        for slot in reversed(self._idle):
            if try_lock(slot):
                self._idle.remove(slot)
                return slot
        while self._paths:
            slot = os.open(self._paths[-1], os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            self._paths.pop()
            if try_lock(slot):
                return slot
            self._idle.append(slot)
        return None
