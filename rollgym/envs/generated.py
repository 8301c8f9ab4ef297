"""Makes an environment's tasks: from a row's seed if it generates them, else from its columns."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from rollgym.core.routing import BySource
from rollgym.core.task import FOLDER, GeneratedTask, Task
from rollgym.data.columns import find, has_answer, plain_name, scope, source_of, to_name, with_source
from rollgym.data.columns.media import is_media, refuse_media_columns, refuse_media_markers
from rollgym.data.columns.spreadsheets import refuse_spreadsheet_debris
from rollgym.envs.hooks import RowHooks
from rollgym.errors import InputError

SEED = ("seed",)
# A seed is stored in JSON and in Parquet, as a 64-bit integer.
_SEED_LIMIT = 2**63


def generates(kind: type[RowHooks[Any]]) -> bool:
    """Whether an environment makes its tasks from seeds."""
    if not _overrides(kind, "generate_task"):
        return False
    needs_instance = inspect.isfunction(inspect.getattr_static(kind, "generate_task"))
    if needs_instance or len(inspect.signature(kind.generate_task).parameters) < 2:
        raise InputError(f"{kind.__name__}.generate_task must be a @classmethod of (cls, seed, options)")
    return True


def require_generator(kind: type[RowHooks[Any]]) -> None:
    if not generates(kind):
        raise InputError(
            f"--tasks is required: {kind.__name__} has no @classmethod generate_task(cls, seed, options)"
        )


def to_seed(value: Any) -> int | None:
    """The seed that a cell holds, as a number or as text. None if it holds anything else."""
    text = to_name(value)
    is_seed = text.isascii() and text.isdecimal() and len(text) < 20 and int(text) < _SEED_LIMIT
    return int(text) if is_seed else None


@dataclass(frozen=True)
class SeedRows:
    """`count` rows of the first seeds. With several `sources`, each has a row for every seed."""

    count: int
    sources: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number in range(self.count):
            if self.sources:
                seed, turn = divmod(number, len(self.sources))
                yield {"seed": seed, "source": self.sources[turn]}
            else:
                yield {"seed": number}


class TaskMaker:
    def __init__(self, kind: type[RowHooks[Any]], options: Any) -> None:
        self._kind, self._options = kind, options
        self.generates = generates(kind)
        self._checked = False
        self._own_columns = frozenset(map(plain_name, kind.own_columns()))
        self._reads_media = any(map(is_media, self._own_columns))

    def split_row(self, row: Mapping[str, Any]) -> Iterable[Mapping[str, Any]]:
        return self._kind.split_row(row, self._options)

    def from_row(self, row: Mapping[str, Any], index: int) -> Task:
        if not self.generates:
            return self._from_columns(row, index)
        if (column := find(row, SEED)) is None:
            # A placeholder for a prompt would be played as if it were the task, and earn nothing.
            if not (_overrides(self._kind, "task_from_row") or has_answer(row)):
                raise InputError(f"{self._kind.__name__} generates its tasks, so a row needs a `seed`")
            return self._from_columns(row, index)
        if (seed := to_seed(row[column])) is None:
            raise InputError(f"a seed is a whole number from 0 to 2**63 - 1, not {row[column]!r:.60}")
        return self.from_seed(seed, source_of(row))

    def _from_columns(self, row: Mapping[str, Any], index: int) -> Task:
        """The checks stand here, so that they hold however an environment reads its rows."""
        with scope.within(left_alone=self._own_columns):
            refuse_spreadsheet_debris(row)
            refuse_media_columns(row, scope.current().left_alone)
            task = self._kind.task_from_row(row, index)
        # An instruction in a task folder is never text that stood beside a picture.
        if not (self._reads_media or FOLDER in task.extra):
            refuse_media_markers(task.prompt)
        self._kind.check_task(task, self._options)
        return task

    def from_seed(self, seed: int, source: str = "") -> GeneratedTask:
        task = self._generate(seed)
        if not self._checked:
            if self._generate(seed).prompt != task.prompt:
                raise InputError(
                    f"{self._kind.__name__}.generate_task made two different tasks of the seed {seed}. "
                    "Take all randomness from the seed, as with random.Random(seed)"
                )
            self._checked = True
        fields: dict[str, Any] = asdict(task) | {"seed": seed, "source": source or task.source or "generated"}
        return GeneratedTask(**fields)

    def _generate(self, seed: int) -> Task:
        name, generate = f"{self._kind.__name__}.generate_task", self._kind.generate_task
        if inspect.iscoroutinefunction(generate):
            raise InputError(f"{name} is not awaited, so write it with a plain `def`")
        task: object = generate(seed, self._options)
        if not isinstance(task, Task):
            raise InputError(f"{name} must return Task(id=seed, prompt=...), not {task!r:.60}")
        if task.id != str(seed):
            raise InputError(
                f"{name} must name a task for its seed, as in Task(id=seed), not {task.id!r:.60}"
            )
        return task


class MixedTaskMaker:
    """Has each row read by the environment of its route. The rows must name their sources."""

    def __init__(self, makers: BySource[TaskMaker]) -> None:
        self.makers = makers

    def split_row(self, row: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        source = source_of(row)
        return (with_source(part, source) for part in self.makers.pick(source).split_row(row))

    def from_row(self, row: Mapping[str, Any], index: int) -> Task:
        source = source_of(row)
        # The task is played where its source leads, so the environment cannot give it another.
        return replace(self.makers.pick(source).from_row(row, index), source=source)


def _overrides(kind: type[RowHooks[Any]], hook: str) -> bool:
    return inspect.getattr_static(kind, hook) is not vars(RowHooks)[hook]
