"""Writes a value that the solution gave, for the report of a failure.

`repr` would not do. It asks the solution about its own objects, and takes very long on some data, so a
wrong answer could become a timeout.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from .. import nodes
from . import values
from .proxies import Proxy, ProxyClass

_MOST_CHARACTERS = 1000
_BRACKETS: dict[Any, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
    deque: ("deque([", "])"),
}


def shown(value: Any) -> str:
    """The start of what `repr` would give. An object of the solution's own class is only named."""
    sys.set_int_max_str_digits(_MOST_CHARACTERS)
    text = ""
    for piece in _pieces(value):
        text += piece
        if len(text) > _MOST_CHARACTERS:
            return f"{text[:_MOST_CHARACTERS]}..."
    return text


def _pieces(value: Any) -> Iterator[str]:
    kind = type(value)
    # A subclass's proxy holds a copy of the data, which only the base's own methods read.
    base = next((base for base in (dict, *_BRACKETS) if issubclass(kind, base)), None)
    if base is dict:
        yield from _listed("{", (_entry(*item) for item in dict.items(value)), "}")
    elif base is set and not set.__len__(value):
        yield "set()"
    elif base is tuple and tuple.__len__(value) == 1:
        yield from _listed("(", map(_pieces, tuple.__iter__(value)), ",)")
    elif base:
        opening, closing = _BRACKETS[base]
        yield from _listed(opening, map(_pieces, base.__iter__(value)), closing)
    elif kind in (nodes.ListNode, nodes.TreeNode):
        yield from _listed(f"{kind.__name__}(", map(_pieces, vars(value).values()), ")")
    else:
        yield _single(value)


def _entry(key: Any, value: Any) -> Iterator[str]:
    yield from _pieces(key)
    yield ": "
    yield from _pieces(value)


def _listed(opening: str, items: Iterable[Iterator[str]], closing: str) -> Iterator[str]:
    yield opening
    for number, pieces in enumerate(items):
        if number:
            yield ", "
        yield from pieces
    yield closing


def _single(value: Any) -> str:
    kind = type(value)
    if kind in (str, bytes, bytearray):
        return repr(value[:_MOST_CHARACTERS])
    try:
        if _holds_no_objects(value):
            return repr(value)
    except ValueError:
        return f"<a very long {kind.__name__}>"
    return f"<{kind.__name__} object>"


def _holds_no_objects(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, Proxy | ProxyClass) or kind is slice:
        return False
    name = values.copied_as(kind)
    if name in ("numpy.ndarray", "numpy.generic", "numpy.MaskedArray"):
        return not value.dtype.hasobject and value.size <= _MOST_CHARACTERS
    return kind in values.SCALARS or (name in values.VALUES and name != "time.struct_time")
