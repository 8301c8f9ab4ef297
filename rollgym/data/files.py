"""Tasks from files or from rows in memory, read lazily and as often as needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.core.draws import draw
from rollgym.core.task import Task
from rollgym.data.columns import plain, renamed
from rollgym.data.paths import expand, stem
from rollgym.data.rows import Columns, Row, read_rows
from rollgym.errors import InputError

Fields = Mapping[str, Any]
#: Files, folders or globs; or dicts or tasks, in a list, a generator, a `datasets.Dataset` or a DataFrame.
Source = str | PathLike[str] | Iterable[Any]


class TaskFiles:
    """Each pass reads the tasks anew, so memory holds only their keys."""

    def __init__(
        self,
        source: Source,
        parse: Callable[[Fields, int], Task],
        split: Callable[[Fields], Iterable[Fields]] = lambda fields: (fields,),
        *,
        columns: Columns | None = None,
        limit: int | None = None,
        subset: int | None = None,
        seed: int = 0,
    ) -> None:
        self._parse, self._split, self._columns = parse, split, columns
        self._limit, self._subset, self._seed = limit, subset, seed
        for name, count in (("limit", limit), ("subset", subset)):
            if count is not None and count < 1:
                raise InputError(f"{name} must be at least 1, not {count}")
        if isinstance(source, Mapping):
            raise InputError(
                f"tasks are rows, not a mapping of {', '.join(map(str, source))[:80]}; pick one part"
            )
        items: Any = [source] if isinstance(source, str | PathLike) else source
        items = items.to_dict("records") if hasattr(items, "iloc") else items
        if isinstance(items, Iterator):
            items = list(islice(items, None if subset else limit))  # it could be read only once
        named = isinstance(next(iter(items), None), str | PathLike)
        self.paths = [file for path in items for file in expand(Path(path))] if named else []
        self._items = () if named else items

    def __iter__(self) -> Iterator[Task]:
        tasks = self._all()
        if self._subset:
            tasks = (task for task in tasks if task.key in self._drawn)
        return islice(tasks, self._limit)

    def rows(self, path: Path) -> Iterator[Row]:
        """One for each task."""
        return (part for row in read_rows(path, self._columns) for part in self._parts(row))

    @cached_property
    def _drawn(self) -> set[tuple[str, str]]:
        return set(draw((task.key for task in self._all()), self._subset or 0, self._seed))

    def _all(self) -> Iterator[Task]:
        seen: dict[str, set[str]] = {}
        for place, task in self._from_files() if self.paths else self._from_memory():
            if task.id in (ids := seen.setdefault(task.source, set())):
                raise InputError(f"{place}: id {task.id!r} appears twice in source {task.source!r}")
            ids.add(task.id)
            yield task

    def _from_files(self) -> Iterator[tuple[str, Task]]:
        for path in self.paths:
            index, source = -1, stem(path)
            for index, row in enumerate(self.rows(path)):
                yield row.place, self._task(row, index, source)
            if index < 0:
                raise InputError(f"{path}: the file has no rows")

    def _from_memory(self) -> Iterator[tuple[str, Task]]:
        index = 0
        for number, item in enumerate(self._items, 1):
            if isinstance(item, Task):
                yield f"row {number}", item
                continue
            with Row(f"row {number}", {}).blame():
                if not isinstance(item, Mapping):
                    raise InputError(f"a row is a dict or a Task, not {item!r:.60}")
                fields = renamed(plain(dict(item)), self._columns or {})
            for row in self._parts(Row(f"row {number}", fields)):
                yield row.place, self._task(row, index, "rows")
                index += 1

    def _parts(self, row: Row) -> Iterator[Row]:
        with row.blame():
            for fields in self._split(row.fields):
                yield row if fields is row.fields else Row(row.place, dict(fields))

    def _task(self, row: Row, index: int, source: str) -> Task:
        with row.blame():
            task = self._parse(row.fields, index)
        return task if task.source else replace(task, source=source)
