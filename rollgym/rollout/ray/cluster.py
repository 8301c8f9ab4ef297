"""The Ray actors behind a `RayEngine`: starting them, handing them groups, and replacing lost ones."""

import asyncio
import logging
import os
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.task import Task
from rollgym.errors import InputError, RollgymError, Unavailable, first_line
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.engine import Engine
from rollgym.rollout.ray.worker import PackedEngine, Worker
from rollgym.rollout.trajectory import Trajectory

log = logging.getLogger(__name__)
T = TypeVar("T")
#: A task, the samples to play, their group seed, and the earlier episodes that a group shape needs.
Group = tuple[Task, list[int], int, list[Trajectory]]
# Without a limit, a task that crashes its process would do so for ever.
_RESTARTS = 8
_POLL_SECONDS = 0.5


class Cluster:
    def __init__(
        self, engine: Engine, address: str, workers: int | None, gpus: float, patience: float
    ) -> None:
        self._engine, self._address, self._wanted = engine, address, workers
        self._gpus, self._patience = gpus, patience
        #: The (source, id) of each task that was left out because its prompt was too long.
        self.filtered: set[tuple[str, str]] = set()
        self._actors: list[Any] = []
        self._ready: list[Any] = []
        self._waking: set[asyncio.Task[None]] = set()
        self._connected = False

    async def open(self) -> None:
        import ray

        packed = PackedEngine.of(self._engine)
        try:
            self._connect()
            nodes, cpus = sum(node["Alive"] for node in ray.nodes()), ray.cluster_resources().get("CPU", 1)
            settings = {"num_cpus": 1, "num_gpus": self._gpus, "max_restarts": _RESTARTS}
            kind = ray.remote(**settings, scheduling_strategy="SPREAD", max_concurrency=100_000)(Worker)
            workers = self._wanted or max(1, min(max(2, nodes), int(cpus)))
            self._actors = [kind.remote(packed, workers) for _ in range(workers)]
            for actor in self._actors:
                self._wake(actor)
            while not self._ready:
                await self._next_done({})
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        import ray

        if closing := [asyncio.ensure_future(_result(actor.close.remote())) for actor in self._ready]:
            await asyncio.wait(closing, timeout=10)
        # Before disconnecting, since a later call to Ray would connect again.
        await cancel_all([*closing, *self._waking])
        for actor in self._actors:
            ray.kill(actor)
        self._actors, self._ready, self._waking = [], [], set()
        if self._connected:
            self._connected = False
            ray.shutdown()

    @property
    def ready_workers(self) -> int:
        return len(self._ready)

    async def play(self, fresh: Iterator[Group], groups_each: int) -> AsyncGenerator[Trajectory, None]:
        """The episodes of each group as it finishes. A worker plays up to `groups_each` groups at once."""
        waiting: deque[Group] = deque()
        running: dict[asyncio.Task[list[Trajectory]], tuple[Any, Group]] = {}
        # For this stream alone: it waits only on its own groups, so another's must not fill its window.
        load: Counter[Any] = Counter()
        try:
            while True:
                # A worker gets a group only when it has room, so a slow one takes few.
                while (group := waiting.popleft() if waiting else next(fresh, None)) is not None:
                    actor = min(self._ready, key=load.__getitem__, default=None)
                    if actor is None or load[actor] >= groups_each:
                        waiting.appendleft(group)
                        break
                    load[actor] += 1
                    call = actor.play.remote(*group)
                    running[asyncio.ensure_future(_result(call))] = actor, group
                if not (running or waiting):
                    return
                for done in await self._next_done(running):
                    actor, group = running.pop(done)
                    load[actor] -= 1
                    for episode in self._collect(done, actor, group, waiting):
                        yield episode
        finally:
            await cancel_all(running)

    async def inspect(self, question: Callable[[Engine], T]) -> T:
        """Ask about the open engine, which only the workers have."""
        try:
            answer: T = await _result(self._ready[0].inspect.remote(question))
        except _Lost as lost:
            raise Unavailable(f"a worker died as the run began: {lost}") from None
        return answer

    def _connect(self) -> None:
        import ray

        if ray.is_initialized():
            return
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        # Given no address, or "auto" with RAY_ADDRESS=local, Ray would start itself on the network.
        address = self._address or "auto"
        if address == "auto":
            address = os.environ.get("RAY_ADDRESS") or address
        # A worker's prints would go to stdout, which is for results.
        quiet = {"logging_level": logging.WARNING, "log_to_driver": False}
        try:
            if address == "local":
                with _on_loopback():
                    ray.init(address, include_dashboard=False, **quiet)
            else:
                ray.init(address, **quiet)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot reach Ray at {address}: {first_line(error)}") from None
        self._connected = True

    def _collect(
        self, done: "asyncio.Task[list[Trajectory]]", actor: Any, group: Group, waiting: deque[Group]
    ) -> list[Trajectory]:
        try:
            return done.result()
        except PromptTooLong:
            self.filtered.add(group[0].key)
        except _Lost as lost:
            # Not Ray's own retry, which would keep the group for an actor that may never come back.
            waiting.append(group)
            if actor in self._ready:
                self._ready.remove(actor)
                log.warning("a worker was lost, and its groups will be played again: %s", lost)
                self._wake(actor)
        return []

    def _wake(self, actor: Any) -> None:
        async def until_ready() -> None:
            while True:
                try:
                    await _result(actor.open.remote())
                    self._ready.append(actor)
                    return
                except _Lost as lost:
                    if lost.for_good:
                        log.warning("a worker will not be restarted: %s", lost)
                        return
                    await asyncio.sleep(_POLL_SECONDS)

        self._waking.add(asyncio.create_task(until_ready()))

    async def _next_done(self, running: Iterable["asyncio.Task[T]"]) -> list["asyncio.Task[T]"]:
        """Waits until a group is over or a worker is ready."""
        groups = list(running)
        if not (awaited := [*groups, *self._waking]):
            raise Unavailable(f"every worker died more than {_RESTARTS} times; see Ray's logs")
        done, _ = await asyncio.wait(
            awaited, timeout=None if groups else self._patience, return_when="FIRST_COMPLETED"
        )
        if not done:
            raise Unavailable(
                f"no worker was ready within {self._patience:g} s; has the cluster a free CPU for one?"
            )
        for waking in [waking for waking in self._waking if waking in done]:
            self._waking.remove(waking)
            waking.result()
        return [group for group in groups if group in done]


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Have Ray start as it does on macOS, where all its servers listen on 127.0.0.1 alone.

    `ray.init` has no argument for that: it replaces a loopback `_node_ip_address` with the network's.
    """
    from unittest.mock import patch

    from ray._private import ray_constants

    # The variable is for Ray's other processes. This one has read it already.
    with (
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


class _Lost(Exception):
    def __init__(self, error: Exception, for_good: bool) -> None:
        super().__init__(first_line(error))
        self.for_good = for_good


async def _result(call: Any) -> Any:
    import ray

    try:
        return await call
    except asyncio.CancelledError:
        if ray.is_initialized():
            ray.cancel(call)
        raise
    except ray.exceptions.RayTaskError as error:
        # Any other exception is a bug, and Ray's wrapping has the worker's traceback.
        raise (error.cause if isinstance(error.cause, RollgymError) else error) from None
    except (
        ray.exceptions.RayActorError,
        ray.exceptions.ObjectLostError,
        ray.exceptions.OutOfMemoryError,
    ) as error:
        raise _Lost(error, isinstance(error, ray.exceptions.ActorDiedError)) from None
