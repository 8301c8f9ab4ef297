"""Gives a command its environment and its settings, from flags and from a settings file."""

import inspect
from collections.abc import Callable, Container
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from rollgym.cli.arguments import Assignments, assignments
from rollgym.cli.terminal import complain
from rollgym.core.options import suggestion
from rollgym.core.reading_settings import DECLARED, SECTIONS, Declared, flatten, read_settings, unescaped
from rollgym.data.columns import plain_name
from rollgym.data.json_rows import RepeatedKey, check_unique
from rollgym.data.settings import read_document
from rollgym.envs.spec import BUILT_IN, as_spec
from rollgym.errors import InputError, Problems
from rollgym.trainers.settings_file import read_entries

Command = Callable[..., None]
#: Keys of the file that hold a mapping, and the repeatable flag that each stands for.
_MAPPINGS = {"set": "--set", "options": "--set", "template_args": "--template-arg", "columns": "--column"}
_ONLY_FLAGS = {"config", "column", "template_arg"}
#: Where the file's environment and settings wait in the context.
_FROM_FILE = "settings"


def takes_settings(user: str) -> Callable[[Command], Command]:
    """Give a command the argument ENV, `--set`, `--config`, and a flag for each setting that `user` uses.

    The command's first parameters are its context, the `EnvSpec` and the `Settings`.
    """

    def decorate(command: Command) -> Command:
        context, _, _, *own = inspect.signature(command).parameters.values()
        usable = [one for one in DECLARED.values() if user in one.about.used_by]
        flags = {one.name: _flag(one) for one in usable if one.default != {}}

        @wraps(command)
        def with_settings(context: typer.Context, env: str | None, **arguments: Any) -> None:
            in_file, problems = context.meta.get(_FROM_FILE, {}), Problems()
            env = env or in_file.get("env")
            given = flatten({key: value for key, value in in_file.items() if key != "env"}, problems)
            if unused := [name for name in given if user not in DECLARED[name].about.used_by]:
                complain(f"note: {context.info_name} has no use for the file's {', '.join(unused)}")
            given = {name: value for name, value in given.items() if name not in unused}
            given |= {name: value for name in flags if (value := arguments.pop(name)) not in (None, [], ())}
            given["template_args"] = assignments(
                context, "--template-arg", arguments.pop("template_arg"), typed=True
            )
            if separator := given.get("step_separator"):
                given["step_separator"] = unescaped(separator)
            settings = read_settings(given, [user], problems)
            problems.raise_any()
            if env is None:
                raise InputError(
                    "name an environment: as the first argument, or as `env` in the --config file"
                )
            options = assignments(context, "--set", arguments.pop("options"), typed=False)
            del arguments["config"]
            command(context, as_spec(env, options), settings, **arguments)

        def read_file(context: typer.Context, path: Path | None) -> Path | None:
            if path is not None:
                _read_file([one.name for one in own], context, path)
            return path

        config = typer.Option(metavar="FILE.yaml", callback=read_file, is_eager=True, help=_CONFIG_HELP)
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in (flags | _SHARED | {"config": Annotated[Path | None, config]}).items()
        ]
        parameters = [context, _ENV, *(one.replace(kind=one.KEYWORD_ONLY) for one in own), *added]
        vars(with_settings)["__signature__"] = inspect.Signature(parameters)
        with_settings.__annotations__ = {one.name: one.annotation for one in parameters}
        return with_settings

    return decorate


def _flag(setting: Declared) -> Any:
    """A flag's type and help. Its default is None, so that one which is not given overrides nothing."""
    info = msgspec.inspect.type_info(setting.type)
    kinds = set(map(type, getattr(info, "types", [info])))
    kind: Any = str
    if msgspec.inspect.IntType in kinds:
        kind = int
    elif msgspec.inspect.FloatType in kinds:
        kind = float
    elif setting.default == ():
        kind = list[str]
    shown = (
        ""
        if setting.default in (None, ())
        else f" [default: {str(setting.default).encode('unicode_escape').decode()}]"
    )
    return Annotated[
        kind | None, typer.Option(metavar="N" if kind is int else None, help=setting.about.help + shown)
    ]


def _read_file(own: Container[str], context: typer.Context, path: Path) -> None:
    """Take in a settings file. Its values are defaults, so a flag overrides them.

    `own` names the parameters that the command declares itself.
    """
    typed = spelled = read_document(path)
    if isinstance(typed, dict) and "rollgym" not in typed:
        spelled = read_document(path, typed=False)
    else:
        typed = spelled = _only_entry(path)
    try:
        check_unique(map(plain_name, spelled))
    except RepeatedKey as error:
        raise InputError(f"{path}: {error}") from None

    flags = {
        name: flag
        for name, flag in _flags_of(context.command).items()
        if flag.name in own and name not in _ONLY_FLAGS
    }
    known = [*flags, *_MAPPINGS, *DECLARED, *SECTIONS, "env"]
    every_command = map(_flags_of, getattr(context.find_root().command, "commands", {}).values())
    elsewhere = {name for theirs in every_command if "config" in theirs for name in theirs} - _ONLY_FLAGS
    if unknown := [key for key in spelled if plain_name(key) not in {*known, *elsewhere}]:
        raise InputError(
            *(
                f"{path}: no setting {key!r}.{suggestion(plain_name(key), known)} See --help"
                for key in unknown
            )
        )
    context.default_map = {}
    for key, value in spelled.items():
        if (name := plain_name(key)) not in known:
            complain(f"note: {context.info_name} has no use for the file's {key}")
            continue
        if value is None:
            continue
        if name in _MAPPINGS:
            if not isinstance(value, dict):
                raise InputError(f"{path}: `{key}` must be a mapping, not {value!r:.60}")
            # A column may be called No or 1.10.
            context.meta.setdefault(_MAPPINGS[name], {}).update(value if name == "columns" else typed[key])
        elif flag := flags.get(name):
            # As text, a value gets the same checks as on the command line.
            items = list(map(str, value if isinstance(value, list) else [value]))
            context.default_map[str(flag.name)] = items if flag.multiple else ",".join(items)
        else:
            context.meta.setdefault(_FROM_FILE, {})[name] = value if isinstance(value, str) else typed[key]


def _flags_of(command: Any) -> dict[str, Any]:
    return {
        flag.lstrip("-").replace("-", "_"): parameter
        for parameter in command.params
        for flag in parameter.opts
    }


def _only_entry(path: Path) -> dict[str, Any]:
    """The settings in slime's custom config, or in verl's agent loop file."""
    first, *others = (entry for entry in read_entries(path) if entry.settings is not None)
    if others:
        names = ", ".join(str(entry.name) for entry in (first, *others))
        raise InputError(
            f"{path} has several of rollgym's agent loops ({names}); copy one into a file of its own"
        )
    if not isinstance(first.settings, dict):
        raise InputError(f"{path}: `rollgym` must be a mapping, not {first.settings!r:.60}")
    return first.settings


_ENV_HELP = (
    f"{', '.join(BUILT_IN)}, mix, a name that an installed package gives, package.module:Class or "
    "file.py:Class. By default, the `env` of the --config file."
)
_ENV = inspect.Parameter(
    "env",
    inspect.Parameter.POSITIONAL_OR_KEYWORD,
    default=None,
    annotation=Annotated[str | None, typer.Argument(metavar="ENV", help=_ENV_HELP)],
)
_CONFIG_HELP = (
    "A settings file: a YAML mapping, slime's custom config or verl's agent loop file. Its keys are `env`, "
    "`options`, `columns`, the settings and this command's other flags. A flag overrides it."
)
_SHARED = {
    "template_arg": Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="An argument for the chat template, such as enable_thinking=false. Repeatable.",
        ),
    ],
    "options": Assignments,
}
