"""What a cell holds, however a format or a data loader has spelled it."""

import ast
import re
import warnings
from decimal import Decimal
from typing import Any

from rollgym.data import bounds
from rollgym.data.json_rows import RepeatedKey, check_unique, load_json

#: What people type into a cell that they mean to leave empty.
_NOTHING = ("none", "null", "nan", "n/a", "na", "-", "<noinput>")
#: A float keeps any number of so many digits.
_FLOAT_DIGITS = 15
# Strings are matched whole, so that nothing inside one is rewritten.
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|[]}])(?P<gap>\s++(?=['"{[]))?"""
    r"""|\barray(?=\()|,\s*+dtype=[\w<']++""",
    re.S,
)


def plain(value: Any) -> Any:
    """Data loaders turn lists and numbers into NumPy's, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def unpack(value: Any) -> Any:
    """Parse a list or object that was stored as JSON or Python-literal text; leave the rest alone."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (load_json, _literal):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = parse(value.strip())
        except RepeatedKey:
            raise
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            if value.count("[") + value.count("{") > bounds.DEPTH and bounds.is_too_deep(parsed):
                raise bounds.too_deep()
            return parsed
    return value


def _literal(text: str) -> Any:
    """pandas saves arrays as NumPy prints them, and Python would read `['a' 'b']` as `['ab']`."""
    tree = ast.parse(_NUMPY.sub(_as_python, text), mode="eval")
    value = ast.literal_eval(tree)
    if "{" in text:
        for node in ast.walk(tree):
            if isinstance(node, ast.Dict):
                check_unique(key.value for key in node.keys if isinstance(key, ast.Constant))
    return value


def _as_python(numpy_text: re.Match[str]) -> str:
    """Puts a comma between items, and drops the words `array` and `dtype`."""
    item = numpy_text["item"] or ""
    return f"{item}," if numpy_text["gap"] else item


def to_name(value: Any) -> str:
    """An id, a source or an answer as text. Tables with gaps store whole numbers as floats."""
    if type(value) is int or (type(value) is str and value.isascii()):
        return str(value).strip()
    return str(as_typed(value)).strip().encode(errors="backslashreplace").decode()


def as_typed(value: Any) -> Any:
    """A whole float as the integer that was typed. `int(6.02e23)` has its binary digits instead."""
    if not (isinstance(value, float) and value.is_integer()):
        return value
    shortest = Decimal(repr(float(value))).normalize()
    return int(shortest if len(shortest.as_tuple().digits) <= _FLOAT_DIGITS else value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def holds_nothing(value: Any) -> bool:
    """Whether an optional cell is blank, says that it is, or is a list or object of such."""
    value = unpack(value)
    if isinstance(value, dict | list | tuple):
        return all(map(holds_nothing, value.values() if isinstance(value, dict) else value))
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def golds_in(value: Any) -> list[Any]:
    """The answers in a cell that may hold one, a list, or verl's object. Blank ones are left out."""
    match unpack(value):
        case {"ground_truth": inner} | {"target": inner} | {"text": inner}:
            return golds_in(inner)
        case [*items]:
            return [item for item in items if not is_blank(item)]
    return [] if is_blank(value) else [value]
