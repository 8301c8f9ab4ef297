"""Chooses a few episodes of each task to export, so that easy tasks do not fill a data set."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import inf

from rollgym.rollout.record import Record

TaskKey = tuple[str, str]


def best_of_each_task(
    read: Callable[[], Iterable[Record]], most: int | None, *, distinct: bool
) -> Iterator[Record]:
    """Up to `most` episodes of each task, by reward and then by sample. `read` is called twice.

    With `distinct`, episodes in which the policy wrote the same text count as one.
    """
    candidates: defaultdict[TaskKey, list[tuple[float, int, int, bytes]]] = defaultdict(list)
    for place, record in enumerate(read()):
        rank = inf if record.reward is None else -record.reward
        candidates[record.source, record.task_id].append((rank, record.sample, place, _digest(record)))
    chosen: set[int] = set()
    for episodes in candidates.values():
        first_places: dict[object, int] = {}
        for _, _, place, digest in sorted(episodes):
            first_places.setdefault(digest if distinct else place, place)
        chosen.update(list(first_places.values())[:most])
    return (record for place, record in enumerate(read()) if place in chosen)


def _digest(record: Record) -> bytes:
    written = [segment.text for segment in record.all_segments if segment.origin == "policy"]
    return hashlib.blake2b(ascii(written).encode(), digest_size=16).digest()
