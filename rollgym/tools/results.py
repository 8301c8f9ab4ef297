"""Writes what a tool returned as the text that the model reads."""

import json
import re
import sys
from collections import deque
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any, NoReturn

import msgspec
import numpy as np

from rollgym.core.records import MarkedText, Markup
from rollgym.core.secrets.hiding import hide_known

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}[>;,]")


class Unreadable(Exception):
    """Says what was returned, and what to return in its place."""


def result_text(value: Any) -> str:
    """Text stays as it is, and anything else becomes JSON."""
    if isinstance(value, str):
        return value
    plain = msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview), enc_hook=_plainer)
    return json.dumps(plain, ensure_ascii=False, default=_refuse_bytes)


def without_known_secrets(text: str) -> str:
    """A result as the model may read it. What it has read is stored as ids, which are never rewritten."""
    hidden = hide_known(text)
    if hidden is text or not isinstance(text, MarkedText):
        return hidden
    spans = (
        hide_known(span) if isinstance(span, str) else Markup(hide_known(span.text)) for span in text.spans
    )
    return MarkedText.of(tuple(spans))


def _plainer(value: Any) -> Any:
    """The data in a value that msgspec does not know, or else its `str()`."""
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    sqlite3 = sys.modules.get("sqlite3")  # which some builds of Python lack
    if sqlite3 and isinstance(value, sqlite3.Row):
        by_name = dict(zip(value.keys(), value, strict=True))
        # A join can repeat a column's name, and an object would keep only one of its values.
        return by_name if len(by_name) == len(value) else list(value)
    if isinstance(value, KeysView | ValuesView | ItemsView | deque):
        return list(value)
    if hasattr(type(value), "model_dump"):  # pydantic, which need not be installed
        return value.model_dump()
    text = str(value)
    # An error's message is worth reading, whatever objects it mentions.
    if _ADDRESS.search(text) and not isinstance(value, BaseException):
        raise Unreadable(
            f"an object of type {type(value).__name__}, whose text holds a memory address; "
            "return its data as text, a list or a dict"
        )
    return text


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind in "mM":  # which `tolist` may turn into counts of nanoseconds
        return value.astype(str).tolist()
    if value.dtype.kind == "f" and value.dtype != np.float64:
        # Through text, so that a float32's 0.1 does not become 0.10000000149011612.
        return value.astype(str).astype(float).tolist()
    if value.dtype.kind == "c":
        return value.astype(complex).tolist()
    return value.tolist()


def _refuse_bytes(_: bytes) -> NoReturn:
    raise Unreadable("bytes, which a model cannot read; decode them to text")
