"""The run folder on disk. Whatever stops a run, the episodes that it wrote stay readable."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import filelock
import msgspec
import numpy as np

from rollgym.core.choices import Trie
from rollgym.data.atomic import atomic_write
from rollgym.errors import InputError, RollgymError
from rollgym.rollout import record
from rollgym.rollout.record import FORMAT, Record
from rollgym.runs.changes import changes, upgraded
from rollgym.runs.json_lines import BadLine, Line, mend_last_line, read_json_lines
from rollgym.runs.summary import Summary

SETTINGS = "run.json"
TRAJECTORIES = "trajectories.jsonl"
SUMMARY = "summary.json"
LOCK = ".lock"
CHOICES = "choices.npz"
_SYNC_SECONDS = 30.0


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SETTINGS}")
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"{path}: {error}") from None
    if stored.get("format") != FORMAT:
        raise InputError(f"{path} has format {stored.get('format')}, and this rollgym reads {FORMAT}")
    return stored


def read_choices(folder: Path) -> dict[str, Trie]:
    """The token ids that constrained turns could choose from."""
    if not (folder / CHOICES).exists():
        return {}
    try:
        with np.load(folder / CHOICES) as tables:
            return {name: Trie(table) for name, table in tables.items()}
    except (ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{folder / CHOICES} is damaged: {error}") from None


def read_lines(folder: Path) -> Iterator[Line[Record]]:
    """Each episode with its place in the file. The record is None for a torn last line."""
    return read_json_lines(folder / TRAJECTORIES, record.decode)


def read_records(folder: Path) -> Iterator[Record]:
    """The episodes that are whole. A folder that holds no run is refused at once."""
    read_settings(folder)
    return (episode for _, _, episode in read_lines(folder) if episode is not None)


class RunFolder:
    """A run folder, open for writing by this process alone.

    `done` holds the keys of the episodes that need not be played again.
    """

    def __init__(self, path: Path, *, wait: float = 0) -> None:
        self.path, self._wait = path, wait
        self.done: set[tuple[str, str, int]] = set()
        self.summary = Summary()
        self._stack = ExitStack()

    def __enter__(self) -> "RunFolder":
        path = self.path
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, not a folder")
        if path.exists() and not (path / SETTINGS).exists() and any(map(_is_foreign, path.iterdir())):
            raise InputError(f"{path} is neither empty nor a run folder; choose another")
        try:
            path.mkdir(parents=True, exist_ok=True)
            # The system drops the lock when its holder dies, so none is ever stale.
            self._stack.enter_context(filelock.FileLock(path / LOCK, timeout=self._wait))
        except filelock.Timeout:
            raise InputError(f"another process is writing {path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def begin(self, description: dict[str, Any], tries: Mapping[str, Trie]) -> None:
        """Start the run, or take it up again if it is the same one."""
        with self._writing():
            self.claim(description, tries)
            self._recover()
            self._file = self._stack.enter_context((self.path / TRAJECTORIES).open("ab", buffering=0))
        self._synced = time.monotonic()

    def claim(self, description: dict[str, Any], tries: Mapping[str, Trie]) -> None:
        """Write the settings, or check them against those that are there."""
        if not (self.path / SETTINGS).exists():
            self._replace(SETTINGS, [_pretty(description)])
        else:
            self._check_settings(description)
        if tries and not (self.path / CHOICES).exists():
            tables: dict[str, Any] = {name: trie.table for name, trie in tries.items()}
            with atomic_write(self.path / CHOICES, locked=True) as file:
                np.savez(file, **tables)

    def append(self, episode: Record) -> None:
        line = memoryview(msgspec.json.encode(episode) + b"\n")
        with self._writing():
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self._sync()
        self.summary.add(episode)

    def finish(self) -> None:
        with self._writing():
            self._sync()
            self._replace(SUMMARY, [_pretty({"format": FORMAT} | self.summary.to_dict())])

    def _check_settings(self, description: dict[str, Any]) -> None:
        stored = read_settings(self.path)
        current = upgraded(stored, description)
        if changed := changes(current, description):
            listing = "".join(f"\n  {change}" for change in changed)
            raise InputError(f"{self.path} holds a different run; restore it or use a new folder:{listing}")
        if current != stored:
            self._replace(SETTINGS, [_pretty(current)])

    def _recover(self) -> None:
        """Keep each finished episode once, and take out the rest to be played again."""
        path = self.path / TRAJECTORIES
        redo: set[int] = set()
        try:
            for number, _, episode in read_lines(self.path):
                if episode is None:
                    continue
                if episode.reward is None or episode.key in self.done:
                    redo.add(number)
                else:
                    self.done.add(episode.key)
                    self.summary.add(episode)
        except BadLine as error:
            raise InputError(f"{error}. Delete that line to have its episode played again.") from None
        (self.path / SUMMARY).unlink(missing_ok=True)
        with path.open("a+b") as file:
            mend_last_line(file, record.decode)
        if redo:
            with path.open("rb") as file:
                kept = (line for number, line in enumerate(file, 1) if number not in redo)
                self._replace(TRAJECTORIES, kept)

    def _replace(self, name: str, chunks: Iterable[bytes]) -> None:
        with atomic_write(self.path / name, locked=True) as file:
            file.writelines(chunks)

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RollgymError(
                f"cannot write to {self.path}: {error.strerror}. The episodes written so far are safe, "
                "and the same command resumes."
            ) from None


def _is_foreign(path: Path) -> bool:
    # A shell's `> DIR/run.log` makes its file before we start.
    return not path.name.startswith(".") and path.suffix != ".log"


def _pretty(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
