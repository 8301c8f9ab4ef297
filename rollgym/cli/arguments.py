"""Arguments that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from rollgym.data.json_rows import RepeatedKey, load_json
from rollgym.errors import InputError

TaskPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--tasks",
        metavar="FILE",
        help="A data file, folder or glob, on disk or at hf://datasets/OWNER/NAME@REVISION/PATH, where the "
        "revision is optional. Not needed if ENV generates its tasks. Repeatable.",
    ),
]
RunsEnv = Annotated[
    str | None,
    typer.Option(
        "--env",
        help="The environment. By default the run's own, if that is a built-in or has an installed name. "
        "Other code runs only if you name it here.",
    ),
]
RunsTasks = Annotated[
    list[Path] | None,
    typer.Option(
        "--tasks",
        metavar="FILE",
        help="The task files, on disk or at hf:// addresses. By default the run's own; a training record "
        "names none. A branch on the Hub is read at the commit that the run recorded. Repeatable.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="An option of the environment. Write a list or a mapping as JSON. Repeatable.",
    ),
]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=YOURS",
        help="Read one of rollgym's columns from one of yours, as in question=Frage. Repeatable.",
    ),
]
SkipBlankAnswers = Annotated[
    bool, typer.Option("--skip-blank-answers", help="Leave out rows without an answer, and count them.")
]
SERVED = ("http://", "https://", "vllm:", "openai:")
ScorerFormatName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="How an episode is laid out for the --scorer: chat by default, pair, response, math-shepherd, "
        "openr, qwen-prm, or a YAML file.",
    ),
]
ScorerTokenizer = Annotated[
    str | None, Option(help="The tokenizer of the --scorer. By default, its model's own.")
]
Reduce = Annotated[
    str | None,
    Option(help="How the --scorer's step scores become one: min by default, last, mean or product."),
]
Device = Annotated[
    str | None,
    Option(help="The device of an hf: policy or scorer. By default, the first of cuda, mps and cpu."),
]
Dtype = Annotated[
    str | None,
    Option(help="The precision of an hf: policy or scorer: float32 by default, bfloat16 or float16."),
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


def scorer_arguments(
    given: Any, layout: str | None, tokenizer: str | None, reduce: str | None
) -> dict[str, Any]:
    """A `Scorer`'s arguments: those of the setting `scorer`, under the flags'. Empty without a scorer."""
    flags = only_given(format=layout, tokenizer=tokenizer, reduce=reduce)
    if not given and flags:
        raise InputError("--scorer-format, --scorer-tokenizer and --reduce have no effect without --scorer")
    if not given:
        return {}
    return (dict(given) if isinstance(given, Mapping) else {"model": given}) | flags


def share_out(flags: dict[str, Any], policy: str, scorer: dict[str, Any]) -> dict[str, Any]:
    """Add `--device`, `--dtype` and `--patience` to the scorer's arguments where they apply to it.

    Returns those that apply to the policy. One that applies to neither is refused.
    """
    for_policy = {}
    for name, value in flags.items():
        kinds = SERVED if name == "patience" else ("hf:",)
        to_scorer = str(scorer.get("model")).startswith(kinds)
        if to_scorer:
            scorer[name] = value
        if policy.startswith(kinds):
            for_policy[name] = value
        elif not to_scorer:
            what = "a server" if name == "patience" else "an hf: model"
            raise InputError(f"--{name} has no effect here: it is for {what}, as the policy or the scorer")
    return for_policy


def only_given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
