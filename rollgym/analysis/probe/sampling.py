"""A seeded sample of tasks from each source, which holds their keys and none of their content."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from rollgym.core.seeds import draw
from rollgym.core.task import Task, TaskKey


class Sample:
    """Up to `per_source` tasks of each source, or all of them.

    It reads `tasks` once to choose, which also finds a bad row early, and again when it is iterated.
    Sources that are not `wanted` are counted, and none of their tasks is chosen.
    """

    def __init__(
        self,
        tasks: Iterable[Task],
        per_source: int | None,
        seed: int,
        wanted: Callable[[str], bool] = lambda source: True,
    ) -> None:
        self._tasks = tasks
        #: Every task's key, in the order of the rows.
        self.keys = [task.key for task in tasks]
        self.counts = Counter(source for source, _ in self.keys)
        keys = [key for key in self.keys if wanted(key[0])]
        self._chosen = set(keys if per_source is None else _draw_by_source(keys, per_source, seed))

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[Task]:
        return islice((task for task in self._tasks if task.key in self._chosen), len(self))


def _draw_by_source(keys: Iterable[TaskKey], per_source: int, seed: int) -> Iterator[TaskKey]:
    by_source: defaultdict[str, list[TaskKey]] = defaultdict(list)
    for key in keys:
        by_source[key[0]].append(key)
    for group in by_source.values():
        yield from draw(group, per_source, seed)
