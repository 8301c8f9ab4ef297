"""Chooses the episodes to export: by their merit, and a few of each task, so that easy ones do not crowd."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import inf

from rollgym.core.task import TaskKey
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory

#: What a graded episode is chosen by.
Merit = Callable[[Trajectory], float]


def merit_of(episode: Trajectory, metric: str | None) -> float:
    """By default, the reward before any shape: a penalty for length does not make an answer wrong."""
    assert episode.reward is not None and episode.reward_parts is not None
    if not metric:
        return episode.reward_parts.unshaped
    values = episode.metrics | {"reward": episode.reward}
    if metric not in values:
        raise InputError(f"{episode.label} has no metric {metric!r}; it has {', '.join(values)}")
    return values[metric]


def best_of_each_task(
    read: Callable[[], Iterable[Trajectory]], merit: Merit, most: int | None, *, distinct: bool
) -> Iterator[Trajectory]:
    """Up to `most` episodes of each task, by merit, then reward, then sample. `read` is called twice.

    With `distinct`, episodes in which the policy wrote the same text count as one.
    """
    candidates: defaultdict[TaskKey, list[tuple[tuple[float, float], int, int, bytes]]] = defaultdict(list)
    for place, record in enumerate(read()):
        rank = (inf, inf) if record.reward is None else (-merit(record), -record.reward)
        candidates[record.source, record.task_id].append((rank, record.sample, place, _digest(record)))
    chosen: set[int] = set()
    for episodes in candidates.values():
        first_places: dict[object, int] = {}
        for _, _, place, digest in sorted(episodes):
            first_places.setdefault(digest if distinct else place, place)
        chosen.update(list(first_places.values())[:most])
    return (record for place, record in enumerate(read()) if place in chosen)


def _digest(record: Trajectory) -> bytes:
    written = [segment.text for segment in record.all_segments if segment.origin == "policy"]
    return hashlib.blake2b(ascii(written).encode(), digest_size=16).digest()
