"""Hands TRL the rewards that the rollout function has already got."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollgym.trainers.outcome import step_metrics


def reward_func(
    rollgym: Sequence[Mapping[str, Any]], log_metric: Callable[[str, float], None], **_: Any
) -> list[float | None]:
    """The rewards to train on. TRL leaves a None, for a failed or masked episode, out of the baseline."""
    from accelerate.utils import gather_object

    # Over all processes, since a group may span them and they must all log the same names.
    for name, value in step_metrics(gather_object(list(rollgym))).items():
        log_metric(name, value)
    return [None if episode.get("left_out") else episode["reward"] for episode in rollgym]
