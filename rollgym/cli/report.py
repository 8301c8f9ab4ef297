"""rollgym report"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rollgym.cli.arguments import count_option
from rollgym.cli.terminal import complain, print_table, say

if TYPE_CHECKING:
    from rollgym.analysis.report.contents import Report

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

    runs = [
        read_run(folder, [validation] if validation and not n else []) for n, folder in enumerate(folders)
    ]
    found = Report.of(runs, metric or "reward", passing)
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        _print(found, brief=metric is not None)
    if html:
        with open_output(html) as file:
            file.write(render(found, browse).encode(errors="replace"))
        complain(f"wrote {html}")


def _print(found: "Report", *, brief: bool) -> None:
    details = found.details()
    for table in (
        *(() if brief else details),
        *[found.overview()] * (brief or len(details) > 1),
        *found.differences(),
    ):
        print_table(*table)
    failed = sum(episode.status == "failed" for run in found.runs for episode in run.episodes)
    say(f"Means have 95% intervals over tasks. {failed} failed episodes are in none of them.")
    for run, _, differences, changed in found.comparisons:
        better = sum(change.after > change.before for change in changed)
        say(
            f"\n{run}: {better} tasks rose and {len(changed) - better} fell"
            if differences
            else f"\n{run}: no task in common"
        )
        for source, task_id, before, after in changed[:_CHANGES_SHOWN]:
            say(f"  {source}/{task_id}: {before:.3f} to {after:.3f}")
        if len(changed) > _CHANGES_SHOWN:
            say("  --json lists them all")
    for each, findings in zip(found.runs, found.findings, strict=True):
        if not findings and not brief:
            say(f"None of the known faults shows in {each.name}.")
        for finding in findings:
            say(f"\n{f'{each.name}: ' * (len(found.runs) > 1)}{finding.title}", "bold yellow")
            say(f"  {finding.evidence}")
            say(f"  For example: {'; '.join(episode.label for episode in finding.examples)}")
