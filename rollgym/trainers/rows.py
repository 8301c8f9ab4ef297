"""Makes a task from the parts of a row that a trainer passes on."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from rollgym.core.seeds import short_digest
from rollgym.core.task import FOLDER, GeneratedTask, Task
from rollgym.data.columns import ID, PROMPT, QUESTION, find, pick, plain, scope, source_of
from rollgym.data.survey import Survey
from rollgym.envs.generated import SEED, MixedTaskMaker, TaskMaker, to_seed
from rollgym.errors import InputError

# A row may hold 100 MB of tests.
_BRIEF = reprlib.Repr()
_BRIEF.maxdict, _BRIEF.maxstring = 20, 80


def to_task(
    maker: TaskMaker | MixedTaskMaker,
    row: Mapping[str, Any],
    source: str,
    survey: Survey | None = None,
    files: Collection[Any] = (),
) -> Task:
    """Make a task of a trainer's row. `source` is for a row that names none.

    The row is from one of the survey's `files`. Without them, a row that only its file explains is refused.
    """
    row = plain(dict(row))
    try:
        with scope.within(other_rows=(survey or Survey({})).around(row, files, source)):
            if isinstance(maker, TaskMaker):
                return _read(maker, row, source)
            source = source_of(row) or source
            return replace(_read(maker.makers.pick(source), row, source), source=source)
    except InputError as error:
        raise InputError(f"{error}. The trainer passed {_BRIEF.repr(row):.300}") from None


def _read(maker: TaskMaker, row: Mapping[str, Any], source: str) -> Task:
    """A row's number is not passed on, so one without an id is named for its content."""
    task = maker.from_row(_with_seed(row) if maker.generates else row, 0)
    if isinstance(task, GeneratedTask) or FOLDER in task.extra:
        return task
    digest = short_digest(repr((task.prompt, task.answer)).encode(), 12)
    return replace(task, id=task.id if find(row, ID) else digest, source=task.source or source)


def _with_seed(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Every trainer wants a prompt, so the seed may stand there, as text or as the only message."""
    if find(row, SEED):
        return row
    match pick(row, PROMPT + QUESTION):
        case [{"content": prompt}] | prompt:
            seed = to_seed(prompt)
    return row if seed is None else {**row, "seed": seed}
