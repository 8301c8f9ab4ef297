"""Pins what the reference shows. To add: `python -m tests.test_public_names > tests/public_names.txt`.

A line that goes, or changes other than by a new optional argument, breaks somebody's program.
"""

import enum
import inspect
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

import msgspec

from docs.make_reference import (
    TRAINERS,
    built_in_options,
    commands,
    own_flags,
    public_names,
    public_parent,
    shown_members,
)
from rollgym import Policy
from rollgym.core.reading_settings import DECLARED
from rollgym.envs.mix import RouteSettings
from rollgym.envs.spec import BUILT_IN

MODULES = ("rollgym", *(f"rollgym.trainers.{name}" for name in sorted(TRAINERS)))
#: Promised by a release, although the reference has no need of them.
ALSO_PINNED = {"Engine": ["of"], "EnvSpec": ["routes"]}


def signature(function):
    """Without annotations, whose spelling depends on Python's version."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return text + " async" * inspect.iscoroutinefunction(function)


def members(name, kind):
    """A member is pinned on the first public class that has it. A struct's signature pins its fields."""
    parent = public_parent(kind)
    if issubclass(kind, Exception):
        yield f"{name} < {(parent or Exception).__name__}"
    else:
        yield name + ("" if parent and kind.__init__ is parent.__init__ else signature(kind))
    names = {*(member.name for member in shown_members(kind)), *ALSO_PINNED.get(kind.__name__, ())}
    for member in sorted(names.difference(getattr(kind, "__struct_fields__", ()))):
        value = inspect.getattr_static(kind, member, None)
        function = getattr(value, "__func__", value)
        yield f"{name}.{member}{signature(function) if inspect.isfunction(function) else ''}"


def surface():
    for module in MODULES:
        for name, value in sorted(public_names(module).items()):
            if inspect.isclass(value):
                yield from members(f"{module}.{name}", value)
            else:
                yield f"{module}.{name}{signature(getattr(value, 'function', value))}"
    for name, kind in (built_in_options() | {"a route of mix": RouteSettings}).items():
        for field in msgspec.structs.fields(kind):
            yield f"{name}: {field.name}" + (
                "" if field.default is msgspec.NODEFAULT else f"={field.default!r}"
            )
    for name, setting in DECLARED.items():
        yield f"setting: {name}={setting.default!r}, for {', '.join(sorted(setting.about.used_by))}"
    yield from (f"gymnasium: {name}" for name, _ in BUILT_IN.values() if name)
    for name, command in sorted(commands().items()):
        for flag in own_flags(command):
            spellings = flag.opts + flag.secondary_opts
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
