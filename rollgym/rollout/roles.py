"""An episode whose roles each have their own reward, taken apart by role and put together again.

Scorers, shapes and filters each work on one reward. They get such an episode once for each role, as a
trajectory that holds only that role's sequences, turns and reward.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from rollgym.core.records import MAIN_ROLE
from rollgym.rollout.trajectory import RewardParts, Trajectory, with_reward_parts, with_sequences

#: The start of the names of the metrics and notes that a group shape gives.
GROUP = "group/"
_OF_ONE_ROLE = ("env_reward", "scorer", GROUP)


def with_role_grades(episode: Trajectory, grades: Mapping[str, float]) -> Trajectory:
    """A graded episode, with what the environment paid each trained role."""
    if not grades:
        return _with_shared_reward_shown(episode)
    parts = {role: RewardParts(grade=grade, environment=grade) for role, grade in grades.items()}
    return replace(episode, role_rewards=dict(grades), role_parts=parts)


def _with_shared_reward_shown(episode: Trajectory) -> Trajectory:
    """Or a role's mean would leave out the episodes that paid all roles alike, as a forfeit does."""
    if not episode.later_sequences and episode.role == MAIN_ROLE:
        return episode
    assert episode.reward is not None and episode.reward_parts is not None
    figures = {"reward": episode.reward}
    if not episode.reward_parts.is_environments:
        figures["env_reward"] = episode.reward_parts.environment
    roles = played_roles(episode)
    shown = {f"{role}/{name}": value for role in roles for name, value in figures.items()}
    return episode if set(roles) <= {MAIN_ROLE} else replace(episode, metrics=episode.metrics | shown)


def played_roles(episode: Trajectory) -> list[str]:
    """The trained roles that sampled something."""
    return list(dict.fromkeys(sequence.role for sequence in episode.trained_sequences))


def by_role(episode: Trajectory) -> list[Trajectory]:
    """The episode of each role that played. An episode with one reward for all is given as it is."""
    if not episode.role_rewards:
        return [episode]
    return [_of_role(episode, role) for role in played_roles(episode)]


def _of_role(episode: Trajectory, role: str) -> Trajectory:
    sequences = [one for one in episode.trained_sequences if one.role == role]
    asked = [message.content for message in sequences[0].messages if message.role == "user"]
    own = replace(
        with_sequences(episode, sequences),
        # What this role was asked, which may be another role's words and need not hold the task.
        question="\n\n".join(asked) or episode.question,
        actions=tuple(action for action in episode.actions if action.role == role),
        turn_rewards=(),
        reward=episode.role_rewards[role],
        reward_parts=episode.role_parts[role],
        role_rewards={},
        role_parts={},
    )
    assert own.reward_parts is not None
    return own if own.reward_parts.is_environments else with_reward_parts(own)


def from_roles(episode: Trajectory, changed: Sequence[Trajectory]) -> Trajectory:
    """The episode with the rewards and notes of `changed`, which came of `by_role`.

    If any role was masked, so is the whole episode.
    """
    if not episode.role_rewards:
        return _with_shared_reward_shown(changed[0])
    if not changed:
        return episode
    rewards, parts = dict(episode.role_rewards), dict(episode.role_parts)
    metrics, notes = dict(episode.metrics), dict(episode.notes)
    for own in changed:
        assert own.reward is not None and own.reward_parts is not None
        rewards[own.role], parts[own.role] = own.reward, own.reward_parts
        figures = {name: value for name, value in own.metrics.items() if name.startswith(_OF_ONE_ROLE)}
        metrics |= {f"{own.role}/{name}": value for name, value in (figures | {"reward": own.reward}).items()}
        notes |= {f"{own.role}/{name}": note for name, note in own.notes.items() if name not in episode.notes}
    whole = replace(
        episode,
        reward=fmean(rewards.values()),
        role_rewards=rewards,
        role_parts=parts,
        metrics=metrics,
        notes=notes,
    )
    if any(own.left_out for own in changed):
        whole = replace(whole.masked(), left_out=True)
    scores = [own.score for own in parts.values() if own.score is not None]
    return with_reward_parts(
        whole,
        score=fmean(scores) if scores else None,
        scorer_weight=max(own.scorer_weight for own in parts.values()),
        scorer_overlong=any(own.scorer_overlong for own in parts.values()),
        shaped=any(own.shaped for own in parts.values()),
        masked_by_group=any(own.masked_by_group for own in parts.values()),
    )
