"""A training run's figures at each step, for the page's charts."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from rollgym.analysis.report.reading import EpisodeSummary, Run
from rollgym.analysis.report.statistics import by_task, graded, grouped, ranges_of, sections, task_means
from rollgym.core.ranges import Range

_DIGITS = 4


def curves_of(run: Run, bounds: dict[str, Range]) -> Iterator[dict[str, Any]]:
    """A curve for each source of each split. A figure has a value for each step, or None."""
    for name, episodes in sections(e for e in run.episodes if e.step is not None).items():
        steps = dict(sorted(grouped(episodes, lambda episode: episode.step or 0).items()))
        points = list(map(_figures, steps.values()))
        figures = dict.fromkeys(figure for point in points for figure in point)
        split = episodes[0].split
        yield {
            "run": run.name,
            "split": split,
            "source": name.removeprefix(f"{split}: "),
            "pooled": len({episode.source for episode in episodes}) > 1,
            "steps": list(steps),
            "episodes": [len(graded(some)) for some in steps.values()],
            "values": {figure: [point.get(figure) for point in points] for figure in figures},
            "ranges": [_ranges(some, bounds) for some in steps.values()],
        }


def _ranges(episodes: list[EpisodeSummary], bounds: dict[str, Range]) -> dict[str, list[float]]:
    """What one step's means could be, if episodes failed in it."""
    names = dict.fromkeys(name for episode in graded(episodes) for name in episode.metrics)
    ranges = ranges_of(episodes, names, bounds)
    return {name: [round(end, _DIGITS) for end in possible] for name, possible in ranges.items()}


def _figures(episodes: list[EpisodeSummary]) -> dict[str, float]:
    """One step's means, taken as the tables take theirs."""
    scored = graded(episodes)
    tasks = by_task(scored)
    figures = {}
    for name in dict.fromkeys(["reward", *(name for episode in scored for name in episode.metrics)]):
        if means := task_means(tasks, name):
            figures[name] = fmean(means.values())
    for name in ("turns", "sampled_tokens"):
        if values := [episode.usage[name] for episode in scored if name in episode.usage]:
            figures.setdefault(name, fmean(values))
    for status in ("truncated", "failed"):
        figures[f"{status} (share)"] = fmean([episode.status == status for episode in episodes])
    return {name: round(value, _DIGITS) for name, value in figures.items()}
