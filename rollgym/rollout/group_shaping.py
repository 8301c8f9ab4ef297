"""Turns the rewards of a group's episodes into those to train on, by a function that sees them together."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from msgspec.structs import replace

from rollgym.concurrency.deadlines import HOOK_SECONDS, unless_hung
from rollgym.core.records import Reward
from rollgym.core.routing import BySource
from rollgym.core.settings import Faults
from rollgym.core.task import Task
from rollgym.envs.spec import Route
from rollgym.errors import InputError
from rollgym.plugins import load
from rollgym.rollout.faults.handling import failure_from
from rollgym.rollout.ranking import RankingJudge
from rollgym.rollout.roles import GROUP, by_role, from_roles, played_roles
from rollgym.rollout.shaping import names_a_function, shape_name, taken_back_in, trained_on
from rollgym.rollout.trajectory import Trajectory, as_failed, with_reward_parts

#: Gives the graded episodes of a task that were played before.
Earlier = Callable[[Task], Iterable[Trajectory]]
GroupFunction = Callable[[list[Trajectory]], Any]


def group_function(shape: Any) -> GroupFunction:
    function: GroupFunction = load(shape, "function") if names_a_function(shape) else shape
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        raise InputError(
            f"a group shape is a function of a list of episodes, or file.py:function; not {shape!r:.100}"
        ) from None
    return function


class GroupShaping:
    """A route's group shapes, which apply in order. `async with` opens those that are judges.

    `shares_thought` says that the route's groups are distinct ones.
    """

    def __init__(self, shapes: Sequence[Any], faults: Faults, *, shares_thought: bool) -> None:
        functions = list(map(group_function, shapes))
        self._named = list(
            zip((f"the group shape {shape_name(one)}" for one in shapes), functions, strict=True)
        )
        self._faults, self._shares_thought = faults, shares_thought
        self.judges = [function for _, function in self._named if isinstance(function, RankingJudge)]

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for judge in self.judges:
                await stack.enter_async_context(judge)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def shape(self, new: Sequence[Trajectory], earlier: Sequence[Trajectory] = ()) -> list[Trajectory]:
        """The `earlier` episodes and then the `new` ones, with the rewards of all of them together.

        If a shape fails, so do the new episodes, and only those are returned.
        """
        graded = sorted(
            (one for one in (*earlier, *new) if one.reward is not None), key=lambda one: one.sample
        )
        try:
            shaped = {one.sample: one for one in await self._compare(list(map(self._ungrouped, graded)))}
        except Exception as error:
            if (failure := failure_from(error, self._faults)) is None:
                error.add_note(f"while shaping the group of task {graded[0].task_id}")
                raise
            reason = f"its group could not be shaped: {failure.reason}"
            return [
                one if one.reward is None else as_failed(one, failure.fault, reason, failure.notes)
                for one in new
            ]
        return [shaped.get(one.sample, one) for one in (*earlier, *new)]

    async def _compare(self, group: list[Trajectory]) -> list[Trajectory]:
        """Where roles have rewards of their own, each is compared with the same role."""
        has_roles = any(episode.role_rewards for episode in group)
        if has_roles:
            group = list(map(_with_role_rewards, group))
        rivals: defaultdict[str, list[Trajectory]] = defaultdict(list)
        for own in (own for episode in group for own in by_role(episode)):
            rivals[own.role if has_roles else ""].append(
                with_reward_parts(own, shaped=True, before_group=own.reward)
            )
        of_sample: defaultdict[int, list[Trajectory]] = defaultdict(list)
        for episodes in rivals.values():
            for name, function in self._named:
                episodes = await self._apply_unless_hung(name, function, episodes)
            for own in episodes:
                of_sample[own.sample].append(own)
        return [from_roles(episode, of_sample[episode.sample]) for episode in group]

    async def _apply_unless_hung(
        self, name: str, function: GroupFunction, episodes: list[Trajectory]
    ) -> list[Trajectory]:
        seconds = self._faults.episode_seconds or HOOK_SECONDS
        return await unless_hung(_apply(name, function, episodes), seconds, lambda: name)

    def _ungrouped(self, episode: Trajectory) -> Trajectory:
        """The episode as it was before any group shape."""
        if not is_group_shaped(episode):
            return episode
        assert episode.reward_parts is not None
        if episode.reward_parts.masked_by_group:
            episode = taken_back_in(episode, shares_thought=self._shares_thought)
        ours = (GROUP, *(f"{role}/{GROUP}" for role in episode.role_rewards))
        episode = replace(
            episode,
            metrics={name: value for name, value in episode.metrics.items() if not name.startswith(ours)},
            notes={name: note for name, note in episode.notes.items() if not name.startswith(ours)},
        )
        return from_roles(episode, list(map(_with_reward_before_group, by_role(episode))))


def is_group_shaped(episode: Trajectory) -> bool:
    parts = (episode.reward_parts, *episode.role_parts.values())
    return any(one is not None and one.before_group is not None for one in parts)


def _with_reward_before_group(episode: Trajectory) -> Trajectory:
    assert episode.reward_parts is not None
    episode = replace(episode, reward=episode.reward_parts.before_group)
    return with_reward_parts(episode, before_group=None, masked_by_group=False)


def _with_role_rewards(episode: Trajectory) -> Trajectory:
    """An episode that has one reward for all its roles, as after a forfeit, among others that do not."""
    assert episode.reward is not None and episode.reward_parts is not None
    if episode.role_rewards:
        return episode
    roles = played_roles(episode)
    return replace(
        episode,
        role_rewards=dict.fromkeys(roles, episode.reward),
        role_parts=dict.fromkeys(roles, episode.reward_parts),
    )


async def _apply(name: str, function: GroupFunction, episodes: list[Trajectory]) -> list[Trajectory]:
    try:
        rewards = function(list(episodes))
        rewards = await rewards if inspect.isawaitable(rewards) else rewards
    except SystemExit as error:  # which would end the event loop
        raise RuntimeError(f"{name} called sys.exit({error.code!r})") from error
    if hasattr(rewards, "tolist"):  # an array or a tensor
        rewards = rewards.tolist()
    if not isinstance(rewards, list | tuple) or len(rewards) != len(episodes):
        raise InputError(f"{name} returned {rewards!r:.60}, and not a list of {len(episodes)} rewards")
    return [
        _with_group_reward(episode, reward, name) for episode, reward in zip(episodes, rewards, strict=True)
    ]


def _with_group_reward(episode: Trajectory, reward: Any, name: str) -> Trajectory:
    if isinstance(reward, Reward):
        episode = replace(
            episode,
            metrics=episode.metrics | {GROUP + key: value for key, value in reward.metrics.items()},
            notes=episode.notes | {GROUP + key: note for key, note in reward.notes.items()},
        )
        reward = reward.value
    if reward is None and not episode.left_out:
        episode = with_reward_parts(episode, masked_by_group=True)
    return trained_on(episode, reward, name)


class OpenGroup:
    """Holds a group's episodes back until `waiting` of them have come."""

    def __init__(self, shaping: GroupShaping, waiting: int, earlier: Iterable[Trajectory] = ()) -> None:
        self._shaping, self._waiting, self._earlier = shaping, waiting, list(earlier)
        self._held: list[Trajectory] = []

    async def add(self, episode: Trajectory) -> list[Trajectory]:
        """Nothing, or the whole group if this episode is its last."""
        self._held.append(episode)
        return await self.close() if len(self._held) == self._waiting else []

    async def leave(self) -> list[Trajectory]:
        """As `add`, for a member that gives no episode."""
        self._waiting -= 1
        return await self.close() if len(self._held) == self._waiting else []

    async def close(self) -> list[Trajectory]:
        """Shape what has come.

        The new episodes are last. If a run is killed while it writes them, one is therefore missing, and
        the resume that plays it shapes the whole group again.
        """
        held, self._held = sorted(self._held, key=lambda episode: episode.sample), []
        return await self._shaping.shape(held, self._earlier) if held else []


def rest_of_group(
    routes: BySource[Route], task: Task, samples: Sequence[int], n: int, earlier: Earlier | None
) -> list[Trajectory]:
    """The graded episodes that a group shape needs beside the `samples` that are to be played."""
    if len(samples) in (0, n) or not routes.pick(task.source).group_shape:
        return []
    if earlier is None:
        raise InputError(
            f"task {task.label}: a group shape needs the episodes that are skipped; give them as `earlier`"
        )
    return [one for one in earlier(task) if one.reward is not None and one.sample not in samples]
