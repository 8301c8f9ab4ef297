"""rollgym report"""

import json
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rollgym.cli.arguments import count_option
from rollgym.cli.terminal import complain, print_table, progress_bar, say
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.analysis.report.comparison import RunComparison
    from rollgym.analysis.report.contents import Report, RunReport
    from rollgym.analysis.report.reading import LoadedRun, RunReader
    from rollgym.analysis.report.scanning import Scan
    from rollgym.analysis.report.time_spent import TimeSpent

_CHANGES_SHOWN = 10
_WATCHED_PAGE = "report.html"


def report(
    folders: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="Run folders or verl's dumps. Each is compared with the first."),
    ],
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page, with an episode viewer.")
    ] = None,
    table: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the runs by source, as .csv, .md or .tex.")
    ] = None,
    metric: Annotated[
        str | None, Option(help="Tabulate and compare only this, such as exact_match or pass@4.")
    ] = None,
    passing: Annotated[float, Option(help="The reward that counts as a pass, for pass@k.")] = 1.0,
    scan: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:NAME",
            help="Flag the episodes for which a function of a Trajectory, or a Judge, is true. Repeatable.",
        ),
    ] = None,
    watch: Annotated[
        bool,
        Option(
            "--watch",
            help=f"Keep the page current until the runs end. It is DIR/{_WATCHED_PAGE} without --html.",
        ),
    ] = False,
    validation: Annotated[
        Path | None, Option(metavar="DIR", help="verl's validation dumps, for the first run.")
    ] = None,
    browse: Annotated[int, count_option("About how many episodes the page holds.")] = 1000,
    as_json: Annotated[bool, Option("--json", help="Print everything as one object.")] = False,
) -> None:
    """Show what happened in some runs, and what looks wrong."""
    from rollgym.analysis.report.contents import Report
    from rollgym.analysis.report.page.document import render
    from rollgym.analysis.report.reading import RunReader
    from rollgym.analysis.report.scanning import load_scans
    from rollgym.analysis.report.tables import table_writer
    from rollgym.runs.output import check_output

    first, *others = folders
    if html:
        check_output(html, runs=folders)
        if html.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{html}: a page is named .html")
    if table:
        as_table = table_writer(table)
        check_output(table, runs=folders)
    readers = [RunReader(first, [validation] if validation else []), *map(RunReader, others)]
    scans = load_scans(scan or [])

    def report_on(runs: "list[LoadedRun]") -> Report:
        for one in scans:
            _cover(one, runs)
        return Report.of(runs, metric or "reward", passing, [one.check for one in scans])

    if watch:
        contents = _watch(readers, report_on, html or first / _WATCHED_PAGE, browse)
    else:
        contents = report_on([reader.read() for reader in readers])
    if contents is None:
        return
    if as_json:
        print(json.dumps(contents.to_dict()))
    else:
        _print(contents, brief=metric is not None)
    if html and not watch:
        _write(html, render(contents, browse))
    if table:
        _write(table, as_table(contents))


def _write(path: Path, text: str) -> None:
    from rollgym.runs.output import write_output

    write_output(path, text)
    complain(f"wrote {path}")


def _cover(scan: "Scan", runs: "list[LoadedRun]") -> None:
    from rollgym.analysis.report.scanning import SCANS

    for run in runs:
        with progress_bar(scan.flag) as update:
            cached = scan.cover(run, lambda done, total: update(done, total, 0))
        if cached:
            complain(f"{scan.flag}: {cached:,} verdicts came from the cache in {run.folder / SCANS}")


def _watch(
    readers: "list[RunReader]", report_on: "Callable[[list[LoadedRun]], Report]", path: Path, browse: int
) -> "Report | None":
    """Returns the last report, if there was one."""
    from rollgym.analysis.report.following import follow
    from rollgym.analysis.report.page.live import LivePage

    page, latest = LivePage(path, browse), None

    def show(runs: "list[LoadedRun]") -> None:
        nonlocal latest
        page.show(contents := report_on(runs))
        if latest is None:
            complain(f"keeping {page.url} current; stop with Ctrl-C")
        latest = contents
        complain("; ".join(map(_state_of, contents.parts)))

    # So that the page is left whole, and the file beside it removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with page, suppress(KeyboardInterrupt):
            follow(readers, show, lambda reason: complain(f"waiting: {reason}"))
    finally:
        signal.signal(signal.SIGTERM, before)
    return latest


def _state_of(part: "RunReport") -> str:
    titles = "".join(f". {finding.title}" for finding in part.findings)
    return f"{part.run.name}: {len(part.run.episodes):,} episodes{titles}"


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
        prefix = f"{part.run.name}: " if len(contents.parts) > 1 else ""
        for finding in part.findings:
            say(f"\n{prefix}{finding.title}", "bold yellow")
            say(f"  {finding.evidence}")
            say(f"  For example: {'; '.join(episode.label for episode in finding.examples)}")
            if finding.flag:
                print_table(*part.shares_table(finding.flag))
        say("\n".join(["", *part.coverage]))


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
    say("\n".join(["", *comparison.setup]))
    if not comparison.differences:
        say(f"\n{comparison.run}: no task in common")
        return
    fell, rose = comparison.tasks_that("fell"), comparison.tasks_that("rose")
    say(f"\n{comparison.run}: {len(rose)} tasks rose and {len(fell)} fell")
    for change in fell[:_CHANGES_SHOWN] + rose[:_CHANGES_SHOWN]:
        say(f"  {change.label}: {change.before:.3f} to {change.after:.3f}")
    if max(len(fell), len(rose)) > _CHANGES_SHOWN:
        say("  --json lists them all")
