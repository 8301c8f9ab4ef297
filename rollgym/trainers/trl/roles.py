"""Advantages for rows that hold several roles. TRL has one for each row, but its losses take one a token."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, pairwise
from statistics import stdev
from typing import Any

from rollgym.errors import InputError
from rollgym.trainers.outcome import Tokens, group_advantages, rewards_by_role
from rollgym.trainers.trl.rows import Span

Statistics = Mapping[str, Any]
#: What TRL adds to a standard deviation.
_EPSILON = 1e-4


def has_several_roles(episodes: Sequence[Statistics]) -> bool:
    """Whether TRL's own advantages would compare one role with another."""
    roles: defaultdict[str, set[str]] = defaultdict(set)
    for episode in filter(_counts, episodes):
        roles[episode["group"]].update(rewards_by_role(episode))
    paid_apart = any(reward != one["reward"] for one in episodes for reward in rewards_by_role(one).values())
    has_no_role = any(not rewards_by_role(episode) for episode in episodes)
    return paid_apart or has_no_role or any(len(names) > 1 for names in roles.values())


def role_advantages(episodes: Sequence[Statistics], trainer: Any) -> list[dict[str, float]]:
    """For each episode of a whole batch, each role's advantage, by TRL's rule for `scale_rewards`."""
    if trainer.loss_type == "vespo":
        raise InputError("the loss vespo takes one advantage for a row, which here holds several roles")
    if trainer.multi_objective_aggregation != "sum_then_normalize":
        raise InputError("leave `multi_objective_aggregation` unset, since these episodes have several roles")
    members = [(at, role) for at, one in enumerate(episodes) if _counts(one) for role in rewards_by_role(one)]
    rewards = [rewards_by_role(episodes[at])[role] for at, role in members]
    groups = [(episodes[at]["group"], role) for at, role in members]
    values = group_advantages(rewards, groups, scale=trainer.scale_rewards == "group", epsilon=_EPSILON)
    spreads: defaultdict[str, float] = defaultdict(lambda: 1.0)
    if trainer.scale_rewards == "batch":
        for name in {role for _, role in members}:
            own = [reward for reward, (_, role) in zip(rewards, members, strict=True) if role == name]
            spreads[name] = stdev(own) + _EPSILON if len(own) > 1 else 1.0
    advantages: list[dict[str, float]] = [{} for _ in episodes]
    for (at, role), value in zip(members, values, strict=True):
        advantages[at][role] = value / spreads[role]
    return advantages


def _counts(episode: Statistics) -> bool:
    return episode["reward"] is not None and not episode["left_out"]


class TokenAdvantages:
    """The advantage of each response token of one process's rows.

    TRL shuffles the rows, so they are known again by their ids. Rows with the same ids take their advantages
    in turn, and it does not matter which gets whose.
    """

    def __init__(
        self, rows: Sequence[tuple[Tokens, list[Span]]], advantages: Sequence[Mapping[str, float]]
    ) -> None:
        by_ids: defaultdict[tuple[int, ...], list[list[float]]] = defaultdict(list)
        for (row, spans), of_role in zip(rows, advantages, strict=True):
            ids = (*row.prompt, *row.response)
            values: list[float] = []
            for span, following in pairwise([*spans, Span(len(ids), len(ids))]):
                values += [of_role.get(span.role, 0.0)] * (following.start - span.start)
            by_ids[_key(ids, row.mask)].append(values[len(row.prompt) :])
        self._turns: dict[tuple[int, ...], Iterator[list[float]]] = {
            key: cycle(values) for key, values in by_ids.items()
        }

    def of(self, inputs: Mapping[str, Any]) -> Any:
        """Those of a padded micro-batch, in the shape of its completions."""
        advantages = inputs["advantages"].new_zeros(inputs["completion_ids"].shape)
        for at, row in enumerate(advantages):
            prompt, response, mask = (
                inputs[name][at][inputs[kept][at].bool()].tolist()
                for name, kept in (
                    ("prompt_ids", "prompt_mask"),
                    ("completion_ids", "completion_mask"),
                    ("tool_mask", "completion_mask"),
                )
            )
            row[: len(response)] = row.new_tensor(next(self._turns[_key((*prompt, *response), mask)]))
        return advantages


def _key(ids: Sequence[int], mask: Sequence[int]) -> tuple[int, ...]:
    """With the mask, since a masked episode may have the ids of a trained one."""
    return (*ids, *mask)
