"""Task files, read lazily and as often as needed."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.errors import InputError
from rollgym.tasks.rows import Row, read_rows, stem
from rollgym.tasks.task import Task

Paths = str | PathLike[str] | Iterable[str | PathLike[str]]
Fields = Mapping[str, Any]


class TaskFiles:
    """The tasks of some files. Each pass reads them anew, so memory holds only their keys."""

    def __init__(
        self,
        paths: Paths,
        parse: Callable[[Fields, int], Task],
        split: Callable[[Fields], Iterable[Fields]] = lambda fields: (fields,),
        *,
        limit: int | None = None,
        subset: int | None = None,
        seed: int = 0,
    ) -> None:
        self.paths = [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))
        self._parse, self._split = parse, split
        self._limit, self._subset, self._seed = limit, subset, seed
        for name, count in (("limit", limit), ("subset", subset)):
            if count is not None and count < 1:
                raise InputError(f"{name} must be at least 1, not {count}")
        for path in self.paths:
            if not path.exists():
                raise InputError(f"{path}: no such file")

    def __iter__(self) -> Iterator[Task]:
        tasks = self._all()
        if self._subset:
            tasks = (task for task in tasks if task.key in self._drawn)
        return islice(tasks, self._limit)

    def rows(self, path: Path) -> Iterator[Row]:
        """One for each task."""
        for row in read_rows(path):
            with row.blame():
                for fields in self._split(row.fields):
                    yield row if fields is row.fields else Row(row.place, dict(fields))

    @cached_property
    def _drawn(self) -> set[tuple[str, str]]:
        """By a hash of the key, so that a smaller subset lies within a larger one, in any order of rows."""

        def rank(key: tuple[str, str]) -> bytes:
            return hashlib.blake2b(repr((self._seed, key)).encode(), digest_size=8).digest()

        return set(heapq.nsmallest(self._subset or 0, (task.key for task in self._all()), key=rank))

    def _all(self) -> Iterator[Task]:
        seen: dict[str, set[str]] = {}
        for path in self.paths:
            index, source = -1, stem(path)
            for index, row in enumerate(self.rows(path)):
                with row.blame():
                    task = self._parse(row.fields, index)
                    if not task.source:
                        task = replace(task, source=source)
                    ids = seen.setdefault(task.source, set())
                    if task.id in ids:
                        raise InputError(f"id {task.id!r} appears twice in source {task.source!r}")
                ids.add(task.id)
                yield task
            if index < 0:
                raise InputError(f"{path}: the file has no rows")
