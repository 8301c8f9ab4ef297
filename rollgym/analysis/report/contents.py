"""Everything that a report says, apart from how it is shown."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rollgym.analysis.intervals import Estimate
from rollgym.analysis.json_form import json_form
from rollgym.analysis.report.diagnosis import Finding, diagnose
from rollgym.analysis.report.reading import Run
from rollgym.analysis.report.statistics import Comparison, Figures, compare, figures, sections
from rollgym.errors import InputError

#: A title, the columns' names, and rows of a name and cells.
Table = tuple[str, list[str], list[tuple[str, list[Estimate | float | None]]]]


class Report(NamedTuple):
    runs: Sequence[Run]
    #: What the first table and the comparisons are about.
    metric: str
    #: For each run, by section.
    figures: list[dict[str, Figures]]
    comparisons: list[Comparison]
    findings: list[list[Finding]]

    @classmethod
    def of(cls, runs: Sequence[Run], metric: str, passing: float) -> "Report":
        found = [
            {name: figures(some, passing) for name, some in sections(run.episodes).items()} for run in runs
        ]
        metrics = (name for run in runs for episode in run.episodes for name in episode.metrics)
        known = dict.fromkeys(["reward", *metrics])
        if metric not in known:
            raise InputError(f"no episode has the metric {metric!r}; there are {', '.join(known)}")
        comparisons = [compare(runs[0], other, metric) for other in runs[1:]]
        return cls(runs, metric, found, comparisons, list(map(diagnose, runs)))

    def overview(self) -> Table:
        """One metric for each source, as papers tabulate it."""
        rows: list[tuple[str, list[Estimate | float | None]]] = [
            (name, [run[name].means.get(self.metric) if name in run else None for run in self.figures])
            for name in self._sections
        ]
        averages = [self._average(run, found) for run, found in zip(self.runs, self.figures, strict=True)]
        if any(average is not None for average in averages):
            rows.append(("mean of sources", [*averages]))
        return self.metric, self._names, rows

    def details(self) -> list[Table]:
        """Every figure, with a table for each section."""
        tables = []
        for section in self._sections:
            columns = [run[section].cells() if section in run else {} for run in self.figures]
            names = dict.fromkeys(name for column in columns for name in column)
            rows = [(name, [column.get(name) for column in columns]) for name in names]
            tables.append((section, self._names, rows))
        return tables

    def differences(self) -> list[Table]:
        """Each later run minus the first, on the tasks that both have."""
        return [
            (
                f"{found.run} minus {self.runs[0].name}",
                ["paired tasks", self.metric],
                [(name, [found.tasks[name], difference]) for name, difference in found.differences.items()],
            )
            for found in self.comparisons
        ]

    def to_dict(self) -> dict[str, Any]:
        runs = zip(self.runs, self.figures, self.findings, strict=True)
        return {
            "runs": [
                {
                    "run": run.name,
                    "finished": None if run.planned is None else not run.unfinished,
                    "sections": json_form(sections),
                    "findings": [finding.to_dict() for finding in findings],
                }
                for run, sections, findings in runs
            ],
            "comparisons": json_form(self.comparisons),
        }

    @property
    def _names(self) -> list[str]:
        return [run.name for run in self.runs]

    @property
    def _sections(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.figures for name in run))

    def _average(self, run: Run, found: dict[str, Figures]) -> float | None:
        """The mean of the sources' means, if there are several and each has the metric."""
        sources = {episode.source for episode in run.episodes}
        means = [
            found[name].means[self.metric].mean
            for name in sources
            if name in found and self.metric in found[name].means
        ]
        return fmean(means) if len(means) == len(sources) > 1 else None
