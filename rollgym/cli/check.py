"""rollgym check"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rollgym.cli.arguments import ColumnNames, column_names, count_option
from rollgym.cli.terminal import print_table, say


def check(
    context: typer.Context,
    settings: Annotated[
        Path,
        Argument(
            metavar="SETTINGS", help="slime's custom config, verl's agent loop file, or a plain mapping."
        ),
    ],
    tasks: Annotated[
        list[Path] | None,
        Option(
            "--tasks", metavar="FILE", help="The trainer's rows, on disk or at an hf:// address. Repeatable."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="The model whose chat template must play each route.")
    ] = None,
    nodes: Annotated[int, count_option("With several, a loopback address fails the check.")] = 1,
    limit: Annotated[int | None, count_option("Read only the first N rows of each file.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long a route or a scorer may take to open.")] = 30.0,
    columns: ColumnNames = None,
) -> None:
    """Check a trainer's rollgym settings, rows and services, before a GPU is taken.

    Each environment, tool server and scorer must open, search-r1's retriever must answer, and `record` must
    be writable. Every row must be readable and have a route, and the call tags that its prompt asks for must
    agree with `calls`. A plain mapping's rows are also checked by TRL's rules, if they have a `prompt`.

    An address in an environment's code is tried, but is not checked for loopback. A column that is renamed
    here needs the new name in the trainer's rows too.

    The exit status is 0 if the check passed, 1 if it failed, and 2 if a file cannot be read.
    """
    from rollgym.data.hub import find_files, hub_address
    from rollgym.runs.runner import run_on_fast_loop
    from rollgym.trainers.check.checking import Check

    files: list[Path] = []
    for given in tasks or ():
        files += find_files([address], {}).paths if (address := hub_address(given)) else [given]
    checking = Check(files, column_names(context, columns), limit, tokenizer, nodes, seconds)
    findings = run_on_fast_loop(checking.run(settings))
    if findings.rows:
        rows = [(source, (route, count)) for (source, route), count in sorted(findings.rows.items())]
        print_table("source", ("environment", "rows"), rows)
    for line in findings.passed:
        say(f"ok: {line}")
    for line in findings.notes:
        say(f"note: {line}", "yellow")
    for line in findings.problems:
        say(f"problem: {line}", "red")
    if count := len(findings.problems):
        say(f"check failed: {count} {'problem' if count == 1 else 'problems'}, listed above", "bold red")
        raise typer.Exit(1)
    say("check passed", "bold green")
