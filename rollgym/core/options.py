"""Checks an environment's options against its `Options` class."""

import dataclasses
import difflib
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import msgspec

from rollgym.errors import InputError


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
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"bad option for {env_name}: {str(error).replace('`$.', '`')}") from None
