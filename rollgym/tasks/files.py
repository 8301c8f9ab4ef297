"""Task files, read lazily and as often as needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.errors import InputError
from rollgym.tasks.rows import read_rows, stem
from rollgym.tasks.task import Task

Paths = str | PathLike[str] | Iterable[str | PathLike[str]]


class TaskFiles:
    """The first `limit` tasks of some files. Each pass reads them anew, so memory holds only their keys."""

    def __init__(
        self, paths: Paths, parse: Callable[[Mapping[str, Any], int], Task], limit: int | None = None
    ) -> None:
        self.paths = [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))
        self._parse = parse
        self._limit = limit
        if limit is not None and limit < 1:
            raise InputError(f"limit must be at least 1, not {limit}")
        for path in self.paths:
            if not path.exists():
                raise InputError(f"{path}: no such file")

    def __iter__(self) -> Iterator[Task]:
        seen: dict[str, set[str]] = {}
        count = 0
        for path in self.paths:
            before, source = count, stem(path)
            for index, row in enumerate(read_rows(path)):
                with row.blame():
                    task = self._parse(row.fields, index)
                    if not task.source:
                        task = replace(task, source=source)
                    ids = seen.setdefault(task.source, set())
                    if task.id in ids:
                        raise InputError(f"id {task.id!r} appears twice in source {task.source!r}")
                ids.add(task.id)
                yield task
                count += 1
                if count == self._limit:
                    return
            if count == before:
                raise InputError(f"{path}: the file has no rows")
