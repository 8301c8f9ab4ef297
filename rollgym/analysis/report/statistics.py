"""A run's figures for each source. Tasks are the unit throughout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import zip_longest
from math import comb
from statistics import fmean
from typing import NamedTuple, TypeVar

from rollgym.analysis.intervals import Estimate, doublings, estimate
from rollgym.analysis.report.reading import EpisodeSummary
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


class Figures(NamedTuple):
    #: Tasks, episodes, statuses and verdicts.
    counts: dict[str, int]
    #: The reward, pass@k and the metrics, over graded episodes only.
    means: dict[str, Estimate]
    usage: dict[str, float]
    #: How many tasks each mean rests on. A metric may be one source's only.
    tasks: dict[str, int]

    def cell(self, name: str, out_of: int) -> Cell:
        """One mean, with a note if it rests on fewer tasks than `out_of`."""
        if name in self.means and self.tasks[name] < out_of:
            return Noted(self.means[name], f"on {self.tasks[name]:,} of {self.counts['tasks']:,} tasks")
        return self.means.get(name)

    def cells(self) -> dict[str, Cell]:
        """All the figures by name. A mean that has the name of a count is marked as a share."""
        cells: dict[str, Cell] = dict(self.counts)
        for name in self.means:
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


def figures(episodes: Sequence[EpisodeSummary], passing: float) -> Figures:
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
    columns = {name: list(task_means(tasks, name).values()) for name in ("reward", *names)}
    # A ranked list has its own pass@k. An estimate for another k would read as one of that series.
    if not any(name.startswith("pass@") for name in names):
        columns = {"reward": columns["reward"], **_pass_rates(tasks, passing), **columns}
    usage_names = dict.fromkeys(name for episode in scored for name in episode.usage)
    usage = {name: fmean(e.usage[name] for e in scored if name in e.usage) for name in usage_names}
    if any(episode.sequences > 1 for episode in scored):
        usage["sequences"] = fmean(episode.sequences for episode in scored)
    means = {name: estimate(values) for name, values in columns.items() if values}
    return Figures(counts, means, usage, {name: len(columns[name]) for name in means})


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


def task_means(tasks: Iterable[list[EpisodeSummary]], metric: str) -> dict[tuple[str, str], float]:
    """Each task's mean over those of its episodes that have the metric."""
    means = {}
    for episodes in tasks:
        values = [value for episode in episodes if (value := value_of(episode, metric)) is not None]
        if values:
            means[episodes[0].task] = sum(values) / len(values)
    return means


def _pass_rates(tasks: list[list[EpisodeSummary]], passing: float) -> dict[str, list[float]]:
    """Each task's pass@k, for several k. A group with fewer than k graded episodes has no part in it."""

    def passed(episode: EpisodeSummary) -> bool:
        reward = episode.reward if episode.env_reward is None else episode.env_reward
        return (reward or 0) >= passing

    # For each task, the size of each of its groups and how many of the group passed.
    tallies = []
    for episodes in tasks:
        groups = grouped(episodes, lambda episode: episode.group_key).values()
        tallies.append([(len(group), sum(map(passed, group))) for group in groups])
    sizes = Counter(size for task in tallies for size, _ in task)
    usual_size = max(sizes, key=lambda size: (sizes[size], size), default=0)
    rates: dict[str, list[float]] = {}
    for k in doublings(usual_size):
        rates[f"pass@{k}"] = []
        for tally in tallies:
            if chances := [pass_at(k, size, passes) for size, passes in tally if size >= k]:
                rates[f"pass@{k}"].append(sum(chances) / len(chances))
    return rates
