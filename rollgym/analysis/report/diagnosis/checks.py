"""The list of checks, and the record of which of them a run gave anything to look at."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from rollgym.analysis.report.diagnosis import copies, rewards, tools, training
from rollgym.analysis.report.diagnosis.finding import Finding
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.signs.hacks import HACKS
from rollgym.analysis.report.statistics import graded, groups_of
from rollgym.analysis.report.summaries import EpisodeSummary

Episodes = Sequence[EpisodeSummary]


class ReportCheck(NamedTuple):
    #: What it looks for.
    name: str
    find: Callable[[Episodes], Iterator[Finding]]
    #: The episodes in which that could show, out of all.
    scope: Callable[[Episodes], Episodes] = graded


class RunDiagnosis(NamedTuple):
    findings: list[Finding]
    #: For each check, how many episodes it could look at.
    checked: dict[str, int]


def _with_steps(episodes: Episodes) -> Episodes:
    steps = {episode.step for episode in graded(episodes) if episode.split != "validation"}
    return graded(episodes) if len(steps) > 1 else []


def _with_validation(episodes: Episodes) -> Episodes:
    return _with_steps(episodes) if any(episode.split == "validation" for episode in episodes) else []


def _with_groups(episodes: Episodes) -> Episodes:
    groups = groups_of(graded(episodes))
    return graded(episodes) if any(len(group) > 1 or group[0].split for group in groups) else []


def _with_results(episodes: Episodes) -> Episodes:
    return [episode for episode in episodes if episode.tool_results]


def _with_turns(episodes: Episodes) -> Episodes:
    """verl's dumps do not say which tools there were, or where a turn ends."""
    return [episode for episode in episodes if episode.usage.get("turns")]


_CHECKS = (
    ReportCheck("nothing to train on", training.untrainable, list),
    *(
        ReportCheck(hack.name, partial(rewards.hacked, hack), partial(rewards.examined_for, hack))
        for hack in HACKS
    ),
    ReportCheck(
        "a reward that disagrees with a stricter metric", rewards.disagreeing, rewards.with_strict_metric
    ),
    ReportCheck("validation that falls while training rises", training.diverging, _with_validation),
    ReportCheck("one output rewarded on many tasks", copies.identical),
    ReportCheck("rewarded timeouts and truncations", rewards.unfinished),
    ReportCheck("one error that dominates a tool's results", tools.dominant_errors, _with_results),
    ReportCheck("calls in a format that was not asked for", tools.stray_calls, _with_turns),
    ReportCheck("groups without a gradient", training.flat, _with_groups),
    ReportCheck("a curve that is all noise", training.noisy, _with_steps),
    ReportCheck("rising truncation, invalid actions or tool errors", training.rising, _with_steps),
)


def diagnose(run: LoadedRun, scans: Sequence[ReportCheck] = ()) -> RunDiagnosis:
    """Also sets each episode's `flags`."""
    # Latest first, so that examples show the model as it is now.
    episodes = sorted(run.episodes, key=lambda e: (-(e.step or 0), e.task, e.sample))
    for episode in episodes:
        episode.flags.clear()
    found = RunDiagnosis([], {})
    for check in (*scans, *_CHECKS):
        scope = check.scope(episodes)
        found.checked[check.name] = len(scope)
        found.findings.extend(check.find(scope) if scope else ())
    return found
