"""An open engine: its started routes, and the episodes that are running on them."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

from msgspec.structs import replace

from rollgym.concurrency import deadlines
from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.routing import BySource
from rollgym.core.seeds import derive_seed, random_seed
from rollgym.core.settings import Limits, Sampling, Settings
from rollgym.core.task import Task, require_task
from rollgym.errors import InputError
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.hf.policy import TransformersPolicy
from rollgym.policies.script import ScriptPolicy
from rollgym.rollout.context.chat import ChatApi
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.episode import Paused, play_episode, trajectory_of, with_seconds
from rollgym.rollout.faults.handling import failure_from
from rollgym.rollout.faults.watchdog import Blocked, Watchdog
from rollgym.rollout.group_shaping import OpenGroup
from rollgym.rollout.plan import (
    ABORT_POLL_SECONDS,
    EpisodePlan,
    Epochs,
    Progress,
    ShouldAbort,
    env_seed,
    sampling_seed,
)
from rollgym.rollout.routes import OpenRoute
from rollgym.rollout.scheduling.forecast import Forecast
from rollgym.rollout.scheduling.scheduler import Scheduler, Ticket
from rollgym.rollout.scoring import Scoring
from rollgym.rollout.search.steps import StepSearch
from rollgym.rollout.trajectory import Trajectory, as_failed

T = TypeVar("T")
Member = tuple[EpisodePlan, OpenGroup | None]


def is_never_scheduled(policy: object) -> bool:
    """Whether it is a built-in policy with no KV cache to fit. A subclass may have one."""
    return type(policy) in (ChatClient, ScriptPolicy, TransformersPolicy)


def refuse_idle_schedule(policy: object, settings: Settings) -> None:
    if settings.schedule == "none" and is_never_scheduled(policy):
        raise InputError(
            "`schedule` has no effect here: it is for an SGLang or vLLM server, "
            "and hf:, a script or a chat API is never scheduled"
        )


class Runner:
    """Every episode takes the same path: `plan`, and then `attempt`."""

    def __init__(
        self,
        routes: BySource[OpenRoute],
        settings: Settings,
        epochs: Epochs,
        scoring: Scoring | None,
        search: StepSearch | None,
        scheduler: Scheduler | None,
    ) -> None:
        model = routes.values[0].model
        refuse_idle_schedule(model.client if isinstance(model, ChatApi) else model.policy, settings)
        self._scheduler = scheduler
        self._tickets: set[Ticket] = set()
        self._forecasts = {
            route: Forecast(route.pool.limits, cautious=route.gateway is not None) for route in routes.values
        }
        self.routes, self._seed, self._faults = routes, settings.seed, settings.faults
        self._epochs, self._scoring, self._search = epochs, scoring, search
        self._watchdog = Watchdog(self._faults.episode_seconds or deadlines.HOOK_SECONDS)
        self._tasks: set[asyncio.Task[Any]] = set()
        #: For each episode whose caller may abort it: its plan, and how to pass an abort on.
        self._abortable: dict[str, tuple[EpisodePlan, Callable[[str], None]]] = {}
        self._relay: asyncio.Task[None] | None = None
        self._model_for = lru_cache(16 * len(routes.values))(_adapt_model)

    @property
    def paused(self) -> int:
        """How many episodes are waiting for room in a server's KV cache."""
        return sum(ticket.admitted is not None for ticket in self._tickets)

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
        waits_out_aborts: bool = True,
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
            waits_out_aborts=waits_out_aborts,
            timed=self._faults.episode_seconds is not None,
        )

    async def run(
        self,
        task: Task,
        sample: int,
        resume: Trajectory | None,
        should_abort: ShouldAbort | None,
        *,
        group_seed: int | None = None,
        waits_out_aborts: bool = False,
        **own: Any,
    ) -> Trajectory:
        """Play one episode that its caller may try again, as `Engine.run` describes."""
        if resume:
            if (resume.source, resume.task_id) != task.key:
                raise InputError(f"cannot resume task {task.label} from an episode of task {resume.task_id}")
            if resume.reward is not None:
                return resume
            sample = resume.sample
        counted = own.get("seed") is None and group_seed is None
        if counted:
            group_seed = self._epochs.group_seed(require_task(task), [sample], making_up=resume is not None)
        plan = self.plan(
            task, sample, should_abort, group_seed=group_seed, waits_out_aborts=waits_out_aborts, **own
        )
        if resume and resume.env_seed is not None:
            plan = plan._replace(env_seed=resume.env_seed)
        episode = await self.attempt(plan, resume, may_retry=True)
        if counted and episode.reward is None:
            self._epochs.take_back(task, sample)
        return episode

    async def attempt(
        self, plan: EpisodePlan, resume: Trajectory | None = None, *, may_retry: bool = False
    ) -> Trajectory:
        """Play an episode until it ends or is aborted, and give it its whole reward."""

        async def scored() -> list[Trajectory]:
            episode = await self._play(plan, None, resume)
            assert isinstance(episode, Trajectory), "only a step search pauses"
            if not self._scoring:
                return [episode]
            with plan.progress.stopwatch.during("scorer"):
                return [await self._scoring.mix(episode)]

        [episode] = await self._supervise(plan, scored(), resume)
        if groups := self.route(plan.task).groups:
            groups.ended(plan, episode, may_retry=may_retry)
        return episode

    async def search(self, search: StepSearch, plan: EpisodePlan) -> list[Trajectory]:
        return await self._supervise(plan, search.run(self._play, plan))

    def open_group(self, task: Task, waiting: int, earlier: Iterable[Trajectory] = ()) -> OpenGroup | None:
        """What holds back a task's episodes for its route's group shapes, if that has any."""
        shaping = self.route(task).group_shaping
        return OpenGroup(shaping, waiting, earlier) if shaping else None

    async def member(self, plan: EpisodePlan, group: OpenGroup | None) -> list[Trajectory]:
        """Play one episode of a group, which under the setting `step_beam` is the best of a search.

        Returns it, or else all that its `group` lets go.
        """
        episode = (await self.search(self._search, plan))[0] if self._search else await self.attempt(plan)
        return await group.add(episode) if group else [episode]

    async def as_finished(
        self, members: Iterator[Member], concurrency: int, should_stop: ShouldAbort | None = None
    ) -> AsyncGenerator[tuple[Member, asyncio.Task[list[Trajectory]]], None]:
        """Play `concurrency` plans at a time, and yield each with its finished task.

        None is begun while `should_stop()` is true.
        """
        running: dict[asyncio.Task[list[Trajectory]], Member] = {}
        finished: asyncio.Queue[asyncio.Task[list[Trajectory]]] = asyncio.Queue()
        try:
            while True:
                if not (should_stop and should_stop()):
                    for plan, group in islice(members, concurrency - len(running)):
                        playing = self.spawn(self.member(plan, group))
                        playing.add_done_callback(finished.put_nowait)
                        running[playing] = plan, group
                if not running:
                    return
                done = await finished.get()
                yield running.pop(done), done
        finally:
            await cancel_all(running)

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

    async def _supervise(
        self, plan: EpisodePlan, playing: Awaitable[list[Trajectory]], resume: Trajectory | None = None
    ) -> list[Trajectory]:
        """Await the episode, and make a failed one of an outage, a hang, or an error that is skipped."""
        progress = plan.progress
        progress.started = time.monotonic()
        self._watchdog.began(progress)
        try:
            seconds = self._faults.episode_seconds
            results = await deadlines.unless_hung(
                playing, seconds, lambda: progress.activity, progress.stack, excused=progress.paused_seconds
            )
            results = [with_seconds(episode, progress.stopwatch, resume) for episode in results]
            if shape := self.route(plan.task).shape:
                results = list(map(shape, results))
            return results
        except (Exception, Blocked) as error:
            failure = failure_from(error, self._faults)
            if failure is None:
                error.add_note(f"while playing {progress.label}")
                raise
            so_far = progress.so_far() if progress.so_far else trajectory_of(plan)
            so_far = with_seconds(so_far, progress.stopwatch, resume)
            return [as_failed(so_far, failure.fault, failure.reason, so_far.notes | failure.notes)]
        finally:
            progress.so_far = None  # or the plan and its context would wait for the garbage collector
            self._watchdog.ended(progress)

    def _engines_seed(self, group_seed: int | None) -> int | None:
        """Another group of the same task draws other tokens."""
        if self._seed is None or group_seed in (None, self._seed):
            return self._seed
        return derive_seed(self._seed, "group", group_seed)

    async def _play(
        self, plan: EpisodePlan, separator: str | None, resume: Trajectory | None
    ) -> Trajectory | Paused:
        """With a `separator`, the episode pauses after its next step."""
        route = self.route(plan.task)
        if self._scheduler:
            group = plan.task.key, plan.env_seed
            ticket = self._scheduler.ticket(group, self._forecasts[route], plan.progress.stopwatch)
            self._tickets.add(ticket)
            plan = plan._replace(ticket=ticket)
        if plan.should_abort:
            self._abortable[plan.key] = plan, (route.gateway or route.model).abort
            if self._relay is None or self._relay.done():
                self._relay = self.spawn(self._relay_aborts())
        try:
            if route.gateway:
                return await route.gateway.play(plan)
            model = self._model_for(route, plan.limits, separator)
            if route.groups:
                return await route.groups.play(model, plan, resume)
            return await play_episode(model, route.pool, plan, resume)
        finally:
            self._abortable.pop(plan.key, None)
            if plan.ticket:
                self._tickets.discard(plan.ticket)
                plan.ticket.close()

    async def _relay_aborts(self) -> None:
        """Pass callers' flags on to the policy while it is generating."""
        # Repeated while a flag is up, since a server loses an abort that overtakes its request.
        while self._abortable:
            await asyncio.sleep(ABORT_POLL_SECONDS)
            for key, (plan, abort) in list(self._abortable.items()):
                if plan.aborting():
                    abort(key)
                    if plan.ticket:
                        plan.ticket.wake()


def _adapt_model(route: OpenRoute, limits: Limits, separator: str | None) -> Model | ChatApi:
    return route.model.adapted(limits, separator)
