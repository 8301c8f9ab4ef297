"""An open engine: its started routes, and the episodes that are running on them."""

import asyncio
import os
import time
from collections.abc import Awaitable, Coroutine
from functools import lru_cache, partial
from typing import Any, TypeVar

from msgspec.structs import replace

from rollgym.concurrency import hangs
from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.records import Limits
from rollgym.core.routing import BySource
from rollgym.core.seeds import derive_seed, random_seed
from rollgym.core.task import Task, require_task
from rollgym.policies.policy import Sampling
from rollgym.rollout.context.chat import ChatApi
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.episode import Paused, play_episode, trajectory_of
from rollgym.rollout.faults.aborts import AbortRelay, through_aborts
from rollgym.rollout.faults.handling import Faults, failure_from
from rollgym.rollout.faults.watchdog import Blocked, Watchdog
from rollgym.rollout.plan import EpisodePlan, ShouldAbort, env_seed, sampling_seed
from rollgym.rollout.progress import Progress
from rollgym.rollout.routes import OpenRoute
from rollgym.rollout.scoring import Scoring
from rollgym.rollout.search.steps import StepSearch
from rollgym.rollout.shaping import Shaping
from rollgym.rollout.trajectory import Trajectory, as_failed

T = TypeVar("T")


class Runner:
    def __init__(
        self,
        routes: BySource[OpenRoute],
        seed: int | None,
        scoring: Scoring | None,
        search: StepSearch | None,
        faults: Faults,
        shaping: Shaping | None = None,
    ) -> None:
        self.routes, self.scoring = routes, scoring
        self._seed, self._search = seed, search
        self._shape = shaping and shaping.load()
        self._faults, self._watchdog = faults, Watchdog(faults.episode_seconds or hangs.HOOK_SECONDS)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._aborts = {
            route: AbortRelay((route.gateway or route.model).abort, self.spawn) for route in routes.values
        }
        self._model_for = lru_cache(16 * len(routes.values))(_adapt_model)

    def route(self, task: Task) -> OpenRoute:
        return self.routes.pick(task.source)

    def plan(
        self,
        task: Task,
        sample: int = 0,
        should_abort: ShouldAbort | None = None,
        *,
        sampling: Sampling | None = None,
        limits: Limits | None = None,
        seed: int | None = None,
        group_seed: int | None = None,
        key: str | None = None,
    ) -> EpisodePlan:
        """Fill what the caller left unset from the settings of the task's route."""
        route = self.route(require_task(task))
        sampling = sampling or route.sampling
        if sampling.temperature is None:
            sampling = replace(sampling, temperature=route.sampling.temperature)
        if route.groups:
            route.groups.check(sample, sampling)
        given_seed = self._engines_seed(group_seed) if seed is None else seed
        seed = random_seed() if given_seed is None else given_seed
        return EpisodePlan(
            task=task,
            sample=sample,
            limits=limits.over(route.pool.limits) if limits else route.pool.limits,
            sampling=sampling,
            seed=seed,
            seed_was_given=given_seed is not None,
            env_seed=env_seed(seed if group_seed is None else group_seed, task),
            sampling_seed=sampling_seed(seed, task, sample),
            key=key or os.urandom(8).hex(),
            should_abort=should_abort,
            progress=Progress(f"task {task.label}, sample {sample}"),
            environment=route.settings.name,
            timed=self._faults.episode_seconds is not None,
        )

    async def attempt(self, plan: EpisodePlan, resume: Trajectory | None = None) -> Trajectory:
        """Play an episode until it ends or is aborted, and score it."""
        [episode] = await self._supervise(plan, self._scored(self._play(plan, None, resume)))
        if groups := self.route(plan.task).groups:
            groups.ended(plan, episode, may_retry=True)
        return episode

    async def result(self, plan: EpisodePlan) -> Trajectory:
        """One episode of a group: played through the server's own aborts, or the best of a step search."""
        if self._search is not None:
            return (await self.search(self._search, plan))[0]
        [episode] = await self._supervise(plan, self._scored(self._play_through(plan, None, None)))
        if groups := self.route(plan.task).groups:
            groups.ended(plan, episode, may_retry=False)
        return episode

    async def search(self, search: StepSearch, plan: EpisodePlan) -> list[Trajectory]:
        return await self._supervise(plan, search.run(self._play_through, plan))

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that is cancelled, at the latest, when the engine closes."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        try:
            await cancel_all(self._tasks)
        finally:
            self._watchdog.close()

    async def _supervise(self, plan: EpisodePlan, playing: Awaitable[list[Trajectory]]) -> list[Trajectory]:
        """Await the episode, and make a failed one of an outage, a hang, or an error that is skipped."""
        progress = plan.progress
        progress.started = time.monotonic()
        self._watchdog.began(progress)
        try:
            seconds = self._faults.episode_seconds
            results = await hangs.unless_hung(playing, seconds, lambda: progress.activity, progress.stack)
            if self._shape:
                results = list(map(self._shape, results))
            return results
        except (Exception, Blocked) as error:
            failure = failure_from(error, self._faults)
            if failure is None:
                error.add_note(f"while playing {progress.label}")
                raise
            so_far = progress.so_far() if progress.so_far else trajectory_of(plan)
            return [as_failed(so_far, *failure)]
        finally:
            progress.so_far = None  # or the plan and its context would wait for the garbage collector
            self._watchdog.ended(progress)

    def _engines_seed(self, group_seed: int | None) -> int | None:
        """Another group of the same task draws other tokens."""
        if self._seed is None or group_seed in (None, self._seed):
            return self._seed
        return derive_seed(self._seed, "group", group_seed)

    async def _scored(self, playing: Awaitable[Trajectory | Paused]) -> list[Trajectory]:
        episode = await playing
        assert isinstance(episode, Trajectory), "only a step search pauses"
        return [await self.scoring.mix(episode) if self.scoring else episode]

    async def _play_through(
        self, plan: EpisodePlan, separator: str | None, resume: Trajectory | None
    ) -> Trajectory | Paused:
        return await through_aborts(partial(self._play, plan, separator), resume, plan.should_abort)

    async def _play(
        self, plan: EpisodePlan, separator: str | None, resume: Trajectory | None
    ) -> Trajectory | Paused:
        """With a `separator`, the episode pauses after its next step."""
        route = self.route(plan.task)
        if plan.should_abort:
            self._aborts[route].watch(plan.key, plan.should_abort)
        try:
            if route.gateway:
                return await route.gateway.play(plan)
            model = self._model_for(route, plan.limits, separator)
            if route.groups:
                return await route.groups.play(model, plan, resume)
            return await play_episode(model, route.pool, plan, resume)
        finally:
            self._aborts[route].forget(plan.key)


def _adapt_model(route: OpenRoute, limits: Limits, separator: str | None) -> Model | ChatApi:
    return route.model.adapted(limits, separator)
