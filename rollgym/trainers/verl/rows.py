"""verl's rows: the task of one, and the files that its configuration names."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rollgym.core.task import Task
from rollgym.data.columns import plain_name, scope
from rollgym.data.rows import Row, read_rows
from rollgym.data.survey import Survey
from rollgym.envs.generated import MixedTaskMaker, TaskMaker
from rollgym.trainers.rows import to_task


def task_of(
    maker: TaskMaker | MixedTaskMaker,
    row: Mapping[str, Any],
    survey: Survey | None = None,
    files: Collection[Any] = (),
) -> Task:
    """`extra_info` holds notes for the reward. As in `rollgym run`, a `context` there is not shown."""
    columns = with_extra_info(row)
    with scope.within(left_alone=map(plain_name, columns.keys() - row.keys())):
        return to_task(maker, columns, "verl", survey, files)


def with_extra_info(row: Mapping[str, Any]) -> dict[str, Any]:
    info = row.get("extra_info")
    return {**(info if isinstance(info, Mapping) else {}), **row}


class DataFiles:
    """The files in verl's `data` settings. They are read only for a row that needs the rest of its file."""

    def __init__(self, data: Any) -> None:
        self._prompt_key = data.get("prompt_key") or "prompt"
        self._training, self._validation = _paths(data.get("train_files")), _paths(data.get("val_files"))
        paths = (*self._training, *self._validation)
        self.survey = Survey({path: partial(self._rows, path) for path in paths})

    def of_split(self, split: str) -> list[str]:
        return self._training if split == "train" else self._validation

    def _rows(self, path: str) -> Iterator[Row]:
        for row in read_rows(Path(path)):
            fields = with_extra_info(row.fields) | {"prompt": row.fields.get(self._prompt_key)}
            yield row._replace(fields=fields)


def _paths(files: Any) -> list[str]:
    return [files] if isinstance(files, str) else list(map(str, files or ()))
