"""A run's figures for each source, and its differences from another run. Tasks are the unit throughout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import comb
from statistics import fmean
from typing import NamedTuple, TypeVar

from rollgym.analysis.intervals import Estimate, doublings, estimate
from rollgym.analysis.report.reading import EpisodeSummary, Run
from rollgym.envs.code.grader import VERDICTS
from rollgym.errors import InputError

K = TypeVar("K", bound=Hashable)
ALL = "all"


class Figures(NamedTuple):
    #: Tasks, episodes, statuses and verdicts.
    counts: dict[str, int]
    #: The reward, pass@k and the metrics, over graded episodes only.
    means: dict[str, Estimate]
    usage: dict[str, float]

    def cells(self) -> dict[str, Estimate | float]:
        """All the figures by name. A mean that has the name of a count is marked as a share."""
        means = {
            f"{name} (share)" if name in self.counts else name: mean for name, mean in self.means.items()
        }
        return {**self.counts, **means, **self.usage}


class Change(NamedTuple):
    source: str
    task_id: str
    before: float
    after: float

    @property
    def difference(self) -> float:
        return self.after - self.before


class Comparison(NamedTuple):
    """A run against the first, on the tasks that both have graded."""

    run: str
    tasks: dict[str, int]
    differences: dict[str, Estimate]
    #: The largest first.
    changed: list[Change]


def grouped(
    episodes: Iterable[EpisodeSummary], key: Callable[[EpisodeSummary], K]
) -> dict[K, list[EpisodeSummary]]:
    groups: defaultdict[K, list[EpisodeSummary]] = defaultdict(list)
    for episode in episodes:
        groups[key(episode)].append(episode)
    return groups


def graded(episodes: Iterable[EpisodeSummary]) -> list[EpisodeSummary]:
    return [episode for episode in episodes if episode.reward is not None]


def value_of(episode: EpisodeSummary, metric: str) -> float | None:
    return episode.reward if metric == "reward" else episode.metrics.get(metric)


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
    names = list(dict.fromkeys(name for episode in scored for name in episode.metrics))
    if set(VERDICTS) <= set(names):
        counts |= {verdict: sum(bool(e.metrics.get(verdict)) for e in scored) for verdict in VERDICTS}
    tasks = _by_task(scored)
    columns = {name: list(_task_means(tasks, name).values()) for name in ("reward", *names)}
    columns = {"reward": columns["reward"], **_pass_rates(tasks, passing), **columns}
    usage_names = dict.fromkeys(name for episode in scored for name in episode.usage)
    usage = {name: fmean(e.usage[name] for e in scored if name in e.usage) for name in usage_names}
    return Figures(counts, {name: estimate(values) for name, values in columns.items() if values}, usage)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def compare(first: Run, other: Run, metric: str) -> Comparison:
    _check_same_questions(first, other)
    theirs = sections(graded(other.episodes))
    tasks, differences = {}, {}
    changed: set[Change] = set()
    for name, ours in sections(graded(first.episodes)).items():
        before = _task_means(_by_task(ours), metric)
        after = _task_means(_by_task(theirs.get(name, ())), metric)
        if pairs := [Change(*task, before[task], after[task]) for task in before if task in after]:
            tasks[name] = len(pairs)
            differences[name] = estimate([pair.difference for pair in pairs])
            changed.update(pair for pair in pairs if abs(pair.difference) > 1e-9)
    largest_first = sorted(changed, key=lambda pair: (-abs(pair.difference), pair))
    return Comparison(other.name, tasks, differences, largest_first)


def _check_same_questions(first: Run, other: Run) -> None:
    asked = {episode.task: episode.question for episode in first.episodes}
    for episode in other.episodes:
        if episode.question is not None and asked.get(episode.task) not in (None, episode.question):
            raise InputError(
                f"{episode.source}/{episode.task_id} is another question in {other.name} than in "
                f"{first.name}, so the runs cannot be paired; report them one at a time"
            )


def _by_task(episodes: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    return list(grouped(episodes, lambda episode: episode.task).values())


def _task_means(tasks: Iterable[list[EpisodeSummary]], metric: str) -> dict[tuple[str, str], float]:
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
        by_task = ([pass_at(k, size, passes) for size, passes in task if size >= k] for task in tallies)
        rates[f"pass@{k}"] = [sum(chances) / len(chances) for chances in by_task if chances]
    return rates
