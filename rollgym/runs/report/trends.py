"""Whether something moved over training. Groups are the unit, since a group's episodes move together."""

from collections.abc import Callable, Iterable
from math import inf, sqrt
from statistics import fmean, variance
from typing import NamedTuple

from rollgym.runs.report.reading import Brief
from rollgym.runs.report.statistics import graded, grouped

Measure = Callable[[Brief], float | None]
# Standard errors. Several things are tried on every run, so 2 would often cry wolf.
_CLEAR = 3.0
_FEWEST_GROUPS = 5


class Period(NamedTuple):
    first: int
    last: int
    values: list[float]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    def __str__(self) -> str:
        steps = f"step {self.last}" if self.first == self.last else f"steps {self.first} to {self.last}"
        return f"{self.mean:.3f} at {steps}"


class Shift(NamedTuple):
    before: Period
    after: Period

    def __str__(self) -> str:
        return f"from {self.before} to {self.after}"


def by_step(episodes: Iterable[Brief], measure: Measure) -> dict[int, list[float]]:
    """Each step's group means, in the order of steps."""
    steps: dict[int, list[float]] = {}
    for group in grouped(graded(episodes), lambda episode: episode.siblings).values():
        values = [value for value in map(measure, group) if value is not None]
        if values and (step := group[0].step) is not None:
            steps.setdefault(step, []).append(sum(values) / len(values))
    return dict(sorted(steps.items()))


def clear_shift(episodes: Iterable[Brief], measure: Measure, direction: int) -> Shift | None:
    """The last third of the steps against an earlier third, if it lies clearly that way: 1 up, -1 down."""
    steps = by_step(episodes, measure)
    order, parts = list(steps), min(3, len(steps))
    thirds = [order[len(order) * n // parts : len(order) * (n + 1) // parts] for n in range(parts)]
    periods = [
        Period(some[0], some[-1], [value for step in some for value in steps[step]]) for some in thirds
    ]
    if len(periods) < 2 or len(periods[-1].values) < _FEWEST_GROUPS:
        return None
    shifts = [Shift(period, periods[-1]) for period in periods[:-1] if len(period.values) >= _FEWEST_GROUPS]
    clear = [shift for shift in shifts if direction * _standard_errors(shift) > _CLEAR]
    return max(clear, key=lambda shift: abs(shift.after.mean - shift.before.mean), default=None)


def _standard_errors(shift: Shift) -> float:
    error = sqrt(sum(variance(period.values) / len(period.values) for period in shift))
    change = shift.after.mean - shift.before.mean
    return change / error if error else change and change * inf
