"""A run folder that a trainer's workers all append to while it is being read.

Writers that are alive at the same time belong to one *launch* of the trainer. A later launch that replays
some steps, as it does after loading a checkpoint, moves their earlier episodes to superseded.jsonl.
"""

import logging
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

import filelock
import msgspec
from msgspec.structs import replace

from rollgym.data.paths import atomic_write
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.engine import Engine
from rollgym.rollout.trajectory import Trajectory, decode, encode
from rollgym.runs.describing import choices_of, describe
from rollgym.runs.folder import TRAJECTORIES, RunFolder
from rollgym.runs.json_lines import mend_last_line

log = logging.getLogger(__name__)
SUPERSEDED = "superseded.jsonl"
_LAUNCH = ".launch.json"
_WRITERS = ".writers"
_WAIT_SECONDS = 60.0

#: A split and a step.
Stage = tuple[str, int]


class _PlayedAt(msgspec.Struct):
    """The part of a record that says when it was played."""

    split: str = "train"
    step: int | None = None
    launch: int = 0


class _Launch(msgspec.Struct):
    number: int
    #: The stages of which trajectories.jsonl still has episodes from earlier launches.
    earlier: set[Stage]


class Recording:
    """One writer of the folder. Its methods block."""

    _in_this_process: ClassVar["weakref.WeakSet[Recording]"] = weakref.WeakSet()

    def __init__(self, folder: Path) -> None:
        self._in_this_process.add(self)
        self.folder = folder
        self._launch = _Launch(0, set())
        # Held for as long as this writer lives. The system drops it if the process dies.
        self._alive = filelock.FileLock(folder / _WRITERS / uuid.uuid4().hex, thread_local=False)

    def open(self, engine: Engine) -> None:
        description, choices = describe(engine), choices_of(engine)
        with self._locked() as run:
            run.share(description, choices)
            if self._has_living_writers() and (self.folder / _LAUNCH).exists():
                self._launch = self._read_launch()
            else:
                self._begin_launch()
            self._alive.acquire()

    def take_over(self, engine: Engine) -> None:
        """Open again, as this process's only writer. A trainer that has ended may not have closed its own."""
        for other in list(self._in_this_process):
            if other.folder == self.folder:
                other.close()
        self.open(engine)

    def close(self) -> None:
        self._alive.release()

    def replays(self, stage: Stage) -> bool:
        """Whether `supersede` may have work to do. It reads no file."""
        return any(_is_replaced(earlier, stage) for earlier in self._launch.earlier)

    def supersede(self, stage: Stage) -> None:
        """Set aside the episodes of earlier launches that this launch replaces by playing `stage`."""
        with self._locked():
            launch = self._read_launch()
            replaced = {earlier for earlier in launch.earlier if _is_replaced(earlier, stage)}
            if replaced:
                moved = self._move(lambda at: at.launch < launch.number and (at.split, at.step) in replaced)
                launch = _Launch(launch.number, launch.earlier - replaced)
                self._write_launch(launch)
                log.warning(
                    "%s step %d is played again, so %d earlier episodes were moved to %s",
                    *stage,
                    moved,
                    self.folder / SUPERSEDED,
                )
            self._launch = launch

    def append(self, record: Trajectory) -> None:
        append_record(self.folder, replace(record, launch=self._launch.number))

    def _locked(self) -> RunFolder:
        return RunFolder(self.folder, wait=_WAIT_SECONDS)

    def _has_living_writers(self) -> bool:
        (self.folder / _WRITERS).mkdir(exist_ok=True)
        for path in list((self.folder / _WRITERS).iterdir()):
            try:
                with filelock.FileLock(path, timeout=0):
                    pass
            except filelock.Timeout:
                return True
            path.unlink(missing_ok=True)
        return False

    def _begin_launch(self) -> None:
        number, earlier = 1, set()
        for _, place in self._lines():
            number = max(number, place.launch + 1)
            if place.step is not None:
                earlier.add((place.split, place.step))
        self._launch = _Launch(number, earlier)
        self._write_launch(self._launch)

    def _read_launch(self) -> _Launch:
        return msgspec.json.decode((self.folder / _LAUNCH).read_bytes(), type=_Launch)

    def _write_launch(self, launch: _Launch) -> None:
        with atomic_write(self.folder / _LAUNCH, locked=True) as file:
            file.write(msgspec.json.encode(launch))

    def _move(self, is_superseded: Callable[[_PlayedAt], bool]) -> int:
        moved = 0
        with (
            atomic_write(self.folder / TRAJECTORIES, locked=True) as kept,
            (self.folder / SUPERSEDED).open("a+b") as aside,
        ):
            mend_last_line(aside, decode)
            for line, place in self._lines():
                if is_superseded(place):
                    aside.write(line)
                    moved += 1
                else:
                    kept.write(line)
            # On the disk before the other file is replaced, so that a crash loses no episode.
            aside.flush()
            os.fsync(aside.fileno())
        return moved

    def _lines(self) -> Iterator[tuple[bytes, _PlayedAt]]:
        with (self.folder / TRAJECTORIES).open("a+b") as file:
            mend_last_line(file, decode)
            file.seek(0)
            for line in file:
                try:
                    place = msgspec.json.decode(line, type=_PlayedAt)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    place = _PlayedAt()  # a damaged line stays where it is, for the audit to name
                yield line, place


def check_folder(folder: Path, tokenizer: Tokenizer | None) -> None:
    """Raise what `Recording.open` would about the folder itself. It is made, if it is missing."""
    with RunFolder(folder, wait=_WAIT_SECONDS) as run:
        run.check_shareable(None if tokenizer is None else tokenizer.fingerprint)


def append_record(folder: Path, record: Trajectory) -> None:
    line = encode(record) + b"\n"
    with RunFolder(folder, wait=_WAIT_SECONDS), (folder / TRAJECTORIES).open("a+b") as file:
        # A worker that was killed in mid-write must not spoil this line.
        mend_last_line(file, decode)
        file.write(line)


def _is_replaced(earlier: Stage, now: Stage) -> bool:
    """Training from a step on abandons all that came after it. A validation replaces only itself."""
    split, step = now
    return earlier == now or (split == "train" and earlier[1] > step)
