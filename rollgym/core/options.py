"""Converts what a user gives into the types that options and settings declare."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from typing import Any

import msgspec
import numpy as np

from rollgym.core.secrets.hiding import remember
from rollgym.errors import InputError

_FIELD_AT_FAULT = re.compile(r" - at `\$\.(\w+)")
_LEADING_ZEROS = re.compile(r"^(-?)0+(?=[0-9])")


def parse_options(kind: type[Any], given: Mapping[str, Any], owner: str) -> Any:
    """Make an instance of `kind` from the values given, or raise `InputError` with every problem.

    Text is converted to each option's type, so that `--set` and Python take the same values.
    """
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct)):
        raise InputError(f"{owner}.Options must be a dataclass or a msgspec.Struct")
    info: Any = msgspec.inspect.type_info(kind)
    types = {field.name: field.type for field in info.fields}
    listing = ", ".join(types) or "none"
    problems = [
        f"{owner} has no option {name!r}.{suggestion(name, types)} Its options: {listing}"
        for name in given
        if name not in types
    ]
    values = {name: _as_typed(value, types[name]) for name, value in given.items() if name in types}
    while True:
        try:
            options = msgspec.convert(values, kind, strict=False)
            break
        except msgspec.ValidationError as error:
            remember(values)  # which the error may quote
            at_fault = _FIELD_AT_FAULT.search(str(error))
            # A complaint about the whole may come only of the values that were dropped.
            if at_fault or not problems:
                cure = '; write it as JSON, such as {"a": "b"}' if "`object`, got `str`" in str(error) else ""
                problems.append(f"bad option for {owner}: {str(error).replace('`$.', '`')}{cure}")
            if not (at_fault and at_fault[1] in values):
                break
            del values[at_fault[1]]
    if problems:
        raise InputError(*problems)
    remember(options)
    return options


def convert(value: Any, kind: Any) -> Any:
    """One value as its declared type. Raises `msgspec.ValidationError`."""
    return msgspec.convert(_as_typed(value, msgspec.inspect.type_info(kind)), kind, strict=False)


def _as_typed(value: Any, kind: msgspec.inspect.Type) -> Any:
    """The value in a form that msgspec takes. It knows only JSON's spelling of a number, which 010 is not."""
    if isinstance(value, str) and _is_number(kind):
        return _LEADING_ZEROS.sub(r"\1", value)
    if isinstance(value, np.generic):
        return value.item()
    return fspath(value) if isinstance(value, PathLike) else value


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(str(name), list(known), 1))


def _is_number(kind: msgspec.inspect.Type) -> bool:
    """Whether an option takes numbers, and perhaps None, but nothing else."""
    if isinstance(kind, msgspec.inspect.UnionType):
        return all(_is_number(part) or isinstance(part, msgspec.inspect.NoneType) for part in kind.types)
    return isinstance(kind, msgspec.inspect.IntType | msgspec.inspect.FloatType)
