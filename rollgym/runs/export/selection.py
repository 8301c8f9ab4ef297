"""Chooses the episodes to export: by their merit, and a few of each task, so that easy ones do not crowd."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any

from rollgym.errors import InputError
from rollgym.rollout.record import Record
from rollgym.rollout.scoring import mixed_reward
from rollgym.runs.integrity import episode_name

TaskKey = tuple[str, str]
#: What a graded episode is chosen by.
Merit = Callable[[Record], float]


def merit_by(metric: str | None, description: dict[str, Any]) -> Merit:
    """By default, the reward before any shape: a penalty for length does not make an answer wrong."""
    # A training record's launches may differ in their settings.
    launches = [entry["settings"] for entry in (description, *description.get("other_settings", ()))]
    is_shaped = any(settings.get("shape") for settings in launches)
    weights = {settings["scorer"]["weight"] for settings in launches if settings.get("scorer")}

    def merit(record: Record) -> float:
        assert record.reward is not None
        values = record.metrics | {"reward": record.reward}
        if metric:
            if metric not in values:
                raise InputError(
                    f"{episode_name(record)} has no metric {metric!r}; it has {', '.join(values)}"
                )
            return values[metric]
        if not (is_shaped and {"masked", "env_reward"} <= values.keys()):
            return record.reward
        if not (weights and "scorer" in values):
            return values["env_reward"]
        if len(weights) > 1:
            raise InputError("the run's scorer had several weights, so say what to go by with --metric")
        return mixed_reward(values["env_reward"], values["scorer"], *weights)

    return merit


def best_of_each_task(
    read: Callable[[], Iterable[Record]], merit: Merit, most: int | None, *, distinct: bool
) -> Iterator[Record]:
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


def _digest(record: Record) -> bytes:
    written = [segment.text for segment in record.all_segments if segment.origin == "policy"]
    return hashlib.blake2b(ascii(written).encode(), digest_size=16).digest()
