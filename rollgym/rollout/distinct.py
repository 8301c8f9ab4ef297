"""Groups whose members share an episode's start, and then each take a different one of a turn's choices.

Callers ask for each member on its own. The first to come plays the start and draws the choices for all,
and the others wait for it. Each member then goes on from that checkpoint, as a resumed episode does.
"""

import asyncio
import copy
import dataclasses
from collections.abc import Container, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.core.choices import DistinctGroup, Trie
from rollgym.core.routing import BySource
from rollgym.core.seeds import derive_seed
from rollgym.core.settings import Sampling
from rollgym.core.task import Task
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.spec import EnvSpec
from rollgym.errors import EpisodeFailed, InputError
from rollgym.policies.policy import Policy, Request
from rollgym.rollout.context.chat import ChatApi
from rollgym.rollout.context.decoders import (
    ABORTED,
    PAUSED,
    ChoiceDecoder,
    Drawn,
    Path,
    beam_search,
    ranking_of,
    sample_without_replacement,
)
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.episode import Paused, play_episode
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.trajectory import Trajectory

# A caller may never ask for some of a group's members, so the oldest unfinished groups are forgotten.
_UNFINISHED_GROUPS = 1024


def group_sizes(spec: EnvSpec) -> BySource[int]:
    """The size of each source's distinct groups, or 0 where its episodes are independent."""
    groups = spec.routes.map(lambda route: route.spec.env_class.distinct_group(route.spec.options))
    return groups.map(lambda group: group.size if group else 0)


def require_group_size(spec: EnvSpec, size: int, setting: str) -> None:
    """Refuse groups of another size than the environment draws. `setting` is the user's name for it."""
    for own in group_sizes(spec).values:
        _require_size(own, size, setting)


def _require_size(own: int, size: int, setting: str) -> None:
    if own and size != own:
        raise InputError(f"the environment draws groups of {own}, so {setting} must be {own}, not {size}")


def samples_to_play(
    task: Task, n: int, skip: Container[tuple[str, str, int]], sizes: BySource[int]
) -> list[int]:
    """The numbers of a task's samples that are not skipped. `sizes` is what `group_sizes` gave."""
    own_size = sizes.pick(task.source)
    _require_size(own_size, n, "n")
    samples = [sample for sample in range(n) if (*task.key, sample) not in skip]
    if own_size and 0 < len(samples) < n:
        raise InputError(f"task {task.label}: its episodes share one draw, so skip all of a group or none")
    return samples


class _Draw(NamedTuple):
    """The start that a group shares, and its members' choices, the likeliest first.

    There are no choices if the start was aborted, or if a limit ended the episode before them.
    """

    start: Trajectory
    paths: list[Path]
    ranked: tuple[tuple[str, float], ...]


@dataclass
class _Group:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    #: What came of the last attempt at the draw, and how many attempts have ended.
    outcome: _Draw | EpisodeFailed | None = None
    attempts: int = 0
    #: Those of the members that have tried the draw.
    drawers: list[Stopwatch] = field(default_factory=list)
    #: The members that have been asked for and await no retry, and those that are over.
    begun: set[int] = field(default_factory=set)
    ended: set[int] = field(default_factory=set)

    @property
    def is_drawn(self) -> bool:
        draw = self.outcome
        return isinstance(draw, _Draw) and (bool(draw.paths) or draw.start.reward is not None)


class DistinctGroups:
    """The groups in progress on one engine. A task's episodes with one environment seed are a group."""

    def __init__(self, settings: DistinctGroup, tries: Mapping[str, Trie], pool: Pool[Env]) -> None:
        if not tries:
            raise InputError(f"{pool.env_class.__name__} asks for a distinct group, but has no `choices()`")
        for name, trie in tries.items():
            if (count := trie.count_distinct()) < settings.size:
                raise InputError(f"a group of {settings.size} needs as many different {name}, not {count}")
        self._settings, self._pool = settings, pool
        self._groups: LRUCache[str, _Group] = LRUCache(_UNFINISHED_GROUPS)

    @classmethod
    def of(cls, model: Model | ChatApi, pool: Pool[Env]) -> "DistinctGroups | None":
        """Make the groups of an open environment. None if the environment's episodes are independent."""
        settings = pool.env_class.distinct_group(pool.options)
        return cls(settings, model.tries, pool) if settings else None

    def check(self, sample: int, sampling: Sampling) -> None:
        """Refuse a member that no draw could give."""
        if not 0 <= sample < (size := self._settings.size):
            raise InputError(f"the environment's groups have {size} members, so none is sample {sample}")
        if self._is_sampled(sampling) and (sampling.top_p < 1 or sampling.top_k):
            raise InputError("top_p and top_k could leave too few choices to sample a group; unset them")

    async def play(
        self, model: Model | ChatApi, plan: EpisodePlan, resume: Trajectory | None
    ) -> Trajectory | Paused:
        """Play the member whose number is `plan.sample`."""
        assert isinstance(model, Model), "a chat API refuses choices"
        if resume and _has_chosen(resume):
            return await play_episode(model, self._pool, plan, resume)
        draw = await self._wait_for_draw(self._join(plan, resumed=resume is not None), model, plan, resume)
        start = replace(draw.start, sample=plan.sample)
        if not draw.paths:
            return start
        assert start.checkpoint is not None
        # A limit that cuts the choices short can leave fewer of them than there are members.
        path = draw.paths[plan.sample % len(draw.paths)]
        waiting = [Drawn(path.generation(), draw.ranked)]

        async def hand_over(trie: Trie, policy: Policy, request: Request) -> Drawn:
            return waiting.pop() if waiting else await ChoiceDecoder(trie)(policy, request)

        start = replace(start, checkpoint=replace(start.checkpoint, seed=plan.sampling_seed))
        decoders = dataclasses.replace(model.decoders, choose=hand_over)
        return await play_episode(dataclasses.replace(model, decoders=decoders), self._pool, plan, start)

    def ended(self, plan: EpisodePlan, episode: Trajectory, *, may_retry: bool) -> None:
        """Note what became of a member, once it has been scored. The last one ends the group."""
        key = _key(plan)
        if (group := self._groups.get(key)) is None:
            return
        if episode.status == "failed" and may_retry:
            group.begun.discard(plan.sample)  # so that a retry gets the same choice
        elif episode.status != "aborted":
            group.ended.add(plan.sample)
        if len(group.ended) == self._settings.size:
            del self._groups[key]

    def _is_sampled(self, sampling: Sampling) -> bool:
        """At temperature 0 there is nothing to sample, so the group is a beam."""
        return self._settings.draw == "sample" and sampling.effective_temperature > 0

    def _join(self, plan: EpisodePlan, *, resumed: bool) -> _Group:
        key = _key(plan)
        group = self._groups.get(key)
        # A member that is asked for again begins a new group, since the weights may have changed.
        if group is None or (plan.sample in group.begun and not resumed):
            group = self._groups[key] = _Group()
        group.begun.add(plan.sample)
        return group

    async def _wait_for_draw(
        self, group: _Group, model: Model, plan: EpisodePlan, resume: Trajectory | None
    ) -> _Draw:
        """An abort or a failure meets every member that waited. After any other error, the next one tries."""
        attempts = group.attempts
        plan.progress.waits_on = group.drawers
        async with AsyncExitStack() as stack:
            with plan.progress.stopwatch.during("group"):
                await stack.enter_async_context(group.lock)
            if group.attempts == attempts and not group.is_drawn:
                group.drawers.append(plan.progress.stopwatch)
                try:
                    group.outcome = await self._draw(model, plan, resume)
                except EpisodeFailed as failure:
                    group.outcome = copy.copy(failure)  # without the traceback, which holds the episode
                    group.attempts += 1
                    raise
                group.attempts += 1
            assert group.outcome is not None
            if not isinstance(group.outcome, _Draw):
                raise copy.copy(group.outcome)
            return group.outcome

    async def _draw(self, model: Model, plan: EpisodePlan, resume: Trajectory | None) -> _Draw:
        """Play up to the first turn with choices, draw those, and leave the episode at that turn."""
        search = sample_without_replacement if self._is_sampled(plan.sampling) else beam_search
        paths: list[Path] = []

        async def draw_and_stop(trie: Trie, policy: Policy, request: Request) -> Drawn:
            paths.extend(await search(policy, request, trie, self._settings.size) or ())
            return PAUSED if paths else ABORTED

        # The draw must not depend on which member came first.
        plan = plan._replace(sampling_seed=derive_seed(plan.env_seed, "group"))
        if resume and resume.checkpoint:
            resume = replace(resume, checkpoint=replace(resume.checkpoint, seed=plan.sampling_seed))
        decoders = dataclasses.replace(model.decoders, choose=draw_and_stop)
        outcome = await play_episode(dataclasses.replace(model, decoders=decoders), self._pool, plan, resume)
        start = outcome.episode if isinstance(outcome, Paused) else outcome
        if paths and start.checkpoint is None:
            raise InputError(
                f"a group's members go on from one saved episode, so {self._pool.env_class.__name__} "
                "needs snapshot() and arestore(), and its tools cannot hold state"
            )
        # The members' advantages add up to 0, so that is the advantage of the tokens that they share.
        return _Draw(start.masked(), paths, ranking_of(paths, model.tokenizer))


def _key(plan: EpisodePlan) -> str:
    # With the prompt, since a trainer's data sets may each number their rows from 0.
    return repr((plan.task.key, plan.task.prompt, plan.env_seed, plan.limits, plan.sampling))


def _has_chosen(episode: Trajectory) -> bool:
    return any(segment.origin == "policy" and segment.choices for segment in episode.all_segments)
