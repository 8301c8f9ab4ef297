"""Builds or fetches each image once, however many episodes and processes ask for it."""

import asyncio
import logging
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import msgspec

from rollgym.concurrency.cancelling import cancel_all
from rollgym.concurrency.threads import start_thread
from rollgym.core.seeds import short_digest
from rollgym.errors import Refused, Unavailable
from rollgym.sandboxes.archives import folder_digest
from rollgym.sandboxes.container import FAILED_DOWNLOAD, ContainerSpec
from rollgym.sandboxes.leases import Leases
from rollgym.sandboxes.process import run_process

log = logging.getLogger(__name__)

#: podman walks all images without a lock, and so fails if another process removes one meanwhile.
STORAGE_RACE = re.compile(r"layer not known|layer unknown|locating image with ID")
RACE_TRIES = 4
_STEP = re.compile(r"^(?:\[\d+/\d+\] )?(?:step \d+/\d+|#\d+ \[).*", re.IGNORECASE | re.MULTILINE)
_PROGRESS_SECONDS = 10.0
_PATIENT_TRIES = 20
_TAIL_BYTES = 1 << 16


class Image(NamedTuple):
    name: str
    entrypoint: Sequence[str] = ()
    workdir: str | None = None


class Images:
    """`build` is the engine's command up to the tag, and `inputs` are the flags that the user added."""

    def __init__(
        self, program: str, build: Sequence[str], inputs: Sequence[str], leases: Leases, cpus: int
    ) -> None:
        self._program, self._build, self._inputs, self._leases = program, build, inputs, leases
        # So that a build's time limit is not spent on other builds.
        self._building = asyncio.Semaphore(cpus)
        self._asked: dict[str, asyncio.Task[Image]] = {}

    async def get(self, spec: ContainerSpec) -> Image:
        """A build that fails is not repeated, unless a download was the cause."""
        name = spec.image or await asyncio.to_thread(self._name, Path(spec.build or ""))
        if name not in self._asked:
            self._asked[name] = asyncio.create_task(self._find_or_make(name, spec))
        try:
            return await asyncio.shield(self._asked[name])
        except Unavailable:
            self._asked.pop(name, None)
            raise

    async def aclose(self) -> None:
        await cancel_all(self._asked.values())

    def _name(self, folder: Path) -> str:
        if not (folder / "Dockerfile").is_file():
            raise Refused(f"{folder} has no Dockerfile")
        return f"localhost/rollgym:{short_digest(ascii([folder_digest(folder), *self._inputs]).encode())}"

    async def _find_or_make(self, name: str, spec: ContainerSpec) -> Image:
        if image := await self._find(name):
            return image
        async with self._building, self._leases.exclusive(short_digest(name.encode())) as lock:
            if image := await self._find(name):
                return image
            if spec.build is None:
                await _make([self._program, "pull", name], f"fetching {name}", spec.build_seconds, lock)
            else:
                folder = Path(spec.build).absolute()
                arguments = [*self._build, *self._inputs, "-t", name, "-f", str(folder / "Dockerfile")]
                await _make([*arguments, str(folder)], f"building {folder}", spec.build_seconds, lock)
        if image := await self._find(name):
            return image
        raise Unavailable(f"{self._program} made the image {name}, and then did not find it")

    async def _find(self, name: str) -> Image | None:
        found = await run_process([self._program, "image", "inspect", "--format", "{{json .Config}}", name])
        if found.status:
            return None
        config = msgspec.json.decode(found.output) or {}
        return Image(name, config.get("Entrypoint") or (), config.get("WorkingDir") or None)


class _Raced(Unavailable):
    pass


async def _make(arguments: list[str], activity: str, seconds: float, lock: IO[bytes]) -> None:
    for _ in range(RACE_TRIES - 1):
        with suppress(_Raced):
            return await _try_to_make(arguments, activity, seconds, lock)
    return await _try_to_make(arguments, activity, seconds, lock)


async def _try_to_make(arguments: list[str], activity: str, seconds: float, lock: IO[bytes]) -> None:
    """It writes to a file and inherits the lock, so that it ends tidily even if this process is killed."""
    log.info("%s", activity)
    started = time.monotonic()
    with TemporaryFile() as output:
        start = partial(
            subprocess.Popen,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        child = await asyncio.to_thread(start, arguments)
        ended = asyncio.wrap_future(start_thread(child.wait))
        try:
            while True:
                await asyncio.wait([ended], timeout=min(_PROGRESS_SECONDS, seconds))
                if ended.done():
                    break
                spent, steps = time.monotonic() - started, _STEP.findall(_tail(output)) or [""]
                if spent >= seconds:
                    raise Refused(f"{activity} took over its {seconds:g} s: {steps[-1]:.200}")
                log.info("%s (%.0f s) %.100s", activity, spent, steps[-1])
        finally:
            if not ended.done():
                await _stop(child, ended)
        if child.returncode:
            end = "\n".join(_tail(output).splitlines()[-12:])[-1500:]
            if STORAGE_RACE.search(end):
                raise _Raced(f"{activity} failed:\n{end}")
            raise (Unavailable if FAILED_DOWNLOAD.search(end) else Refused)(f"{activity} failed:\n{end}")
    log.info("%s took %.0f s", activity, time.monotonic() - started)


async def _stop(child: "subprocess.Popen[Any]", ended: asyncio.Future[int]) -> None:
    """On a signal, podman leaves the build's step running. If the step fails instead, it tidies up."""
    for _ in range(_PATIENT_TRIES):
        if ended.done():
            return
        for pid in _contained_descendants(child.pid):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.wait([ended], timeout=0.2)
    child.terminate()
    await asyncio.wait([ended], timeout=10)
    child.kill()


def _contained_descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                if Path(f"/proc/{child}/ns/pid").readlink() != Path("/proc/self/ns/pid").readlink():
                    yield child
                else:
                    yield from _contained_descendants(child)


def _tail(file: IO[bytes]) -> str:
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES)).decode(errors="replace")
