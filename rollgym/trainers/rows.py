"""Makes a task from the parts of a row that a trainer passes on."""

import hashlib
import reprlib
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rollgym.core.task import Task
from rollgym.data.columns import ID, find, plain
from rollgym.envs.env import Env
from rollgym.errors import InputError

# A row may hold 100 MB of tests.
_BRIEF = reprlib.Repr()
_BRIEF.maxdict, _BRIEF.maxstring = 20, 80


def to_task(kind: type[Env], row: Mapping[str, Any], source: str) -> Task:
    """A row's number is not passed on, so one without an id is named for its content."""
    row = plain(dict(row))
    try:
        task = kind.task_from_row(row, 0)
    except InputError as error:
        raise InputError(f"{error}. The trainer passed {_BRIEF.repr(row):.300}") from None
    digest = hashlib.sha256(repr((task.prompt, task.answer)).encode()).hexdigest()[:12]
    return replace(task, id=task.id if find(row, ID) else digest, source=task.source or source)
