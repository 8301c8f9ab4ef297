"""Writes a reward as a sum of its parts."""

from collections.abc import Mapping
from typing import NamedTuple

from rollgym.rollout.trajectory import RewardParts

# A difference of floats that is 0 in truth must not show as 1e-17.
_DIGITS = 12


class Term(NamedTuple):
    """It adds `weight` times `value` to the reward."""

    name: str
    value: float
    weight: float = 1.0


def terms_of(reward: float, parts: RewardParts) -> list[Term]:
    """The grade, and whatever else had a part. Empty if the reward is only the grade."""
    own_weight = 1.0 if parts.score is None else 1 - parts.scorer_weight
    before_group = reward if parts.before_group is None else parts.before_group
    terms = [Term("grade", parts.grade, own_weight)]
    if turns := round(parts.environment - parts.grade, _DIGITS):
        terms.append(Term("turns", turns, own_weight))
    if parts.score is not None:
        terms.append(Term("scorer", parts.score, parts.scorer_weight))
    if shapes := round(before_group - parts.unshaped, _DIGITS):
        terms.append(Term("shapes", shapes))
    if group_shapes := round(reward - before_group, _DIGITS):
        terms.append(Term("group shapes", group_shapes))
    return terms if len(terms) > 1 else []


def terms_of_mean(role_rewards: Mapping[str, float]) -> list[Term]:
    """Those of an episode whose roles each have a reward."""
    return [Term(role, reward, 1 / len(role_rewards)) for role, reward in role_rewards.items()]
