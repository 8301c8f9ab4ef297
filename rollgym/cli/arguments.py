"""Arguments that several commands share, and reading them from a YAML file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rollgym.data.columns import plain_name
from rollgym.data.repeated_keys import RepeatedKey, check_unique, load_json
from rollgym.data.settings import read_mapping
from rollgym.envs.spec import BUILT_IN, EnvSpec, make_env
from rollgym.errors import InputError

EnvName = Annotated[
    str,
    typer.Argument(metavar="ENV", help=f"{', '.join(BUILT_IN)}, mix, package.module:Class or file.py:Class."),
]
TaskPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--tasks", metavar="FILE", help="A data file, folder or glob, unless ENV generates tasks. Repeatable."
    ),
]
Calls = Annotated[
    str,
    typer.Option(
        help="How tools are called: tags, auto for the model's own format, hermes, llama or file.py:function."
    ),
]
TemplateArgs = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="An argument for the chat template. Repeatable.")
]
WritersTokenizer = Annotated[
    str | None, typer.Option(help="The model whose thought markers and call format the responses have.")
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

#: Keys of the file that hold a mapping, and the repeatable flag that each stands for.
_MAPPINGS = {"set": "--set", "options": "--set", "template_args": "--template-arg", "columns": "--column"}


def count_option(help: str, *flags: str) -> Any:
    return typer.Option(*flags, min=1, metavar="N", help=help)


def load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the flags' defaults, so that a flag overrides the file."""
    if path is None:
        return None
    typed, spelled = read_mapping(path), read_mapping(path, typed=False)
    flags = {flag.lstrip("-").replace("-", "_"): p for p in context.command.params for flag in p.opts}
    known = sorted((flags.keys() | _MAPPINGS.keys()) - {"env", "config", "template_arg", "column"})
    try:
        check_unique(map(plain_name, spelled))
    except RepeatedKey as error:
        raise InputError(f"{path}: {error}") from None

    context.default_map = {}
    for key, value in spelled.items():
        name = plain_name(key)
        if name not in known:
            raise InputError(f"{path}: no setting {key!r}. The settings: {', '.join(known)}")
        if value is None:
            continue
        if name in _MAPPINGS:
            if not isinstance(value, dict):
                raise InputError(f"{path}: `{key}` must be a mapping, not {value!r:.60}")
            # A column may be called No or 1.10.
            context.meta.setdefault(_MAPPINGS[name], {}).update(value if name == "columns" else typed[key])
            continue
        flag = flags[name]
        # As text, a value gets the same checks as on the command line.
        items = list(map(str, value if isinstance(value, list) else [value]))
        context.default_map[str(flag.name)] = items if flag.multiple else ",".join(items)
    return path


Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE.yaml", callback=load_config, is_eager=True, help="Defaults for these flags."),
]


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


def env_spec(context: typer.Context, name: str, given: list[str] | None) -> EnvSpec:
    return make_env(name, **assignments(context, "--set", given, typed=False))


def column_names(context: typer.Context, given: list[str] | None) -> dict[str, str]:
    names = assignments(context, "--column", given, typed=False)
    return {str(ours): str(theirs) for ours, theirs in names.items()}
