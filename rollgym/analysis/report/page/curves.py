"""The data of the page's curves: by training step within a run, or by checkpoint across runs."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.headline import MEAN_OF_SOURCES
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.statistics import (
    by_task,
    graded,
    grouped,
    mean_of_ranges,
    ranges_of,
    sections,
    task_means,
)
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.ranges import Range

_DIGITS = 4


class _Point(NamedTuple):
    graded: int
    figures: dict[str, float]
    #: What the means could be, if episodes failed.
    ranges: dict[str, Range]


def curves_of(report: Report) -> list[dict[str, Any]]:
    """Each line of the charts. A figure has a value for each of the line's steps, or None."""
    if (checkpoints := report.checkpoints) is not None:
        return list(_across_runs(report, checkpoints))
    return [curve for run in report.runs for curve in _within_run(run, report)]


def _within_run(run: LoadedRun, report: Report) -> Iterator[dict[str, Any]]:
    """A curve for each source of each split."""
    flags = _flags_in([run])
    for name, episodes in sections(e for e in run.episodes if e.step is not None).items():
        steps = grouped(episodes, lambda episode: episode.step or 0)
        split = episodes[0].split
        yield {
            "run": run.name,
            "split": split,
            "source": name.removeprefix(f"{split}: "),
            "pooled": len({episode.source for episode in episodes}) > 1,
            **_columns({step: _point(some, report, flags) for step, some in steps.items()}),
        }


def _across_runs(report: Report, checkpoints: list[int]) -> Iterator[dict[str, Any]]:
    """A curve for each source, and one for their mean at the checkpoints that have them all."""
    flags = _flags_in(report.runs)
    sources: dict[str, dict[int, _Point]] = {}
    for step, run in zip(checkpoints, report.runs, strict=True):
        for source, episodes in grouped(run.episodes, lambda episode: episode.source).items():
            sources.setdefault(source, {})[step] = _point(episodes, report, flags)
    for source, points in sorted(sources.items()):
        yield {"run": None, "split": None, "source": source, "pooled": False, **_columns(points)}
    if len(sources) > 1:
        shared = [step for step in checkpoints if all(step in points for points in sources.values())]
        means = {step: _mean([points[step] for points in sources.values()]) for step in shared}
        yield {"run": None, "split": None, "source": MEAN_OF_SOURCES, "pooled": True, **_columns(means)}


def _flags_in(runs: list[LoadedRun]) -> list[str]:
    return sorted({flag for run in runs for episode in run.episodes for flag in episode.flags})


def _columns(by_step: dict[int, _Point]) -> dict[str, Any]:
    steps = sorted(by_step)
    points = [by_step[step] for step in steps]
    rounded = [{name: round(value, _DIGITS) for name, value in point.figures.items()} for point in points]
    names = dict.fromkeys(name for figures in rounded for name in figures)
    return {
        "steps": steps,
        "episodes": [point.graded for point in points],
        "values": {name: [figures.get(name) for figures in rounded] for name in names},
        "ranges": [
            {name: [round(end, _DIGITS) for end in possible] for name, possible in point.ranges.items()}
            for point in points
        ],
    }


def _point(episodes: list[EpisodeSummary], report: Report, flags: list[str]) -> _Point:
    """One step's means, taken as the tables take theirs."""
    scored = graded(episodes)
    tasks = by_task(scored)
    metrics = dict.fromkeys(name for episode in scored for name in episode.metrics)
    figures = {}
    for name in dict.fromkeys(["reward", *metrics]):
        if means := task_means(tasks, name):
            figures[name] = fmean(means.values())
    if report.metric not in figures and (means := report.statistic.means(tasks)):  # as pass@k is not
        figures[report.metric] = fmean(means.values())
    for name in ("turns", "sampled_tokens"):
        if values := [episode.usage[name] for episode in scored if name in episode.usage]:
            figures.setdefault(name, fmean(values))
    for status in ("truncated", "failed"):
        figures[f"{status} (share)"] = fmean([episode.status == status for episode in episodes])
    for flag in flags:
        figures[f"flagged: {flag} (share)"] = fmean([flag in episode.flags for episode in episodes])
    return _Point(len(scored), figures, ranges_of(episodes, metrics, report.bounds))


def _mean(points: list[_Point]) -> _Point:
    """The plain mean of each figure that all the points have."""
    figures, ranges = {}, {}
    for name in points[0].figures:
        if not all(name in point.figures for point in points):
            continue
        means = [point.figures[name] for point in points]
        figures[name] = fmean(means)
        if any(name in point.ranges for point in points):
            pairs = zip(points, means, strict=True)
            ranges[name] = mean_of_ranges(point.ranges.get(name, Range(mean, mean)) for point, mean in pairs)
    return _Point(sum(point.graded for point in points), figures, ranges)
