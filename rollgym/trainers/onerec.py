"""A drop-in for the reward function of OpenOneRec's verl recipe."""

from collections.abc import Mapping
from typing import Any

from rollgym.envs.recsys.reward import ONEREC_NAMES
from rollgym.trainers import verl

__all__ = ["compute_score"]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, float]:
    """Grade a response in place of OpenOneRec's own reward function, and return the same six values.

    `options`, which verl takes from `reward_kwargs`, are those of `recsys`, and start from its `openonerec`
    preset. A ground truth without a SID raises an error, where OpenOneRec's function gives 0.
    """
    options = {"preset": "openonerec", **options}
    scores = verl.compute_score(data_source, solution_str, ground_truth, None, env="recsys", **options)
    return {name: scores[name] for name in ("score", *ONEREC_NAMES)}
