"""Pins what the manual shows. To add: `python -m tests.test_public_names > tests/public_names.txt`.

A line that goes, or changes other than by a new optional argument, breaks somebody's program.
"""

import enum
import inspect
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path

import msgspec
import typer

from rollgym import Policy, make_env
from rollgym.cli import app
from rollgym.core.reading_settings import DECLARED
from rollgym.envs.mix import MixOptions, RouteSettings
from rollgym.envs.spec import BUILT_IN
from tests.support import ROOT

MODULES = ("rollgym", *(f"rollgym.trainers.{name}" for name in ("onerec", "slime", "trl", "verl")))


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return text + " async" * inspect.iscoroutinefunction(function)


@cache
def manual():
    """Every name and flag that the user's pages and the examples show as code."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    text = " ".join(page.read_text() for page in pages if page.name != "architecture.md")
    return {
        *re.findall(r"(?:[.`]|def |import |\n +)(\w+)", text),
        *re.findall(r"\b[A-Z]\w+|\w+_\w+", text),
    } | set(re.findall(r"--?[\w-]+", text))


def members(name, kind, public):
    """A member is pinned on the first public class that has it."""
    parent = next((base for base in kind.__mro__[1:] if base in public), object)
    if issubclass(kind, Exception):
        yield f"{name} < {next(b for b in kind.__mro__[1:] if b in public or b is Exception).__name__}"
    else:
        yield name + ("" if parent is not object and kind.__init__ is parent.__init__ else signature(kind))
    fields = getattr(kind, "__struct_fields__", ())
    for member, value in inspect.getmembers_static(kind):
        ours = any(member in vars(base) for base in kind.__mro__ if base.__module__.startswith("rollgym"))
        if (
            ours
            and member in manual()
            and not (member[0] == "_" or member in fields or hasattr(parent, member))
        ):
            function = getattr(value, "__func__", value)
            yield f"{name}.{member}{signature(function) if inspect.isfunction(function) else ''}"


def surface():
    for module in map(import_module, MODULES):
        values = {name: getattr(module, name) for name in sorted(module.__all__) if name in manual()}
        for name, value in values.items():
            path = f"{module.__name__}.{name}"
            yield from (
                members(path, value, values.values())
                if inspect.isclass(value)
                else [path + signature(getattr(value, "function", value))]
            )
    options = {name: make_env(name).env_class.Options for name in BUILT_IN}
    for name, kind in (options | {"mix": MixOptions, "a route of mix": RouteSettings}).items():
        for field in msgspec.structs.fields(kind):
            yield f"{name}: {field.name}" + (
                "" if field.default is msgspec.NODEFAULT else f"={field.default!r}"
            )
    for name, setting in DECLARED.items():
        yield f"setting: {name}={setting.default!r}, for {', '.join(sorted(setting.about.used_by))}"
    yield from (f"gymnasium: {name}" for name, _ in BUILT_IN.values() if name)
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        derived = DECLARED if "config" in [flag.name for flag in command.params] else ()
        for flag in command.params:
            spellings = flag.opts + flag.secondary_opts
            if (flag.name in derived and flag.default is None) or manual().isdisjoint(spellings):
                continue
            default = flag.default.value if isinstance(flag.default, enum.Enum) else flag.default
            plain = isinstance(default, str | int | float)
            yield f"rollgym {name} {'/'.join(spellings)}" + (f"={default!r}" if plain else "")


def test_the_public_names_and_signatures_are_those_released():
    assert list(surface()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def has_docstring(value):
    # A dataclass or named tuple that has none is given its signature as one.
    return bool(value.__doc__) and not value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")


def undocumented(name, value):
    """An override may rely on the docstring of what it overrides. Plain attributes cannot have one."""
    if not has_docstring(value):
        yield name
    bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("rollgym")]
    for member in sorted({member for base in bases for member in vars(base) if not member.startswith("_")}):
        versions = [getattr(base, member) for base in bases if member in vars(base)]
        is_code = callable(versions[0]) or isinstance(versions[0], property | cached_property)
        if is_code and not any(map(has_docstring, versions)):
            yield f"{name}.{member}"


def test_every_public_name_has_a_docstring():
    missing = []
    for module in map(import_module, MODULES):
        for name in module.__all__:
            missing += undocumented(f"{module.__name__}.{name}", getattr(module, name))
    assert missing == []


def test_a_missing_docstring_is_found():
    @dataclass
    class Bare(Policy):
        __module__ = "rollgym.bare"
        size = property(lambda self: 0)

        async def generate(self, request): ...

        @classmethod
        def make(cls): ...

    assert list(undocumented("Bare", Bare)) == ["Bare", "Bare.make", "Bare.size"]


if __name__ == "__main__":
    print(*surface(), sep="\n")
