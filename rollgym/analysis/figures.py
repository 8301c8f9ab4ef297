"""Figures for reports: means over tasks with their intervals, and how `--json` prints them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    return estimate_of_sources([by_task])


def estimate_of_sources(sources: Sequence[Sequence[float]]) -> Estimate:
    """The plain mean of the sources' means. Each source's tasks are resampled among themselves."""
    # Sorted, so that the order of episodes changes nothing.
    columns = [np.sort(np.asarray(by_task, dtype=float)) for by_task in sources]
    mean = float(np.mean([values.mean() for values in columns]))
    sizes = list(map(len, columns))
    if min(sizes) < 2:
        return Estimate(mean)
    if min(sizes) > _MOST_RESAMPLED:
        half = 1.96 * math.hypot(*map(_standard_error, columns)) / len(columns)
        return Estimate(mean, mean - half, mean + half)
    draws = np.random.default_rng(0)
    means = np.mean([_resampled_means(values, draws) for values in columns], axis=0)
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return Estimate(mean, low, high)


def _standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def _resampled_means(values: NDArray[np.float64], draws: np.random.Generator) -> NDArray[np.float64]:
    if len(values) > _MOST_RESAMPLED:
        return draws.normal(values.mean(), _standard_error(values), _RESAMPLES)
    picked = values[draws.integers(len(values), size=(_RESAMPLES, len(values)), dtype=np.int16)]
    return np.asarray(picked.mean(1))


def json_form(value: Any) -> Any:
    """Turn named tuples into dicts, at any depth, so that JSON keeps their fields' names."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: json_form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_form(item) for item in value]
    return value
