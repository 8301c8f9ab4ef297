"""Everything that a report says, apart from how it is shown."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from rollgym.analysis.figures import json_form
from rollgym.analysis.report.checkpoints import checkpoint_steps
from rollgym.analysis.report.comparison import RunComparison, compare
from rollgym.analysis.report.diagnosis.checks import ReportCheck, diagnose
from rollgym.analysis.report.diagnosis.finding import Finding
from rollgym.analysis.report.flags import FlaggedShare, flagged_shares, shares_table
from rollgym.analysis.report.headline import MEAN_OF_SOURCES, Headline, latest_sources
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.statistics import (
    Cell,
    Figures,
    Mean,
    PassRate,
    Statistic,
    at_last_step,
    bounds_of,
    figures,
    graded,
    grouped,
    groups_of,
    has_pass_rates,
    noted,
    sections,
)
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.analysis.report.time_spent import TimeSpent
from rollgym.core.ranges import Range, range_assumes
from rollgym.core.secrets.hiding import hide
from rollgym.errors import InputError

Row = tuple[str, list[Cell]]
#: A title, the columns' names, and rows of a name and cells.
Table = tuple[str, list[str], list[Row]]
_CAUSES_SHOWN = 5
_REASON_CHARACTERS = 200
# Reasons that differ only in a port, a time or a quoted value have one cause.
_DETAIL = re.compile(r"""\d+|'[^']*'|"[^"]*\"""")


class FailureCause(NamedTuple):
    episodes: int
    #: That of the example. The others' may differ in their details.
    reason: str
    example: EpisodeSummary


class Failures(NamedTuple):
    title: str
    evidence: str
    #: The most common first.
    causes: list[FailureCause]

    def to_dict(self) -> dict[str, Any]:
        causes = [cause._asdict() | {"example": cause.example.label} for cause in self.causes]
        return self._asdict() | {"causes": causes}


def failures_of(run: LoadedRun) -> Failures | None:
    failed = [episode for episode in run.episodes if episode.reward is None]
    if not failed:
        return None
    alike = grouped(failed, lambda episode: _DETAIL.sub("", _gist(episode.reason))).values()
    common = sorted(alike, key=len, reverse=True)[:_CAUSES_SHOWN]
    causes = [FailureCause(len(same), _gist(hide(same[-1].reason or "")), same[-1]) for same in common]

    sentences = [_what_is_left(len(run.episodes) - len(failed))]
    totals = Counter(episode.source for episode in run.episodes)
    if len(totals) > 1:
        counts = Counter(episode.source for episode in failed).most_common()
        shares = (f"{count:,} of {totals[source]:,} in {source}" for source, count in counts)
        sentences.append(f"By source: {', '.join(shares)}.")
    if others := len(failed) - sum(cause.episodes for cause in causes):
        sentences.append(f"{others:,} had other causes than those below.")
    title = f"{len(failed):,} of {len(run.episodes):,} episodes failed in {run.name}"
    return Failures(title, " ".join(sentences), causes)


def _what_is_left(graded: int) -> str:
    if not graded:
        return "No episode has a reward."
    return f"The means cover only the other {graded:,}. They are biased if long or hard episodes fail more."


def _gist(reason: str | None) -> str:
    return (reason or "no reason was recorded").strip().partition("\n")[0][:_REASON_CHARACTERS]


class LastStep(NamedTuple):
    step: int
    figures: Figures

    def cell(self, metric: str) -> Cell:
        counted, played = self.figures.tasks.get(metric, 0), self.figures.counts["tasks"]
        tasks = f"{played:,}" if counted == played else f"{counted:,} of {played:,}"
        covers = f"at step {self.step}, on {tasks} tasks"
        return noted(self.figures.means.get(metric), covers, self.figures.ranges.get(metric))


class RunReport(NamedTuple):
    """What a report says of one run. A section is a source, or all sources, within a split."""

    run: LoadedRun
    #: By section. A training run's steps are pooled.
    sections: dict[str, Figures]
    #: By section, for a training run.
    last_steps: dict[str, LastStep]
    failures: Failures | None
    findings: list[Finding]
    #: For each check, how many episodes it could look at.
    checked: dict[str, int]
    #: For each flag that a finding is about.
    shares: dict[str, list[FlaggedShare]]
    time: TimeSpent | None

    @classmethod
    def of(
        cls,
        run: LoadedRun,
        statistic: Statistic,
        passing: float,
        bounds: dict[str, Range],
        scans: Sequence[ReportCheck],
    ) -> "RunReport":
        pooled, last_steps = {}, {}
        for name, episodes in sections(run.episodes).items():
            pooled[name] = figures(episodes, passing, bounds, statistic)
            latest = at_last_step(episodes)
            if latest[0].step is not None:
                last_steps[name] = LastStep(latest[0].step, figures(latest, passing, bounds, statistic))
        findings, checked = diagnose(run, scans)
        shares = {one.flag: flagged_shares(run.episodes, one.flag) for one in findings if one.flag}
        return cls(run, pooled, last_steps, failures_of(run), findings, checked, shares, TimeSpent.of(run))

    @property
    def coverage(self) -> list[str]:
        """What the diagnosis looked for, and what it had nothing to look for in."""
        looked = [f"{name} (in {count:,})" for name, count in self.checked.items() if count]
        unseen = [name for name, count in self.checked.items() if not count]
        other = " other" if self.failures or self.run.unfinished else ""
        outcome = (
            f"Checked in {self.run.name}"
            if self.findings
            else f"No{other} finding in {self.run.name}. Checked"
        )
        lines = [f"{outcome}: {'; '.join(looked)}."]
        if unseen:
            lines.append(f"Not checked, since no episode is of that kind: {'; '.join(unseen)}.")
        return lines

    def shares_table(self, flag: str) -> tuple[str, list[str], list[tuple[str, list[str]]]]:
        return shares_table(flag, self.shares[flag])

    def pooled_cell(self, section: str, metric: str) -> Cell:
        found = self.sections.get(section)
        return found.cell(metric, found.counts["tasks"]) if found else None

    def last_step_cell(self, section: str, metric: str) -> Cell:
        if section in self.last_steps and metric in self.sections[section].means:
            return self.last_steps[section].cell(metric)
        return None

    def to_dict(self) -> dict[str, Any]:
        return {
            "run": self.run.name,
            "finished": None if self.run.planned is None else not self.run.unfinished,
            "failures": self.failures.to_dict() if self.failures else None,
            "sections": json_form(self.sections),
            "last_steps": json_form(self.last_steps),
            "findings": [finding.to_dict() for finding in self.findings],
            "checked": self.checked,
            "flagged": json_form(self.shares),
            "time": self.time.to_dict() if self.time else None,
        }


class NoSuchMetric(InputError):
    """No episode has it so far."""


def _statistic(name: str, passing: float, runs: Sequence[LoadedRun], bounds: dict[str, Range]) -> Statistic:
    if name in bounds:
        return Mean(name, bounds[name])
    can_pass = all(has_pass_rates(run.episodes) for run in runs)
    if not (can_pass and (named := re.fullmatch(r"pass@([1-9]\d{0,8})", name))):
        known = ", ".join([*bounds, *["pass@k"] * can_pass])
        raise NoSuchMetric(f"no episode has the metric {name!r}; there are {known}")
    for run in runs:
        if (most := max(map(len, groups_of(run.episodes)))) < int(named[1]):
            raise NoSuchMetric(f"{name} needs {named[1]} samples of a task, and {run.name} has {most}")
    return PassRate(int(named[1]), passing)


class Report(NamedTuple):
    parts: list[RunReport]
    #: What the overviews and the comparisons are about.
    statistic: Statistic
    comparisons: list[RunComparison]
    #: For the reward and each metric, what a failed episode of any of the runs could have reached.
    bounds: dict[str, Range]

    @classmethod
    def of(
        cls, runs: Sequence[LoadedRun], metric: str, passing: float, scans: Sequence[ReportCheck] = ()
    ) -> "Report":
        bounds = bounds_of([episode for run in runs for episode in run.episodes])
        statistic = _statistic(metric, passing, runs, bounds)
        comparisons = [compare(runs[0], other, statistic) for other in runs[1:]]
        parts = [RunReport.of(run, statistic, passing, bounds, scans) for run in runs]
        return cls(parts, statistic, comparisons, bounds)

    @property
    def metric(self) -> str:
        return self.statistic.name

    @property
    def runs(self) -> list[LoadedRun]:
        return [part.run for part in self.parts]

    @property
    def checkpoints(self) -> list[int] | None:
        """Each run's training step, if the runs evaluate checkpoints. They may come in any order."""
        return checkpoint_steps(self.runs)

    @property
    def has_steps(self) -> bool:
        return any(part.last_steps for part in self.parts)

    @property
    def scope(self) -> str:
        """Which episodes the means cover."""
        episodes = [episode for run in self.runs for episode in run.episodes]
        total, counted = len(episodes), len(graded(episodes))
        if counted == total:
            scope = f"Over all {total:,} episodes, with 95% intervals over tasks."
        else:
            scope = (
                f"Over the {counted:,} graded episodes of {total:,}, with 95% intervals over tasks. "
                f"{total - counted:,} failed episodes are in none of the means. "
                "Beside a mean stands the range that it could have with them. "
                f"{range_assumes(self.bounds['reward'])} "
                "For a metric, it assumes 0 to 1, widened to hold every value seen."
            )
        if masked := sum(episode.masked for episode in episodes):
            scope += f" The means include those that a shape kept out of training ({masked:,} masked)."
        return scope

    def time_title(self, part: RunReport) -> str:
        return f"seconds in {part.run.name}" if len(self.parts) > 1 else "seconds"

    def has_mean(self, split: str | None, sources: Collection[str]) -> bool:
        """A mean of fewer sources than other runs have would read as comparable with theirs."""
        episodes = (episode for run in self.runs for episode in run.episodes)
        return len(sources) == len({one.source for one in episodes if (one.split or None) == split}) > 1

    def means_of_sources(self, run: LoadedRun, statistic: Statistic) -> dict[str, Headline]:
        """For each split that has one, by the row's name. In training, at the sources' last steps."""
        means = {}
        for split, sources in latest_sources(run.episodes):
            if self.has_mean(split, sources):
                name = f"{split}: {MEAN_OF_SOURCES}" if split else MEAN_OF_SOURCES
                means[name] = Headline.of(list(sources.values()), statistic)
        return means

    def overviews(self) -> list[Table]:
        """One metric for each source, as papers tabulate it. For training, the last step comes first."""
        columns = self._overview_columns()
        names = [name for name, _, _ in columns]
        pooled: list[Row] = []
        last: list[Row] = []
        for section in self._sections:
            pooled.append((section, [part.pooled_cell(section, metric) for _, part, metric in columns]))
            if any(section in part.last_steps for part in self.parts):
                last.append((section, [part.last_step_cell(section, metric) for _, part, metric in columns]))
        averages = [
            self.means_of_sources(part.run, self._statistic_named(metric)) for _, part, metric in columns
        ]
        for name in dict.fromkeys(name for means in averages for name, one in means.items() if one.mean):
            cells = [_headline_cell(means.get(name)) for means in averages]
            (last or pooled).append((name, cells))
        if not last:
            return [(self.metric, names, pooled)]
        return [
            (f"{self.metric} at the last step", names, last),
            (f"{self.metric}, all steps pooled", names, pooled),
        ]

    def details(self) -> list[Table]:
        """Every figure, with a table for each section."""
        tables = []
        for section in self._sections:
            columns = [
                part.sections[section].cells() if section in part.sections else {} for part in self.parts
            ]
            names = dict.fromkeys(name for column in columns for name in column)
            rows = [(name, [column.get(name) for column in columns]) for name in names]
            is_pooled = any(section in part.last_steps for part in self.parts)
            title = f"{section}, all steps pooled" if is_pooled else section
            tables.append((title, [run.name for run in self.runs], rows))
        return tables

    def differences(self) -> list[Table]:
        """Each later run minus the first, on the tasks that both have."""
        tables = []
        for found in self.comparisons:
            title = f"{found.run} minus {self.runs[0].name}"
            if self.has_steps:
                title += ", at each task's last step"
            rows: list[Row] = []
            for name in found.differences | found.ranges:
                cells: list[Cell] = [count.get(name, 0) for count in (found.tasks, found.fell, found.rose)]
                cells.append(noted(found.differences.get(name), None, found.ranges.get(name)))
                if found.env_differences:
                    cells.append(found.env_differences.get(name))
                rows.append((name, cells))
            metrics = [self.metric, "env_reward"] if found.env_differences else [self.metric]
            tables.append((title, ["paired tasks", "fell", "rose", *metrics], rows))
        return tables

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": [
                part.to_dict()
                | {"means_of_sources": json_form(self.means_of_sources(part.run, self.statistic))}
                for part in self.parts
            ],
            "checkpoints": self.checkpoints,
            "comparisons": json_form(self.comparisons),
            "bounds": json_form(self.bounds),
        }

    @property
    def _sections(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.sections))

    def _statistic_named(self, name: str) -> Statistic:
        return (
            self.statistic
            if name == self.metric
            else Mean(name, self.bounds.get(name, self.bounds["reward"]))
        )

    def _overview_columns(self) -> list[tuple[str, RunReport, str]]:
        """Each column's name, run and metric. Beside a reward stand the environment's and the roles'."""
        columns = []
        for part in self.parts:
            columns.append((part.run.name, part, self.metric))
            if self.metric == "reward" and part.run.is_shaped:
                columns.append(("its env_reward", part, "env_reward"))
            if self.metric == "reward":
                roles = sorted({role for episode in part.run.episodes for role in episode.role_rewards})
                columns += ((f"as {role}", part, f"{role}/reward") for role in roles)
        return columns


def _headline_cell(headline: Headline | None) -> Cell:
    if headline is None or headline.mean is None:
        return None
    possible = headline.possible
    return noted(headline.mean, None, possible if possible and possible.low < possible.high else None)
