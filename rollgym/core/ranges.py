"""The range that a mean reward could have, had the failed episodes been graded. Their reward is None."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple


class Range(NamedTuple):
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.3f} to {self.high:.3f}"


def reward_bounds(rewards: Iterable[float | None]) -> Range:
    """What a failed episode is assumed to be able to earn: 0 to 1, widened to hold every reward seen."""
    seen = [0.0, 1.0, *(reward for reward in rewards if reward is not None)]
    return Range(min(seen), max(seen))


def range_assumes(bounds: Range) -> str:
    """The sentence that goes with a range wherever one is shown."""
    low, high = bounds
    return f"The range assumes that a failed episode could have earned from {low:g} to {high:g}."


def mean_range(rewards: Sequence[float | None], bounds: Range | None = None) -> Range:
    """The mean if every failed episode had earned the lower bound, and if each had earned the upper.

    `[1, None, None]` gives 0.333 to 1. The bounds default to `reward_bounds(rewards)`.
    """
    low, high = bounds or reward_bounds(rewards)
    return Range(
        fmean(low if reward is None else reward for reward in rewards),
        fmean(high if reward is None else reward for reward in rewards),
    )
