"""Figures for reports: means over tasks with their intervals, and how `--json` prints them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 2000
# With more tasks the mean is normal to the eye, and resampling takes seconds.
_MOST_RESAMPLED = 2000


class Estimate(NamedTuple):
    """A mean and its 95% interval, which one task cannot give."""

    mean: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.mean:.3f}"
        return f"{self.mean:.3f} [{self.low:.3f}, {self.high:.3f}]"


def doublings(size: int) -> list[int]:
    """The sample counts to report for groups of `size`: 1, 2, 4 and so on, and `size` itself."""
    powers = {2**power for power in range(size.bit_length())}
    return sorted(powers | {size}) if size else []


def estimate(by_task: Sequence[float]) -> Estimate:
    values = np.sort(np.asarray(by_task, dtype=float))  # so that the order of episodes changes nothing
    mean = float(values.mean())
    if len(values) < 2:
        return Estimate(mean)
    if len(values) > _MOST_RESAMPLED:
        half = 1.96 * float(values.std(ddof=1)) / len(values) ** 0.5
        return Estimate(mean, mean - half, mean + half)
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)), dtype=np.int16)
    low, high = np.percentile(values[draws].mean(1), [2.5, 97.5]).tolist()
    return Estimate(mean, low, high)


def json_form(value: Any) -> Any:
    """Turn named tuples into dicts, at any depth, so that JSON keeps their fields' names."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: json_form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_form(item) for item in value]
    return value
