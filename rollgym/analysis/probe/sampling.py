"""A seeded sample of tasks from each source, which holds their keys and none of their content."""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from rollgym.core.task import Task

Key = tuple[str, str]


class Sample:
    """Reads `tasks` once to choose, which also finds a bad row early, and again when it is iterated."""

    def __init__(self, tasks: Iterable[Task], per_source: int | None, seed: int) -> None:
        self._tasks = tasks
        #: Every task's key, in the order of the rows.
        self.keys = [task.key for task in tasks]
        self.counts = Counter(source for source, _ in self.keys)
        self._chosen = set(self.keys if per_source is None else _draw(self.keys, per_source, seed))

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[Task]:
        return islice((task for task in self._tasks if task.key in self._chosen), len(self))


def _draw(keys: Iterable[Key], per_source: int, seed: int) -> Iterator[Key]:
    # Ranked by a hash, so that a source's sample depends neither on row order nor on the other sources.
    def rank(key: Key) -> bytes:
        return hashlib.sha256(ascii((seed, key)).encode()).digest()

    by_source: defaultdict[str, list[Key]] = defaultdict(list)
    for key in keys:
        by_source[key[0]].append(key)
    for group in by_source.values():
        yield from heapq.nsmallest(per_source, group, key=rank)
