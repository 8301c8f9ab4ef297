"""Pins what programs may rely on. To add: `python -m tests.test_public_names > tests/public_names.txt`.

A line that goes, or changes other than by a new optional argument, breaks somebody's program.
"""

import enum
import inspect
from importlib import import_module
from pathlib import Path

import msgspec
import typer

from rollgym import make_env
from rollgym.cli import app
from rollgym.envs.mix import MixOptions, RouteSettings
from rollgym.envs.spec import BUILT_IN
from rollgym.trainers.config import Config

MODULES = ("rollgym", *(f"rollgym.trainers.{name}" for name in ("onerec", "slime", "trl", "verl")))


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return text + " async" * inspect.iscoroutinefunction(function)


def members(name, kind):
    yield name + (f" < {kind.__base__.__name__}" if issubclass(kind, Exception) else signature(kind))
    for member, value in inspect.getmembers_static(kind):
        ours = any(member in vars(base) for base in kind.__mro__ if base.__module__.startswith("rollgym"))
        if ours and not member.startswith("_") and member not in getattr(kind, "__struct_fields__", ()):
            function = getattr(value, "__func__", value)
            yield f"{name}.{member}{signature(function) if inspect.isfunction(function) else ''}"


def surface():
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(path, value) if inspect.isclass(value) else [path + signature(value)]
    settings = {name: make_env(name).env_class.Options for name in BUILT_IN}
    settings |= {"mix": MixOptions, "a route of mix": RouteSettings, "trainers": Config}
    for name, kind in settings.items():
        for field in msgspec.structs.fields(kind):
            yield f"{name}: {field.name}" + (
                "" if field.default is msgspec.NODEFAULT else f"={field.default!r}"
            )
    yield from (f"gymnasium: {name}" for name, _ in BUILT_IN.values() if name)
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for flag in command.params:
            default = flag.default.value if isinstance(flag.default, enum.Enum) else flag.default
            plain = isinstance(default, str | int | float)
            yield f"rollgym {name} {'/'.join(flag.opts + flag.secondary_opts)}" + (
                f"={default!r}" if plain else ""
            )


def test_the_public_names_and_signatures_are_those_released():
    assert list(surface()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
