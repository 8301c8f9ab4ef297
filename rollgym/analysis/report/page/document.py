"""Puts the page together from its template, style, scripts and data."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from rollgym.analysis.report.comparison import DIRECTIONS
from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.page.viewer import Viewer
from rollgym.analysis.report.reading import EpisodeSummary, LoadedRun
from rollgym.analysis.report.statistics import by_task, graded, grouped, ranges_of, sections, task_means
from rollgym.core.ranges import Range

#: They are joined into one script, in this order.
_SCRIPTS = ("elements", "episodes", "address", "filters", "list", "turns", "card", "group", "curves", "main")
_CHANGES_LISTED = 1000
# These reorder the text that follows them, so a model could make its turn read as something else.
_DIRECTION_CONTROL = re.compile("[\u202a-\u202e\u2066-\u2069]")
_DIGITS = 4


def render(report: Report, most: int) -> str:
    """Make the page. `most` is about how many episodes can be browsed, over all the runs."""
    script = "\n".join(['"use strict";', *(_asset(f"scripts/{name}.js") for name in _SCRIPTS)])
    viewer = Viewer(report, most)
    data = {
        "runs": [run.name for run in report.runs],
        "metric": report.metric,
        "bounds": report.bounds["reward"],
        "total": sum(len(run.episodes) for run in report.runs),
        "episodes": viewer.episodes,
        "prompts": viewer.prompts,
        "curves": [curve for run in report.runs for curve in curves_of(run, report.bounds)],
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # Characters stay as they are, so that the last step below sees those in the data too.
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    page = environment.from_string(_asset("template.html")).render(
        report=report,
        viewer=viewer,
        data=data,
        directions=DIRECTIONS,
        changes_listed=_CHANGES_LISTED,
        cell=_cell,
        script=script,
        style=_asset("style.css"),
        # Nothing but our own script may run, whatever a model wrote.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _DIRECTION_CONTROL.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", page)


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def curves_of(run: LoadedRun, bounds: dict[str, Range]) -> Iterator[dict[str, Any]]:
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
