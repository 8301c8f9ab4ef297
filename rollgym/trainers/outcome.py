"""An episode in the shape that trainers need, and the statistics of a step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from rollgym.core.ranges import mean_range
from rollgym.core.records import MAIN_ROLE
from rollgym.errors import InputError
from rollgym.rollout.roles import played_roles
from rollgym.rollout.segments import as_played
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.spending import spending_of
from rollgym.trainers.step_time import time_metrics


class Tokens(NamedTuple):
    prompt: list[int]
    response: list[int]
    mask: list[int]
    logprobs: list[float]


def tokens_of(episode: Trajectory, filler: int) -> Tokens:
    """Trainers crash on an empty response, so an episode with nothing to learn gets a masked token."""
    if episode.is_text:
        raise InputError("a chat API played this episode, so it has no token ids to train on")
    if episode.status == "aborted" or (episode.status != "failed" and episode.segments):
        return Tokens(episode.prompt_ids, episode.response_ids, episode.loss_mask, episode.logprobs)
    return Tokens([filler], [filler], [0], [0.0])


def statistics_of(episode: Trajectory, group: str) -> dict[str, Any]:
    """Plain data, to travel with the trainer's sample to wherever it logs."""
    observations = [segment for segment in as_played(episode.sequences) if segment.origin == "env"]
    spending = spending_of(episode)
    values = {
        "truncated": float(episode.status == "truncated"),
        "turns": float(len(episode.actions)),
        "tool_calls": float(sum(segment.calls for segment in observations)),
        "tool_seconds": spending.seconds["tools"],
    }
    place = {"group": group, "environment": episode.environment, "left_out": episode.left_out}
    statistics = place | {
        "reward": episode.reward,
        "values": values | episode.metrics,
        "spending": spending._asdict(),
    }
    roles = {role: episode.reward_of(role) for role in played_roles(episode)}
    return statistics | {"roles": roles} if roles.keys() - {MAIN_ROLE} or episode.role_rewards else statistics


def rewards_by_role(statistics: Mapping[str, Any]) -> dict[str, Any]:
    """What each role of an episode is trained on. A role is compared only with itself in its group."""
    roles: dict[str, Any] = statistics.get("roles", {MAIN_ROLE: statistics["reward"]})
    return roles


def step_metrics(episodes: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The figures of all episodes under `rollgym/`, and of a mix's routes under `rollgym/NAME/`."""
    parts = {"rollgym": list(episodes)}
    for episode in episodes:
        if environment := episode.get("environment"):
            parts.setdefault(f"rollgym/{environment}", []).append(episode)
    return {
        f"{prefix}/{name}": value
        for prefix, part in parts.items()
        for name, value in (time_metrics(part) | _means(part)).items()
    }


def _means(episodes: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Failed episodes are counted beside the means, never inside them."""
    graded = [episode for episode in episodes if episode["reward"] is not None]
    columns: defaultdict[str, list[float]] = defaultdict(list)
    groups: defaultdict[tuple[str, str], set[float]] = defaultdict(set)
    for episode in graded:
        if not episode.get("left_out"):
            for role, reward in rewards_by_role(episode).items():
                groups[episode["group"], role].add(reward)
        for name, value in {**episode["values"], "reward": episode["reward"]}.items():
            columns[name].append(value)
    columns["flat_groups"] = [len(rewards) == 1 for rewards in groups.values()]
    columns["failed"] = [episode["reward"] is None for episode in episodes]
    means = {name: fmean(values) for name, values in columns.items() if values}
    return means | range_metrics([episode["reward"] for episode in episodes])


def range_metrics(rewards: Sequence[float | None]) -> dict[str, float]:
    """The range that the mean reward could have, if any episode failed."""
    if None not in rewards:
        return {}
    low, high = mean_range(rewards)
    return {"reward_low": low, "reward_high": high}


def group_advantages(
    rewards: Sequence[float | None], groups: Iterable[object], *, scale: bool, epsilon: float = 1e-6
) -> list[float]:
    """GRPO's, with each baseline taken over graded episodes only. A failed episode's advantage is 0."""
    members: defaultdict[object, list[tuple[int, float]]] = defaultdict(list)
    for at, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        if reward is not None:
            members[group].append((at, reward))
    advantages = [0.0] * len(rewards)
    for graded in (graded for graded in members.values() if len(graded) > 1):
        values = [reward for _, reward in graded]
        mean, spread = fmean(values), stdev(values) + epsilon if scale else 1.0
        for at, reward in graded:
            advantages[at] = (reward - mean) / spread
    return advantages
