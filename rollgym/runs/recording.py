"""A run folder that a trainer's workers all append to while it is being read."""

import os
from pathlib import Path
from typing import IO

import msgspec

from rollgym.rollout.engine import Engine
from rollgym.rollout.record import Record
from rollgym.runs.folder import TRAJECTORIES, RunFolder
from rollgym.runs.settings import describe

_WAIT_SECONDS = 60.0
_BLOCK = 1 << 16


def begin_recording(folder: Path, engine: Engine) -> None:
    with RunFolder(folder, wait=_WAIT_SECONDS) as run:
        run.claim(describe(engine, None, None), engine._open_stage.tries)


def append_record(folder: Path, record: Record) -> None:
    line = msgspec.json.encode(record) + b"\n"
    with RunFolder(folder, wait=_WAIT_SECONDS), (folder / TRAJECTORIES).open("a+b") as file:
        _drop_torn_line(file)
        file.write(line)


def _drop_torn_line(file: IO[bytes]) -> None:
    """A worker that was killed in mid-write must not spoil the next one's line."""
    size = end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        newline = file.read(end - start).rfind(b"\n")
        end = start + newline + 1
        if newline >= 0:
            break
    if end < size:
        file.truncate(end)
