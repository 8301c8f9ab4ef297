"""What a run folder may choose by itself. It may come from anyone, so it never chooses code to run.

An option may name a file to import, a command, a guard to drop or an address to send a key to. So one
that holds text is the user's to give, unless it is known here to be only data.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
from msgspec import inspect

from rollgym.envs.env import Env
from rollgym.envs.spec import BUILT_IN
from rollgym.formats.calls import NAMED

#: The built-ins' options whose text is only data. A retriever's URL is sent no key.
_DATA = {
    "search-r1": ("retriever", "retriever_device"),
    "code": ("tests",),
    "recsys": ("catalog", "titles", "popularity", "template", "reward"),
    "math": ("answer_line",),
    "gymnasium": ("rules", "actions"),
}
_WEAKENS_THE_SANDBOX = ("same_process",)


def names_code(name: object) -> bool:
    """Whether a shape or a Gymnasium id starts with a module or a file to import."""
    return ":" in str(name)


def is_built_in_format(calls: str) -> bool:
    return calls in ("tags", "auto", *NAMED)


def options_to_name(
    kind: type[Env] | None, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The stored options that the user must give too. `kind` is None while the class may not be imported."""
    harmless = set(_harmless(kind, {**stored, **given})) if kind else set()
    return {
        name: value
        for name, value in stored.items()
        if value
        and name not in given
        and (name in _WEAKENS_THE_SANDBOX or (_holds_text(value) and name not in harmless))
    }


def _harmless(kind: type[Env], options: Mapping[str, Any]) -> Iterator[str]:
    bases = {f"{base.__module__}:{base.__name__}" for base in kind.__mro__}
    built_ins = [name for name, (_, place) in BUILT_IN.items() if place in bases]
    for name in built_ins:
        yield from _DATA.get(name, ())
    if "gymnasium" in built_ins and not names_code(game := str(options.get("id"))):
        yield "id"
        # Other games may take the name of a module among their arguments.
        spec = gymnasium.registry.get(game)
        if spec and str(spec.entry_point).startswith("gymnasium.envs.toy_text."):
            yield "kwargs"
    for field in getattr(inspect.type_info(kind.Options), "fields", ()):
        if _is_a_choice(field.type) or options.get(field.name) == field.default:
            yield field.name


def _is_a_choice(kind: inspect.Type) -> bool:
    """Whether an option's type lists every value that it takes."""
    if isinstance(kind, inspect.UnionType):
        return all(map(_is_a_choice, kind.types))
    return isinstance(kind, inspect.LiteralType | inspect.EnumType | inspect.NoneType)


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str | dict)
