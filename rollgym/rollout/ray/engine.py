"""Spreads an engine's episodes over Ray actors."""

import math
from collections.abc import AsyncGenerator, Container, Iterable, Iterator
from contextlib import aclosing
from typing import Self

from rollgym.core.task import Task
from rollgym.errors import require_at_least_one, require_extra
from rollgym.rollout.distinct import group_sizes, samples_to_play
from rollgym.rollout.engine import Engine
from rollgym.rollout.faults.handling import OutageWatch
from rollgym.rollout.group_shaping import Earlier, rest_of_group
from rollgym.rollout.plan import Epochs
from rollgym.rollout.ray.cluster import Cluster, Group
from rollgym.rollout.trajectory import Trajectory


class RayEngine:
    """Spreads an engine's episodes over a Ray cluster. Each worker opens a copy of the engine.

    Use it as `async with RayEngine(Engine(...), address) as engine`.

    `address` is a cluster's, "auto" or "local"; a Ray that is already connected is used as it is. By default
    there is a worker for each node, and at least two. With none ready for `patience` seconds, it gives up.
    `gpus` is each worker's share of the GPUs, for an `hf:` model or a retriever's encoder.
    """

    def __init__(
        self,
        engine: Engine,
        address: str = "auto",
        *,
        workers: int | None = None,
        gpus: float = 0,
        patience: float = 600.0,
    ) -> None:
        require_extra("ray", "ray", "Running on Ray")
        require_at_least_one(workers=1 if workers is None else workers)
        self.engine, self._group_sizes = engine, group_sizes(engine.spec)
        self._epochs = Epochs(engine.settings.seed)
        self.cluster = Cluster(engine, address, workers, gpus, patience)
        #: As `Engine.filtered`.
        self.filtered = self.cluster.filtered

    async def __aenter__(self) -> Self:
        await self.cluster.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.cluster.close()

    async def stream(
        self,
        tasks: Iterable[Task],
        n: int = 1,
        *,
        skip: Container[tuple[str, str, int]] = (),
        group_seed: int | None = None,
        earlier: Earlier | None = None,
    ) -> AsyncGenerator[Trajectory, None]:
        """Play `n` episodes of each task, as `Engine.stream` does.

        A task's episodes are played by one worker, and are yielded together.
        """
        require_at_least_one(n=n)
        engine = self.engine
        groups_each = math.ceil(engine.concurrency / n)
        outages = OutageWatch(engine.settings.max_failures)
        groups = self._groups(tasks, n, skip, group_seed, earlier)
        async with aclosing(self.cluster.play(groups, groups_each)) as episodes:
            async for episode in episodes:
                yield episode
                outages.check(episode)

    def _groups(
        self,
        tasks: Iterable[Task],
        n: int,
        skip: Container[tuple[str, str, int]],
        group_seed: int | None,
        earlier: Earlier | None,
    ) -> Iterator[Group]:
        """The seeds are settled here, since a task may go to another worker each time."""
        for task in tasks:
            if samples := samples_to_play(task, n, skip, self._group_sizes):
                seed = self._epochs.group_seed(task, samples, group_seed, making_up=len(samples) < n)
                yield task, samples, seed, rest_of_group(self.engine.routes, task, samples, n, earlier)
