"""Finds a prompt's task, since TRL passes a rollout function none of a row's other columns."""

from collections.abc import Mapping
from typing import Any

from rollgym.core.task import GeneratedTask, Task
from rollgym.data.columns import QUESTION, pick
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError
from rollgym.trainers.rows import to_task

DEFAULT_SOURCE = "trl"


class TasksByPrompt:
    """The tasks of some rows, by their prompt. `rollgym check` holds rows to the same rules."""

    def __init__(self, spec: EnvSpec) -> None:
        self._maker, self._routes = spec.task_maker(), spec.routes
        self._tasks: dict[str, Task] = {}

    @classmethod
    def of(cls, spec: EnvSpec, datasets: Any) -> "TasksByPrompt":
        """From a data set, or a dictionary in which a set's name is the source of rows that have none."""
        tasks = cls(spec)
        for name, dataset in (datasets if isinstance(datasets, dict) else {DEFAULT_SOURCE: datasets}).items():
            if dataset is None:
                continue
            if not hasattr(dataset, "__len__"):
                raise InputError("rollgym looks rows up by their prompt, so a streamed data set will not do")
            for row in dataset:
                tasks.add(row, name)
        return tasks

    def add(self, row: Mapping[str, Any], source: str) -> Task:
        """Read a row as TRL would play it. Raises `InputError` if it cannot."""
        if "prompt" not in row:
            raise InputError("TRL needs a `prompt` column, which may be a copy of `question`")
        if row.get("image") or row.get("images"):
            raise InputError("a row has images, and rollgym plays text only")
        key = repr(row["prompt"])
        if row["prompt"] == pick(row, QUESTION):
            # TRL requires the column; a mere copy of the question is no prompt of the row's own.
            row = {name: value for name, value in row.items() if name != "prompt"}
        task = to_task(self._maker, row, source)
        if self._grading_key(self._tasks.setdefault(key, task)) != self._grading_key(task):
            raise InputError(
                f"two rows differ in their answer or other columns, but have the prompt {key:.200}"
            )
        return task

    def get(self, prompt: Any) -> Task | None:
        return self._tasks.get(repr(prompt))

    def _grading_key(self, task: Task) -> tuple[Any, ...]:
        """What decides how a task is played and graded."""
        route = id(self._routes.pick(task.source))
        if isinstance(task, GeneratedTask):
            return route, task.seed
        extra = {name: value for name, value in task.extra.items() if name not in ("index", "extra_info")}
        return route, task.answer, extra
