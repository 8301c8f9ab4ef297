"""Baselines and logs that count each episode once, and leave out those that failed or were masked."""

import logging
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rollgym.errors import InputError
from rollgym.trainers.outcome import group_advantages, step_metrics
from rollgym.trainers.slime.samples import (
    KEY,
    awaits_group,
    is_failed,
    is_later_sequence,
    is_left_out,
    role_of,
)
from rollgym.trainers.step_time import BottleneckLog

log = logging.getLogger(__name__)
_SCALED = ("grpo", "gspo", "cispo")
# slime gives its hooks no object that lasts from step to step.
_bottlenecks = BottleneckLog()


def normalize_rewards(args: Any, samples: Sequence[Any]) -> tuple[list[float], list[float]]:
    """Normalise each group's rewards by slime's own rule, applied to episodes and not to samples.

    Give it as `--custom-reward-post-process-path`. It follows `--advantage-estimator` and slime's flags for
    normalisation, and leaves failed and masked episodes out of the baseline.

    Returns each sample's reward and its advantage, which the samples of one role in one episode share.
    """
    episode_of = [
        (*_episode_key(sample, position), role_of(sample)) for position, sample in enumerate(samples)
    ]
    episodes = dict(zip(episode_of, samples, strict=True))
    rewards = [_trained_reward(sample, args) for sample in episodes.values()]
    raw, advantages = _filled(rewards), [reward or 0.0 for reward in rewards]
    if _uses_baseline(args):
        scale = args.advantage_estimator in _SCALED and args.grpo_std_normalization
        groups = [(sample.group_index, role_of(sample)) for sample in episodes.values()]
        advantages = group_advantages(rewards, groups, scale=scale)
    place = {key: at for at, key in enumerate(episodes)}
    return [raw[place[key]] for key in episode_of], [advantages[place[key]] for key in episode_of]


def _uses_baseline(args: Any) -> bool:
    has_groups = args.advantage_estimator in (*_SCALED, "reinforce_plus_plus_baseline")
    return has_groups and bool(args.rewards_normalization)


def log_rollout(rollout_id: int, args: Any, samples: Sequence[Any], metrics: Any, seconds: float) -> bool:
    """Add rollgym's metrics to a step's log. Give it as `--custom-rollout-log-function-path`.

    It returns False, so that slime goes on to log as usual.
    """
    for sample in samples:
        sample.get_reward_value(args)  # raises an error that the fully asynchronous rollout could not
    episodes = _episodes(samples)
    _bottlenecks.note(episodes)
    ours = {f"rollout/{name}": value for name, value in step_metrics(episodes).items()}
    if metrics is None:  # as from the fully asynchronous rollout
        _log(args, rollout_id, ours, "rollout/step")
    else:
        metrics.update(ours)
    return False


def log_eval(rollout_id: int, args: Any, data: dict[str, Any], metrics: Any) -> bool:
    """Log the metrics of each evaluation set, and of each source in a set that has several.

    Give it as `--custom-eval-rollout-log-function-path`. They go under `eval/NAME/rollgym/` and
    `eval/NAME/SOURCE/rollgym/`. slime's own `eval/NAME` then leaves failed episodes out too, and is NaN if
    all failed. A masked episode counts with its reward.
    """
    ours: dict[str, float] = {}
    for name, results in data.items():
        samples = results["samples"]
        pairs = zip(results["rewards"], samples, strict=True)
        # A masked episode counts here, or a model would score higher for being cut off.
        results["rewards"] = _filled([None if is_failed(sample) else reward for reward, sample in pairs])
        for prefix, part in _with_sources(name, samples).items():
            ours |= {f"eval/{prefix}/{key}": value for key, value in step_metrics(_episodes(part)).items()}
    _log(args, rollout_id, ours, "eval/step")  # slime's own evaluation passes no dictionary to add to
    return False


def _episode_key(sample: Any, position: int) -> tuple[str, int]:
    rollout_id = getattr(sample, "rollout_id", None)
    return ("alone", position) if rollout_id is None else ("rollout", rollout_id)


def _trained_reward(sample: Any, args: Any) -> float | None:
    reward = sample.get_reward_value(args)  # first, since it may raise an error of the rollout's
    if awaits_group(sample):
        raise InputError(
            f"group {sample.group_index} has not been through its group shape, which needs all "
            "--n-samples-per-prompt samples of a group to be played in one process"
        )
    return None if is_left_out(sample) else float(reward)


def _filled(rewards: Sequence[float | None]) -> list[float]:
    """An episode that is left out gets the others' mean, which leaves the mean that slime logs as it is."""
    mean = fmean([reward for reward in rewards if reward is not None] or [math.nan])
    return [mean if reward is None else reward for reward in rewards]


def _with_sources(name: str, samples: Sequence[Any]) -> dict[str, Sequence[Any]]:
    by_source: dict[str, list[Any]] = {}
    for sample in samples:
        if KEY in sample.metadata:
            by_source.setdefault(f"{name}/{sample.metadata[KEY]['source']}", []).append(sample)
    return {name: samples, **by_source} if len(by_source) > 1 else {name: samples}


def _episodes(samples: Sequence[Any]) -> list[dict[str, Any]]:
    """The statistics of each episode, once."""
    firsts = [sample for sample in samples if KEY in sample.metadata and not is_later_sequence(sample)]
    return [sample.metadata[KEY] for sample in firsts]


def _log(args: Any, rollout_id: int, metrics: Mapping[str, float], step_key: str) -> None:
    from slime.observability import logging_utils
    from slime.observability.metric_utils import compute_rollout_step

    log.info("%s %d: %s", step_key, rollout_id, metrics)
    logging_utils.log(args, {**metrics, step_key: compute_rollout_step(args, rollout_id)}, step_key=step_key)
