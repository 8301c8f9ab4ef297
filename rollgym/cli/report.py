"""rollgym report"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rollgym.cli.arguments import count_option
from rollgym.cli.terminal import complain, print_table, say
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.analysis.report.comparison import RunComparison
    from rollgym.analysis.report.contents import Report, RunReport
    from rollgym.analysis.report.time_spent import TimeSpent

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
    from rollgym.analysis.report.page.document import render
    from rollgym.analysis.report.reading import read_run
    from rollgym.runs.output import check_output, open_output

    if html:
        check_output(html, runs=folders)
        if html.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{html}: a page is named .html")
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
    for part in contents.parts:
        _print_alerts(part)
    details = contents.details()
    tables = [] if brief else list(details)
    if brief or len(details) > 1 or contents.has_steps:
        tables += contents.overviews()
    for table in tables + contents.differences():
        print_table(*table)
    say(contents.scope)
    for comparison in contents.comparisons:
        _print_changes(comparison)
    for part in contents.parts:
        if part.time and not brief:
            _print_time(part.time, contents.time_title(part))
    for part in contents.parts:
        if part.all_clear and not brief:
            say(part.all_clear)
        prefix = f"{part.run.name}: " if len(contents.parts) > 1 else ""
        for finding in part.findings:
            say(f"\n{prefix}{finding.title}", "bold yellow")
            say(f"  {finding.evidence}")
            say(f"  For example: {'; '.join(episode.label for episode in finding.examples)}")


def _print_alerts(part: "RunReport") -> None:
    if part.run.unfinished:
        say(part.run.unfinished, "bold red")
    if part.failures:
        say(part.failures.title, "bold red")
        say(f"  {part.failures.evidence}")
        for cause in part.failures.causes:
            say(f"  {cause.episodes:,} such as {cause.example.label}: {cause.reason}")


def _print_time(time: "TimeSpent", title: str) -> None:
    print_table(*time.table(title))
    say(time.scope)
    say(time.cache)
    if time.slowest:
        say("The slowest episodes, without their pauses:")
    for slow in time.slowest:
        say(f"  {slow.episode.label}: {slow.words}")
    if time.bottleneck:
        say(time.bottleneck.line, "bold")
    say("")


def _print_changes(comparison: "RunComparison") -> None:
    if not comparison.differences:
        say(f"\n{comparison.run}: no task in common")
        return
    fell, rose = comparison.tasks_that("fell"), comparison.tasks_that("rose")
    say(f"\n{comparison.run}: {len(rose)} tasks rose and {len(fell)} fell")
    for change in fell[:_CHANGES_SHOWN] + rose[:_CHANGES_SHOWN]:
        say(f"  {change.label}: {change.before:.3f} to {change.after:.3f}")
    if max(len(fell), len(rose)) > _CHANGES_SHOWN:
        say("  --json lists them all")
