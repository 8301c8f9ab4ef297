"""Advantages over graded episodes: `rollgym_grpo`, and any other estimator on the rows that are trained."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from rollgym.trainers.outcome import group_advantages

ESTIMATOR = "rollgym_grpo"
#: These read the mask themselves.
_MASKING = (ESTIMATOR, "gae", "reinforce_plus_plus")


def grpo(token_level_rewards: Any, response_mask: Any, index: Any, config: Any = None, **_: Any) -> Any:
    """The estimator as verl calls it, for batches in which each row is an episode."""
    scores = token_level_rewards.sum(-1).tolist()
    episodes = [[row] for row in range(len(scores))]
    advantages = _by_episode(episodes, scores, response_mask, index, config).to(token_level_rewards)
    return advantages, advantages


def grpo_over_sequences(data: Any, keys: Sequence[str], roles: Sequence[str], config: Any) -> Any:
    """Add the advantages to a V1 batch, in which an episode has a row for each of its sequences.

    Every row holds its role's whole reward, but only its own part of any KL penalty. Each role of an episode
    is compared with the same role in its group.
    """
    rows_of: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for row, (key, role) in enumerate(zip(keys, roles, strict=True)):
        rows_of[episode_of(key), role].append(row)
    batch = data.batch
    rewards = batch["token_level_rewards"]
    penalties = (rewards - batch.get("token_level_scores", rewards)).sum(-1).tolist()
    totals = rewards.sum(-1).tolist()
    episodes = list(rows_of.values())
    scores = [totals[first] + sum(penalties[row] for row in rest) for first, *rest in episodes]
    groups = list(zip(data.non_tensor_batch["uid"], roles, strict=True))
    advantages = _by_episode(episodes, scores, batch["response_mask"], groups, config)
    batch["advantages"] = batch["returns"] = advantages.to(rewards)
    return data


def over_trained_rows(compute: Any, data: Any, adv_estimator: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps verl's `compute_advantage`, so that the estimator never sees a failed or masked episode.

    Nor does it see the only one left of a group, to which verl would give a baseline of 0.
    """
    trained, groups = data.batch["response_mask"].any(-1).cpu().numpy(), data.non_tensor_batch["uid"]
    if adv_estimator in _MASKING or trained.all():
        return compute(data, adv_estimator, *args, **kwargs)
    sizes, left = Counter(groups), Counter(groups[trained])
    rows = [row for row, group in enumerate(groups) if trained[row] and left[group] >= min(2, sizes[group])]
    kept = compute(data.select_idxs(rows), adv_estimator, *args, **kwargs) if rows else None
    for name in ("advantages", "returns"):
        values = torch.zeros_like(data.batch["token_level_rewards"])
        if kept is not None:
            values[rows] = kept.batch[name].to(values)
        data.batch[name] = values
    return data


def episode_of(key: str) -> str:
    """V1 keeps a row under the key `{group}_{sample}_{sequence}`."""
    return key.rsplit("_", 1)[0]


def _by_episode(episodes: list[list[int]], scores: list[float], mask: Any, groups: Any, config: Any) -> Any:
    """Each token's advantage. An episode with no token to train stays out of its group's baseline."""
    trained = mask.any(-1).tolist()
    rewards = [
        score if any(trained[row] for row in rows) else None
        for rows, score in zip(episodes, scores, strict=True)
    ]
    scale = config is None or config.get("norm_adv_by_std_in_grpo", True)
    advantages = group_advantages(rewards, [groups[rows[0]] for rows in episodes], scale=scale)
    of_rows = torch.zeros(len(mask), device=mask.device)
    for rows, advantage in zip(episodes, advantages, strict=True):
        of_rows[rows] = advantage
    return of_rows[:, None] * mask
