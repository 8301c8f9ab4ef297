"""rollgym regrade"""

import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from rollgym.cli.arguments import Assignments, ColumnNames, RunsEnv, RunsTasks, assignments, column_names
from rollgym.cli.terminal import complain, print_summary, progress_bar, show_episodes
from rollgym.errors import RollgymError


def regrade(
    context: typer.Context,
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The run folder to grade again. It is not changed.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="The run folder to make. The same command again resumes.")
    ],
    env: RunsEnv = None,
    tasks: RunsTasks = None,
    tokenizer: Annotated[
        str | None, Option(help="A copy of the run's tokenizer. By default, the one that the run names.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(
            "--shape",
            metavar="SHAPE",
            help="A built-in or file.py:function that reshapes each reward. By default the run's shapes, "
            "if all are built in. Repeatable.",
        ),
    ] = None,
    group_shape: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:FUNCTION",
            help="Reshapes a group's rewards together. Needed if the run had one. Repeatable.",
        ),
    ] = None,
    calls: Annotated[
        str | None,
        Option(metavar="FILE.py:FUNCTION", help="The function that read the run's calls, if one did."),
    ] = None,
    columns: ColumnNames = None,
    options: Assignments = None,
) -> None:
    """Grade a run's episodes again after a reward was mended, with no model."""
    from rollgym.analysis.regrade import regrading
    from rollgym.runs.origin import Sources

    sources = Sources(folder)
    replay = sources.replay(
        env,
        assignments(context, "--set", options, typed=False),
        calls,
        {"shape": shape, "group_shape": group_shape},
    )
    complain(f"grading with {replay.spec.name}")
    listed = sources.tasks(replay.spec, tasks, column_names(context, columns))
    with progress_bar("episodes") as update:
        show = partial(show_episodes, update)
        summary = asyncio.run(
            regrading.regrade(sources, replay, listed, out, tokenizer=tokenizer, progress=show)
        )
    print_summary(summary.to_dict())
    if summary.failed:
        raise RollgymError(
            f"{summary.failed} of {summary.episodes} episodes failed. The last: {summary.last_failure}"
        )
