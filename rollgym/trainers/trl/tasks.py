"""Finds a prompt's task, since TRL passes a rollout function none of a row's other columns."""

from collections.abc import Mapping
from typing import Any

from rollgym.core.task import GeneratedTask, Task
from rollgym.data.columns import QUESTION, pick
from rollgym.envs.spec import is_mix
from rollgym.errors import InputError
from rollgym.trainers.player import Player
from rollgym.trainers.rows import to_task

_DEFAULT_SOURCE = "trl"


class TasksByPrompt:
    """The tasks of a trainer's data sets. A named evaluation set is the source of its rows that have none."""

    def __init__(self, trainer: Any, player: Player) -> None:
        self._player = player
        held_out = trainer.eval_dataset
        self._training = self._index({_DEFAULT_SOURCE: trainer.train_dataset})
        self._held_out = self._index(held_out if isinstance(held_out, dict) else {_DEFAULT_SOURCE: held_out})

    def find(self, prompt: Any, training: bool) -> Task:
        # `evaluate` can be given the training set.
        for tasks in (self._training, self._held_out) if training else (self._held_out, self._training):
            if (task := tasks.get(repr(prompt))) is not None:
                return task
        raise InputError(f"no row of the trainer's data sets has the prompt {prompt!r:.200}")

    def _index(self, datasets: Mapping[str, Any]) -> dict[str, Task]:
        tasks: dict[str, Task] = {}
        for name, dataset in datasets.items():
            if dataset is None:
                continue
            if not hasattr(dataset, "__len__"):
                raise InputError("rollgym looks rows up by their prompt, so a streamed data set will not do")
            for row in dataset:
                key, task = repr(row["prompt"]), self._to_task(row, name)
                if self._substance(tasks.setdefault(key, task)) != self._substance(task):
                    raise InputError(
                        f"two rows differ in their answer or other columns, but have the prompt {key:.200}"
                    )
        return tasks

    def _to_task(self, row: Mapping[str, Any], source: str) -> Task:
        if row.get("image") or row.get("images"):
            raise InputError("a row has images, and rollgym plays text only")
        if row["prompt"] == pick(row, QUESTION):
            # TRL requires the column; a mere copy of the question is no prompt of the row's own.
            row = {name: value for name, value in row.items() if name != "prompt"}
        return to_task(self._player.task_maker, row, source)

    def _substance(self, task: Task) -> tuple[Any, ...]:
        """What decides how a task is played and graded."""
        route = self._player.route(task) if is_mix(self._player.engine.spec) else None
        if isinstance(task, GeneratedTask):
            return id(route), task.seed
        extra = {name: value for name, value in task.extra.items() if name not in ("index", "extra_info")}
        return id(route), task.answer, extra
