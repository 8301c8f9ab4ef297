"""A task's gold answer as short text, to store with an episode for whoever reads it later."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from rollgym.core.task import valid_text

_CHARACTERS = 1000


def gold_text(answer: Any) -> str | None:
    """The answer in about 1,000 characters at most. A list of texts has one on each line.

    An answer may be any object, such as 100 MB of tests, so only as much of it is read as can be shown.
    """
    if answer is None:
        return None
    if isinstance(answer, str):
        text = answer
    elif isinstance(answer, list | tuple) and all(isinstance(item, str) for item in answer[:_CHARACTERS]):
        text = "\n".join(shortened(item, _CHARACTERS) for item in answer[:_CHARACTERS])
    else:
        text = _BRIEF.repr(answer)
    return valid_text(shortened(text, _CHARACTERS)) or None


def shortened(text: str, most: int) -> str:
    """The text, or if it has over `most` characters, its start and its end. A solution ends in its answer."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [...] {text[-most // 2 :]}"


class _Brief(reprlib.Repr):
    """`reprlib` bounds only the built-in containers, and would write out any other object in full."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxdict = self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = 12
        self.maxstring = self.maxlong = 200

    def repr1(self, x: Any, level: int) -> str:
        try:
            return super().repr1(x, level)
        except Exception:  # an answer that cannot be shown must not cost the episode
            return f"<{type(x).__name__}>"

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, bytes | bytearray):
            return repr(x[: self.maxstring]) + ("..." if len(x) > self.maxstring else "")
        if isinstance(x, Mapping):
            return self.repr_dict(dict(x), level)
        if isinstance(x, list | tuple):
            return self.repr_list(list(x[: self.maxlist + 1]), level)
        if names := field_names(x):
            return type(x).__name__ + self.repr_dict({name: getattr(x, name) for name in names}, level)
        text = str(x)
        # An address in memory would make two plays of one episode differ.
        return f"<{type(x).__name__}>" if " at 0x" in text else shortened(text, _CHARACTERS)


def field_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, Struct):
        return value.__struct_fields__
    return tuple(field.name for field in dataclasses.fields(value)) if dataclasses.is_dataclass(value) else ()


_BRIEF = _Brief()
