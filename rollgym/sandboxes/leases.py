"""What each of a user's processes holds on this machine: containers, room for them, and builds.

A lease is a locked file. The system unlocks it when its holder dies, which is how the next process tells
what was left behind from what a live run is using.
"""

import asyncio
import fcntl
import os
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, NamedTuple

from rollgym.concurrency.file_locks import try_lock
from rollgym.errors import InputError

#: Not TMPDIR, which may differ between the workers of one machine. And leases must outlast a reboot.
BASE = Path("/var/tmp")
_POLL_SECONDS = 0.1


class Size(NamedTuple):
    memory_mb: int
    millicpus: int
    containers: int = 1


class Lease:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file

    def release(self) -> None:
        self.path.unlink(missing_ok=True)
        self._file.close()

    def abandon(self) -> None:
        """Leave what it stands for to the next process that tidies up."""
        self._file.close()


class Leases:
    """Those for one engine, which `identity` tells from the machine's others."""

    def __init__(self, identity: str) -> None:
        own = BASE / f"rollgym-{os.getuid()}"
        try:
            own.mkdir(mode=0o700, exist_ok=True)
            if own.lstat().st_uid != os.getuid():
                raise InputError(f"{own} belongs to another user; have it removed")
            self._folder = own / identity
            self._folder.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot keep track of containers in {own}: {error.strerror}") from None
        self._queue = asyncio.Lock()

    def take(self, name: str) -> Lease:
        """Under a name that is new. It is locked before it appears, or it could pass for abandoned."""
        draft = self._folder / f".{name}"
        file = draft.open("wb")
        fcntl.flock(file, fcntl.LOCK_EX)
        return Lease(draft.rename(self._folder / name), file)

    def abandoned(self, prefix: str) -> Iterator[Lease]:
        """Take over the leases whose holders have died."""
        for path in self._folder.glob(f"{prefix}*"):
            try:
                file = path.open("rb")
            except FileNotFoundError:
                continue
            if try_lock(file):
                yield Lease(path, file)
            else:
                file.close()

    @asynccontextmanager
    async def room(self, size: Size, most: Size) -> AsyncIterator[None]:
        """Wait until all processes together would hold at most `most`. One holder alone always fits."""
        # Only the head of the queue polls.
        async with self._queue:
            while (lease := self._try_room(size, most)) is None:
                await asyncio.sleep(_POLL_SECONDS * (0.5 + random.random()))
        try:
            yield
        finally:
            lease.release()

    @asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[IO[bytes]]:
        """Wait until no other process holds this name. A child that inherits the file holds it too."""
        with (self._folder / f"{name}.lock").open("ab") as file:
            while not try_lock(file):
                await asyncio.sleep(_POLL_SECONDS)
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    def _try_room(self, size: Size, most: Size) -> Lease | None:
        """The claim comes before the count, so that two processes cannot both take the last place."""
        for dead in self.abandoned("room-"):
            dead.release()
        lease = self.take(f"room-{os.urandom(8).hex()}-{'-'.join(map(str, size))}")
        held = [map(int, path.name.split("-")[2:]) for path in self._folder.glob("room-*")]
        totals = map(sum, zip(*held, strict=True))
        if len(held) == 1 or all(total <= limit for total, limit in zip(totals, most, strict=True)):
            return lease
        lease.release()
        return None
