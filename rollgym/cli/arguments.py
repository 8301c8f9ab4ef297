"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rollgym.data.repeated_keys import RepeatedKey, load_json
from rollgym.errors import InputError

TaskPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--tasks", metavar="FILE", help="A data file, folder or glob, unless ENV generates tasks. Repeatable."
    ),
]
RunsEnv = Annotated[str | None, typer.Option("--env", help="By default the run's own, if that is built in.")]
RunsTasks = Annotated[
    list[Path] | None, typer.Option("--tasks", metavar="FILE", help="By default, the run's own. Repeatable.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An environment option. Repeatable.")
]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=YOURS", help="Such as question=Frage. Repeatable."),
]
SkipBlankAnswers = Annotated[
    bool, typer.Option("--skip-blank-answers", help="Leave out rows without an answer, and count them.")
]


def count_option(help: str, *flags: str) -> Any:
    return typer.Option(*flags, min=1, metavar="N", help=help)


def assignments(context: typer.Context, flag: str, given: list[str] | None, *, typed: bool) -> dict[str, Any]:
    """The KEY=VALUE pairs of a flag, over the file's.

    Lists and objects are JSON; with `typed`, so is the rest.
    """
    values = dict(context.meta.get(flag, {}))
    for assignment in given or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"{flag} takes KEY=VALUE, not {assignment!r}")
        is_json = typed or text.startswith(("[", "{"))
        try:
            values[key] = _json_or_text(text) if is_json else text
        except RepeatedKey as error:
            raise InputError(f"{flag} {key}: {error}") from None
    return values


def _json_or_text(text: str) -> Any:
    try:
        return load_json(text.lower() if text in ("True", "False") else text)
    except RepeatedKey:
        raise
    except ValueError:
        return text


def column_names(context: typer.Context, given: list[str] | None) -> dict[str, str]:
    names = assignments(context, "--column", given, typed=False)
    return {str(ours): str(theirs) for ours, theirs in names.items()}
