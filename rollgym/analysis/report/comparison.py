"""How a run differs from another, task by task."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from rollgym.analysis.figures import Estimate, estimate
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.statistics import (
    Mean,
    Statistic,
    at_last_step,
    by_task,
    graded,
    interleaved,
    mean_of_ranges,
    sections,
)
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.ranges import Range
from rollgym.core.task import shortened
from rollgym.errors import InputError
from rollgym.runs.changes import changes

Direction = Literal["fell", "rose"]
#: Losses first, since they are what a reader looks for.
DIRECTIONS: tuple[Direction, ...] = ("fell", "rose")
_ROUNDING = 1e-9
_SETTING_CHARACTERS = 300


class TaskChange(NamedTuple):
    source: str
    task_id: str
    before: float
    after: float
    split: str | None = None

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def direction(self) -> Direction:
        return "rose" if self.difference > 0 else "fell"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.split or "", self.source, self.task_id

    @property
    def label(self) -> str:
        name = f"{self.source}/{self.task_id}"
        return f"{name} ({self.split})" if self.split else name


class RunComparison(NamedTuple):
    """A run against the first, on the tasks that both have graded. Its dicts go by section."""

    run: str
    tasks: dict[str, int]
    differences: dict[str, Estimate]
    #: The largest first.
    changed: list[TaskChange]
    fell: dict[str, int]
    rose: dict[str, int]
    #: What each difference could be, over the tasks that both runs played. Only where episodes failed.
    ranges: dict[str, Range]
    #: Each setting, file or piece of code in which the runs differ. None if one has no settings on record.
    settings: list[str] | None
    #: The differences in the environment's own reward, where a scorer or a shape changed the compared one.
    env_differences: dict[str, Estimate]

    @property
    def setup(self) -> list[str]:
        """What the reader must know of the two runs before the differences mean anything."""
        if self.settings is None:
            return ["verl's dumps hold no settings, so those cannot be compared."]
        if not self.settings:
            return [f"{self.run} has the same settings as the first run."]
        lines = [f"In {self.run}, {change}." for change in self.settings]
        if self.env_differences:
            lines.append("A scorer or a shape has a part in the reward. `env_reward` compares without it.")
        return lines

    def tasks_that(self, direction: Direction) -> list[TaskChange]:
        """The changes one way, the largest first. The sources take turns, so that none hides another."""
        changes = (change for change in self.changed if change.direction == direction)
        return interleaved(changes, lambda change: (change.split, change.source))


def compare(first: LoadedRun, other: LoadedRun, metric: Statistic) -> RunComparison:
    """In a training run, each task counts as it was at the last step that graded it."""
    _check_same_questions(first, other)
    theirs = sections(graded(other.episodes))
    ranges = dict(_ranges(first, other, metric))
    found = RunComparison(other.name, {}, {}, [], {}, {}, ranges, _settings_that_differ(first, other), {})
    is_shaped = first.is_shaped or other.is_shaped
    changed: set[TaskChange] = set()  # a task is in its source's section, and in that of all sources
    for name, ours in sections(graded(first.episodes)).items():
        if pairs := _pairs(ours, theirs.get(name, ()), metric):
            moved = [pair for pair in pairs if abs(pair.difference) > _ROUNDING]
            found.tasks[name] = len(pairs)
            found.differences[name] = estimate([pair.difference for pair in pairs])
            found.fell[name] = sum(pair.direction == "fell" for pair in moved)
            found.rose[name] = len(moved) - found.fell[name]
            changed.update(moved)
            if is_shaped and isinstance(metric, Mean) and metric.name == "reward":
                own = _pairs(ours, theirs[name], metric._replace(name="env_reward"))
                found.env_differences[name] = estimate([pair.difference for pair in own])
    found.changed.extend(sorted(changed, key=lambda pair: (-abs(pair.difference), pair.key)))
    return found


def _settings_that_differ(first: LoadedRun, other: LoadedRun) -> list[str] | None:
    if first.description is None or other.description is None:
        return None
    found = [change.text for change in changes(first.description, other.description)]
    before, after = first.description.precision, other.description.precision
    if before and after and before != after:
        found.append(f"the precision was {before} and is now {after}")
    return [shortened(change, _SETTING_CHARACTERS) for change in found]


def _pairs(
    ours: Sequence[EpisodeSummary], theirs: Iterable[EpisodeSummary], metric: Statistic
) -> list[TaskChange]:
    before = metric.means(map(at_last_step, by_task(ours)))
    after = metric.means(map(at_last_step, by_task(theirs)))
    return [TaskChange(*task, before[task], after[task], ours[0].split) for task in before if task in after]


def _ranges(first: LoadedRun, other: LoadedRun, metric: Statistic) -> Iterator[tuple[str, Range]]:
    if all(episode.reward is not None for run in (first, other) for episode in run.episodes):
        return
    theirs = sections(other.episodes)
    for name, ours in sections(first.episodes).items():
        before, after = (
            metric.ranges(map(at_last_step, by_task(some))) for some in (ours, theirs.get(name, []))
        )
        gains = [
            Range(after[task].low - was.high, after[task].high - was.low)
            for task, was in before.items()
            if task in after
        ]
        if any(gain.low < gain.high for gain in gains):
            yield name, mean_of_ranges(gains)


def _check_same_questions(first: LoadedRun, other: LoadedRun) -> None:
    asked = {(episode.split, episode.task): episode.question for episode in first.episodes}
    for episode in other.episodes:
        question = asked.get((episode.split, episode.task))
        if None not in (question, episode.question) and question != episode.question:
            raise InputError(
                f"{episode.source}/{episode.task_id} is another question in {other.name} than in "
                f"{first.name}, so the runs cannot be paired; report them one at a time"
            )
