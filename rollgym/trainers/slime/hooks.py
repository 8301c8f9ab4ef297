"""Keeps failed episodes out of slime's baselines and means, and adds our metrics to its log."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rollgym.trainers.outcome import group_advantages, step_metrics
from rollgym.trainers.slime.samples import KEY

_SCALED = ("grpo", "gspo", "cispo")


def normalize_rewards(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """For `--custom-reward-post-process-path`: slime's own rule, over the episodes that did not fail."""
    rewards = [None if _failed(sample) else float(sample.get_reward_value(args)) for sample in samples]
    raw = _filled(rewards)
    if (
        args.advantage_estimator not in (*_SCALED, "reinforce_plus_plus_baseline")
        or not args.rewards_normalization
    ):
        return raw, raw
    scale = args.advantage_estimator in _SCALED and args.grpo_std_normalization
    return raw, group_advantages(rewards, (sample.group_index for sample in samples), scale=scale)


def log_rollout(rollout_id: int, args: Any, samples: Sequence[Any], metrics: Any, seconds: float) -> bool:
    """For `--custom-rollout-log-function-path`. False lets slime log as usual, with ours added."""
    if metrics is not None:
        metrics.update({f"rollout/{name}": value for name, value in _metrics(samples).items()})
    return False


def log_eval(rollout_id: int, args: Any, data: dict[str, Any], metrics: Any) -> bool:
    """For `--custom-eval-rollout-log-function-path`."""
    from slime.observability import logging_utils
    from slime.observability.metric_utils import compute_rollout_step

    ours: dict[str, float] = {}
    for name, results in data.items():
        pairs = zip(results["rewards"], results["samples"], strict=True)
        results["rewards"] = _filled([None if _failed(sample) else reward for reward, sample in pairs])
        ours |= {f"eval/{name}/{key}": value for key, value in _metrics(results["samples"]).items()}
    # slime's own evaluation passes no dictionary to add to.
    logging_utils.log(
        args, ours | {"eval/step": compute_rollout_step(args, rollout_id)}, step_key="eval/step"
    )
    return False


def _failed(sample: Any) -> bool:
    return bool(sample.status.value == "failed")


def _filled(rewards: Sequence[float | None]) -> list[float]:
    """A failed episode gets the others' mean, which leaves the mean that slime logs as it is."""
    mean = fmean([reward for reward in rewards if reward is not None] or [0.0])
    return [mean if reward is None else reward for reward in rewards]


def _metrics(samples: Sequence[Any]) -> dict[str, float]:
    return step_metrics([sample.metadata[KEY] for sample in samples if KEY in sample.metadata])
