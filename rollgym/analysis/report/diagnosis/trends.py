"""Whether something moved over training. Tasks are the unit, since a task's episodes move together."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from math import hypot, sqrt
from statistics import fmean
from typing import NamedTuple

from rollgym.analysis.report.statistics import graded, grouped, groups_of
from rollgym.analysis.report.summaries import EpisodeSummary

Measure = Callable[[EpisodeSummary], float | None]
# How far a change must stand out. Several things are tested on every run, so 2 would raise false alarms.
_STANDARD_ERRORS = 3.0
_FEWEST_UNITS = 5
# Fewer tasks say too little of their own spread, so each group counts by itself.
_FEWEST_TASKS = 10


class Period(NamedTuple):
    first: int
    last: int
    #: The mean of each task, or of each group.
    values: dict[object, float]

    @property
    def mean(self) -> float:
        return fmean(self.values.values())

    def __str__(self) -> str:
        steps = f"step {self.last}" if self.first == self.last else f"steps {self.first} to {self.last}"
        return f"{self.mean:.3f} at {steps}"


class Shift(NamedTuple):
    before: Period
    after: Period

    @property
    def change(self) -> float:
        return self.after.mean - self.before.mean

    @property
    def error(self) -> float:
        """The change's standard error. A task in both periods is paired with itself, as in validation."""
        residuals: defaultdict[object, float] = defaultdict(float)
        for sign, period in ((-1, self.before), (1, self.after)):
            mean, count = period.mean, len(period.values)
            for unit, value in period.values.items():
                residuals[unit] += sign * (value - mean) / sqrt(count * (count - 1))
        return hypot(*residuals.values())

    def __str__(self) -> str:
        return f"from {self.before} to {self.after}"


def by_step(episodes: Iterable[EpisodeSummary], measure: Measure) -> dict[int, list[float]]:
    """Each step's group means, in the order of steps."""
    steps: dict[int, list[float]] = {}
    for group in groups_of(graded(episodes)):
        values = [value for value in map(measure, group) if value is not None]
        if values and (step := group[0].step) is not None:
            steps.setdefault(step, []).append(sum(values) / len(values))
    return dict(sorted(steps.items()))


def clear_shift(episodes: Iterable[EpisodeSummary], measure: Measure, direction: int) -> Shift | None:
    """The last third of the steps against an earlier third, if it lies clearly that way: 1 up, -1 down."""
    measured = [episode for episode in graded(episodes) if measure(episode) is not None]
    by_task = len({episode.task for episode in measured}) >= _FEWEST_TASKS
    periods = [_period(some, measure, by_task) for some in thirds(measured)]
    if len(periods) < 2 or len(periods[-1].values) < _FEWEST_UNITS:
        return None
    shifts = [Shift(period, periods[-1]) for period in periods[:-1] if len(period.values) >= _FEWEST_UNITS]
    # The small margin is for rounding, where nothing varies.
    clear = [shift for shift in shifts if direction * shift.change > _STANDARD_ERRORS * shift.error + 1e-9]
    return max(clear, key=lambda shift: abs(shift.change), default=None)


def thirds(episodes: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    """Split the episodes into three stretches of steps, or into single steps if there are fewer."""
    steps = [some for _, some in sorted(grouped(episodes, lambda episode: episode.step or 0).items())]
    count = min(3, len(steps))
    parts = []
    for number in range(count):
        start, end = len(steps) * number // count, len(steps) * (number + 1) // count
        parts.append(list(chain.from_iterable(steps[start:end])))
    return parts


def _period(episodes: list[EpisodeSummary], measure: Measure, by_task: bool) -> Period:
    units = grouped(episodes, lambda episode: episode.task if by_task else episode.group_key)
    values: dict[object, float] = {
        unit: fmean([measure(e) or 0 for e in some]) for unit, some in units.items()
    }
    return Period(episodes[0].step or 0, episodes[-1].step or 0, values)
