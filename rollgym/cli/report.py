"""rollgym report"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rollgym.cli.arguments import count_option
from rollgym.cli.terminal import complain, print_table, say

if TYPE_CHECKING:
    from rollgym.analysis.report.contents import Report
    from rollgym.analysis.report.statistics import Comparison

_CHANGES_SHOWN = 10


def report(
    folders: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="Run folders or verl's dumps. Each is compared with the first."),
    ],
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page, with an episode viewer.")
    ] = None,
    metric: Annotated[str | None, Option(help="Tabulate and compare only this, such as exact_match.")] = None,
    passing: Annotated[float, Option(help="The reward that counts as a pass, for pass@k.")] = 1.0,
    validation: Annotated[
        Path | None, Option(metavar="DIR", help="verl's validation dumps, for the first run.")
    ] = None,
    browse: Annotated[int, count_option("About how many episodes the page holds.")] = 1000,
    as_json: Annotated[bool, Option("--json", help="Print everything as one object.")] = False,
) -> None:
    """Show what happened in some runs, and what looks wrong."""
    from rollgym.analysis.report.contents import Report
    from rollgym.analysis.report.page import render
    from rollgym.analysis.report.reading import read_run
    from rollgym.runs.output import open_output

    first, *others = folders
    runs = [read_run(first, [validation] if validation else []), *map(read_run, others)]
    contents = Report.of(runs, metric or "reward", passing)
    if as_json:
        print(json.dumps(contents.to_dict()))
    else:
        _print(contents, brief=metric is not None)
    if html:
        with open_output(html) as file:
            file.write(render(contents, browse).encode(errors="replace"))
        complain(f"wrote {html}")


def _print(contents: "Report", *, brief: bool) -> None:
    for warning in filter(None, (run.unfinished for run in contents.runs)):
        say(warning, "bold red")
    details = contents.details()
    tables = [] if brief else list(details)
    if brief or len(details) > 1:
        tables.append(contents.overview())
    for table in tables + contents.differences():
        print_table(*table)
    failed = sum(episode.status == "failed" for run in contents.runs for episode in run.episodes)
    say(f"Means have 95% intervals over tasks. {failed} failed episodes are in none of them.")
    for comparison in contents.comparisons:
        _print_changes(comparison)
    for run, findings in zip(contents.runs, contents.findings, strict=True):
        if not findings and not brief:
            say(f"None of the known faults shows in {run.name}.")
        prefix = f"{run.name}: " if len(contents.runs) > 1 else ""
        for finding in findings:
            say(f"\n{prefix}{finding.title}", "bold yellow")
            say(f"  {finding.evidence}")
            say(f"  For example: {'; '.join(episode.label for episode in finding.examples)}")


def _print_changes(comparison: "Comparison") -> None:
    if not comparison.differences:
        say(f"\n{comparison.run}: no task in common")
        return
    changed = comparison.changed
    rose = sum(change.difference > 0 for change in changed)
    say(f"\n{comparison.run}: {rose} tasks rose and {len(changed) - rose} fell")
    for source, task_id, before, after in changed[:_CHANGES_SHOWN]:
        say(f"  {source}/{task_id}: {before:.3f} to {after:.3f}")
    if len(changed) > _CHANGES_SHOWN:
        say("  --json lists them all")
