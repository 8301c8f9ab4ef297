"""A run's figures for each source. Tasks are the unit throughout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import zip_longest
from math import comb
from statistics import fmean
from typing import NamedTuple, TypeVar

from rollgym.analysis.figures import Estimate, doublings, estimate
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.ranges import Range, mean_range, reward_bounds
from rollgym.core.task import TaskKey
from rollgym.envs.code.grader import VERDICTS

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
ALL = "all"


class Noted(NamedTuple):
    """A mean, with a few words on what it covers."""

    mean: Estimate | None
    note: str

    def __str__(self) -> str:
        return f"{self.mean or 'none'} {self.note}"


Cell = Estimate | Noted | float | None


def noted(mean: Estimate | None, covers: str | None, possible: Range | None) -> Cell:
    """A mean, with the tasks that it covers and the range that failed episodes leave it, if any."""
    notes = [covers, possible and f"(could be {possible})"]
    return Noted(mean, " ".join(filter(None, notes))) if any(notes) else mean


class Figures(NamedTuple):
    #: Tasks, episodes, statuses and verdicts.
    counts: dict[str, int]
    #: The reward, pass@k and the metrics, over graded episodes only.
    means: dict[str, Estimate]
    usage: dict[str, float]
    #: How many tasks each mean rests on. A metric may be one source's only.
    tasks: dict[str, int]
    #: What each mean could be, had the failed episodes been graded. Empty if none failed.
    ranges: dict[str, Range]

    def cell(self, name: str, out_of: int) -> Cell:
        """One mean, with a note if it rests on fewer tasks than `out_of`."""
        covers = None
        if name in self.means and self.tasks[name] < out_of:
            covers = f"on {self.tasks[name]:,} of {self.counts['tasks']:,} tasks"
        return noted(self.means.get(name), covers, self.ranges.get(name))

    def cells(self) -> dict[str, Cell]:
        """All the figures by name. A mean that has the name of a count is marked as a share."""
        cells: dict[str, Cell] = dict(self.counts)
        for name in self.means or ["reward"]:
            # The reward's note stands for every mean that covers the same tasks.
            out_of = self.counts["tasks"] if name == "reward" else self.tasks["reward"]
            cells[f"{name} (share)" if name in self.counts else name] = self.cell(name, out_of)
        return cells | self.usage


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: defaultdict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def interleaved(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """The first item of each key, then the second of each, and so on. So a short list leaves no key out."""
    rounds = zip_longest(*grouped(items, key).values())
    return [item for one_of_each in rounds for item in one_of_each if item is not None]


def at_last_step(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    """Those of the latest training step, or all of them if they have no steps."""
    last = max((episode.step for episode in episodes if episode.step is not None), default=None)
    return [episode for episode in episodes if episode.step == last]


def graded(episodes: Iterable[EpisodeSummary]) -> list[EpisodeSummary]:
    return [episode for episode in episodes if episode.reward is not None]


def value_of(episode: EpisodeSummary, metric: str) -> float | None:
    if metric == "reward":
        return episode.reward
    if metric == "env_reward":  # so that a shaped run can be compared with a plain one
        return episode.metrics.get(metric, episode.reward)
    return episode.metrics.get(metric)


def sections(episodes: Iterable[EpisodeSummary]) -> dict[str, list[EpisodeSummary]]:
    """Each source, then all of them where there are several. Training and validation are never mixed."""
    found = {}
    for split, some in sorted(grouped(episodes, lambda episode: episode.split or "").items()):
        sources = sorted(grouped(some, lambda episode: episode.source).items())
        if len(sources) > 1:
            # A source may itself be called "all".
            sources.append((f"({ALL})" if ALL in dict(sources) else ALL, some))
        for name, members in sources:
            found[f"{split}: {name}" if split else name] = members
    return found


def bounds_of(episodes: Sequence[EpisodeSummary]) -> dict[str, Range]:
    """For the reward and each metric, the least and the most that a failed episode is assumed to reach."""
    names = dict.fromkeys(["reward", *(name for episode in episodes for name in episode.metrics)])
    return {name: reward_bounds(value_of(episode, name) for episode in episodes) for name in names}


def task_ranges(tasks: Iterable[list[EpisodeSummary]], metric: str, bounds: Range) -> dict[TaskKey, Range]:
    """What each task's mean could be. A source whose graded episodes all lack the metric is left out."""
    tasks = list(tasks)
    scored = graded(episode for episodes in tasks for episode in episodes)
    lacking = {e.source for e in scored} - {e.source for e in scored if value_of(e, metric) is not None}
    ranges = {}
    for episodes in tasks:
        values = [
            value_of(e, metric) for e in episodes if e.reward is None or value_of(e, metric) is not None
        ]
        if values and episodes[0].source not in lacking:
            ranges[episodes[0].task] = mean_range(values, bounds)
    return ranges


def mean_of_ranges(ranges: Iterable[Range]) -> Range:
    return Range(*map(fmean, zip(*ranges, strict=True)))


def ranges_of(
    episodes: Sequence[EpisodeSummary], names: Iterable[str], bounds: Mapping[str, Range]
) -> dict[str, Range]:
    """What the means of the reward and of some metrics could be, where failed episodes leave that open."""
    if len(graded(episodes)) == len(episodes):
        return {}
    tasks = by_task(episodes)
    ranges = {
        name: mean_of_ranges(task_ranges(tasks, name, bounds[name]).values()) for name in ("reward", *names)
    }
    return _open(ranges)


class PassRate(NamedTuple):
    """pass@k, where an episode passes if the environment's own reward is at least `passing`."""

    k: int
    passing: float

    @property
    def name(self) -> str:
        return f"pass@{self.k}"

    def means(self, tasks: Iterable[list[EpisodeSummary]]) -> dict[TaskKey, float]:
        """Each task's, over its graded episodes."""
        return self._rates(map(graded, tasks), failure_passes=False)

    def ranges(self, tasks: Iterable[list[EpisodeSummary]]) -> dict[TaskKey, Range]:
        """What each task's could be, if its failed episodes had been graded."""
        tasks = list(tasks)
        worst, best = (self._rates(tasks, failure_passes=passes) for passes in (False, True))
        return {task: Range(least, best[task]) for task, least in worst.items()}

    def _rates(self, tasks: Iterable[list[EpisodeSummary]], *, failure_passes: bool) -> dict[TaskKey, float]:
        def passed(episode: EpisodeSummary) -> bool:
            reward = episode.reward if episode.env_reward is None else episode.env_reward
            return failure_passes if reward is None else reward >= self.passing

        rates = {}
        for episodes in tasks:
            groups = (group for group in groups_of(episodes) if len(group) >= self.k)
            if chances := [pass_at(self.k, len(group), sum(map(passed, group))) for group in groups]:
                rates[episodes[0].task] = sum(chances) / len(chances)
        return rates


class Mean(NamedTuple):
    """The mean of the reward or of a metric. `bounds` are what a failed episode could have reached."""

    name: str
    bounds: Range

    def means(self, tasks: Iterable[list[EpisodeSummary]]) -> dict[TaskKey, float]:
        return task_means(tasks, self.name)

    def ranges(self, tasks: Iterable[list[EpisodeSummary]]) -> dict[TaskKey, Range]:
        return task_ranges(tasks, self.name, self.bounds)


#: What a report tabulates and compares.
Statistic = Mean | PassRate


def figures(
    episodes: Sequence[EpisodeSummary],
    passing: float,
    bounds: Mapping[str, Range],
    wanted: Statistic | None = None,
) -> Figures:
    """`wanted` may be a pass@k for another k than the usual ones."""
    scored = graded(episodes)
    counts = {"tasks": len({episode.task for episode in episodes}), "episodes": len(episodes)}
    statuses = Counter(episode.status for episode in episodes)
    counts |= {status: statuses[status] for status in ("completed", "truncated", "failed")}
    counts |= Counter(f"truncated by {e.reason}" for e in episodes if e.status == "truncated" and e.reason)
    if masked := sum(episode.masked for episode in episodes):
        counts["masked"] = masked
    names = list(dict.fromkeys(name for episode in scored for name in episode.metrics))
    if set(VERDICTS) <= set(names):
        counts |= {verdict: sum(bool(e.metrics.get(verdict)) for e in scored) for verdict in VERDICTS}
    tasks = by_task(scored)
    rates = _pass_rates(scored, passing, wanted)
    statistics: list[Statistic] = [Mean(name, bounds[name]) for name in ("reward", *names)]
    statistics[1:1] = rates
    columns = {statistic.name: list(statistic.means(tasks).values()) for statistic in statistics}
    ranges = ranges_of(episodes, names, bounds)
    if len(scored) < len(episodes):
        possible = {rate.name: rate.ranges(by_task(episodes)).values() for rate in rates}
        ranges |= _open({name: mean_of_ranges(some) for name, some in possible.items() if some})
    usage_names = dict.fromkeys(name for episode in scored for name in episode.usage)
    usage = {name: fmean(e.usage[name] for e in scored if name in e.usage) for name in usage_names}
    if any(episode.sequences > 1 for episode in scored):
        usage["sequences"] = fmean(episode.sequences for episode in scored)
    means = {name: estimate(values) for name, values in columns.items() if values}
    return Figures(counts, means, usage, {name: len(columns[name]) for name in means}, ranges)


def verdict_of(episode: EpisodeSummary) -> str | None:
    """How a code episode's tests ended. Other episodes have no verdict."""
    if not all(verdict in episode.metrics for verdict in VERDICTS):
        return None
    return next((verdict for verdict in VERDICTS if episode.metrics[verdict]), None)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def by_task(episodes: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    return list(grouped(episodes, lambda episode: episode.task).values())


def task_means(tasks: Iterable[list[EpisodeSummary]], metric: str) -> dict[TaskKey, float]:
    """Each task's mean over those of its episodes that have the metric."""
    means = {}
    for episodes in tasks:
        values = [value for episode in episodes if (value := value_of(episode, metric)) is not None]
        if values:
            means[episodes[0].task] = sum(values) / len(values)
    return means


def groups_of(episodes: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    return list(grouped(episodes, lambda episode: episode.group_key).values())


def has_pass_rates(episodes: Sequence[EpisodeSummary]) -> bool:
    """Not if a ranked list has its own pass@k, or the reward is a mean of roles, which is no mark to pass."""
    names = {name for episode in episodes for name in episode.metrics}
    return not (any(name.startswith("pass@") for name in names) or any(e.role_rewards for e in episodes))


def _pass_rates(scored: Sequence[EpisodeSummary], passing: float, wanted: Statistic | None) -> list[PassRate]:
    sizes = Counter(map(len, groups_of(scored))) if has_pass_rates(scored) else Counter()
    usual_size = max(sizes, key=lambda size: (sizes[size], size), default=0)
    ks = {*doublings(usual_size), *([wanted.k] if sizes and isinstance(wanted, PassRate) else ())}
    return [PassRate(k, passing) for k in sorted(ks)]


def _open(ranges: dict[str, Range]) -> dict[str, Range]:
    return {name: possible for name, possible in ranges.items() if possible.low < possible.high}
