"""A run folder that a trainer's workers all append to while it is being read."""

from pathlib import Path

import msgspec

from rollgym.rollout.engine import Engine
from rollgym.rollout.record import Record, decode
from rollgym.runs.folder import TRAJECTORIES, RunFolder
from rollgym.runs.json_lines import mend_last_line
from rollgym.runs.settings.description import choices_of, describe

_WAIT_SECONDS = 60.0


def begin_recording(folder: Path, engine: Engine) -> None:
    with RunFolder(folder, wait=_WAIT_SECONDS) as run:
        run.claim(describe(engine, None, None), choices_of(engine))


def append_record(folder: Path, record: Record) -> None:
    line = msgspec.json.encode(record) + b"\n"
    with RunFolder(folder, wait=_WAIT_SECONDS), (folder / TRAJECTORIES).open("a+b") as file:
        # A worker that was killed in mid-write must not spoil this line.
        mend_last_line(file, decode)
        file.write(line)
