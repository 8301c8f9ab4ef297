"""Writes a report as one HTML file that needs nothing else."""

import base64
import hashlib
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from rollgym.analysis.report.browsing import Layout, choose
from rollgym.analysis.report.contents import Report
from rollgym.analysis.report.reading import EpisodeSummary, Run
from rollgym.analysis.report.statistics import sections
from rollgym.analysis.report.trends import by_step
from rollgym.runs.settings.description import has_chat_api
from rollgym.runs.tokenizer import NoTokenizer, load_run_tokenizer

_CHANGES_SHOWN = 50
_SHOWN = ("source", "task_id", "sample", "status", "reason", "reward", "metrics", "step", "split")


def render(report: Report, most: int) -> str:
    """Make the page. `most` is about how many episodes can be browsed, over all the runs."""
    assets = files(__package__)
    script, style = ((assets / name).read_text("utf-8") for name in ("viewer.js", "page.css"))
    viewer = _Viewer()
    changes = (change for comparison in report.comparisons for change in comparison.changed[:_CHANGES_SHOWN])
    changed = {(change.source, change.task_id) for change in changes}
    for run, findings in zip(report.runs, report.findings, strict=True):
        latest = {episode.task: episode for episode in run.episodes if episode.task in changed}
        wanted = [*(episode for finding in findings for episode in finding.examples), *latest.values()]
        viewer.add(run, choose(run.episodes, wanted, most // len(report.runs)))
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        (assets / "page.html").read_text("utf-8")
    )
    return template.render(
        report=report,
        data={"episodes": viewer.episodes, "prompts": list(viewer.prompts), "curves": _curves(report)},
        place=viewer.place,
        notes=viewer.notes,
        total=sum(len(run.episodes) for run in report.runs),
        changes_shown=_CHANGES_SHOWN,
        cell=_cell,
        script=script,
        style=style,
        # Nothing but our own script may run, whatever a model wrote.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


class _Viewer:
    """The data of the page's episode viewer. A prompt that several episodes share is stored once."""

    def __init__(self) -> None:
        self.episodes: list[dict[str, Any]] = []
        self.prompts: dict[str, int] = {}
        self.notes: list[str] = []
        self._places: dict[int, int] = {}

    def add(self, run: Run, chosen: list[EpisodeSummary]) -> None:
        try:
            tokenizer = (
                load_run_tokenizer(run.folder) if run.settings and not has_chat_api(run.settings) else None
            )
        except NoTokenizer:
            tokenizer = None
            self.notes.append(
                f"The tokenizer of {run.name} could not be loaded, so its tokens are not told apart."
            )
        layout = Layout(tokenizer)
        for episode in chosen:
            prompt, segments = layout.of(episode)
            self._places[id(episode)] = len(self.episodes)
            self.episodes.append(
                {name: getattr(episode, name) for name in _SHOWN}
                | {
                    "run": run.name,
                    # A task's episodes from several runs stand side by side too.
                    "group": ascii(episode.group_key),
                    "prompt": self.prompts.setdefault(prompt, len(self.prompts)),
                    "segments": segments,
                }
            )

    def place(self, episode: EpisodeSummary) -> int:
        return self._places[id(episode)]


def _curves(report: Report) -> list[dict[str, Any]]:
    curves = []
    for run in report.runs:
        for name, episodes in sections(e for e in run.episodes if e.step is not None).items():
            points = [(step, fmean(groups)) for step, groups in by_step(episodes, lambda e: e.reward).items()]
            if points:
                label = f"{run.name} {name}" if len(report.runs) > 1 else name
                curves.append({"name": label, "points": points})
    return curves


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)
