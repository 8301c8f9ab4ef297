"""Checks an environment's options against its `Options` class."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import msgspec

from rollgym.core.secrets.hiding import remember
from rollgym.errors import InputError

_LEADING_ZEROS = re.compile(r"^(-?)0+(?=[0-9])")


def parse_options(kind: type[Any], given: Mapping[str, Any], env_name: str) -> Any:
    """Text is converted to each option's type, so that `--set` and Python take the same values."""
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct)):
        raise InputError(f"{env_name}.Options must be a dataclass or a msgspec.Struct")
    info: Any = msgspec.inspect.type_info(kind)
    known = [field.name for field in info.fields]
    for name in given:
        if name not in known:
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            listing = ", ".join(known) or "none"
            raise InputError(f"{env_name} has no option {name!r}.{guess} Its options: {listing}")
    values = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in given.items()}
    for field in info.fields:
        # msgspec takes only JSON's spelling of a number, which 010 is not.
        if _is_number(field.type) and isinstance(text := values.get(field.name), str):
            values[field.name] = _LEADING_ZEROS.sub(r"\1", text)
    try:
        options = msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        remember(values)  # which the error may quote
        raise InputError(f"bad option for {env_name}: {str(error).replace('`$.', '`')}") from None
    remember(options)
    return options


def _is_number(kind: msgspec.inspect.Type) -> bool:
    """Whether an option takes numbers, and perhaps None, but nothing else."""
    if isinstance(kind, msgspec.inspect.UnionType):
        return all(_is_number(part) or isinstance(part, msgspec.inspect.NoneType) for part in kind.types)
    return isinstance(kind, msgspec.inspect.IntType | msgspec.inspect.FloatType)
