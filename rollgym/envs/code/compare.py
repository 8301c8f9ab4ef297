"""Compares what a program printed or returned with what was expected. Whatever cannot be read is wrong."""

import json
import math
import re
from decimal import Decimal
from typing import Any

# With a little more, so that rounding does not fail a difference of exactly 1e-6.
_TOLERANCE = 1e-6 + 1e-15
_FRACTION = re.compile(rb"[+-]?(?:\d*+\.\d++(?:[eE][+-]?\d++)?|\d++[eE]-\d++)")
_NUMBER = re.compile(rb"[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?")
_SHORT = 600  # under the lowest limit that a process can set


def same_output(output: bytes, expected: bytes, *, ignore_case: bool = False) -> bool:
    """Token by token. Only a decimal fraction has a tolerance, so integers are compared as text."""
    if output == expected:
        return True
    if ignore_case:
        output, expected = _folded(output), _folded(expected)
    wanted = expected.split()
    got = output.split(None, len(wanted))  # so that a flood is not split to its end
    return got == wanted or (len(got) == len(wanted) and all(map(_same_token, got, wanted)))


def same_result(result: bytes, expected: bytes, *, wrapped: bool = False, ignore_case: bool = False) -> bool:
    """Both are JSON. With `wrapped`, the expected list's only item is right too."""
    if result == expected:
        return True
    try:
        got, wanted = loads(result), loads(expected)
        return _same(got, wanted, ignore_case) or (wrapped and _same(got, wanted[0], ignore_case))
    except (ValueError, RecursionError, OverflowError):
        return False


def _folded(data: bytes) -> bytes:
    return data.decode(errors="surrogateescape").casefold().encode(errors="surrogateescape")


def _same_token(got: bytes, wanted: bytes) -> bool:
    if got == wanted:
        return True
    return bool(_FRACTION.fullmatch(wanted) and _NUMBER.fullmatch(got)) and _close(float(got), float(wanted))


def _close(got: float, wanted: float) -> bool:
    finite = math.isfinite(got) and math.isfinite(wanted)
    return finite and abs(got - wanted) <= _TOLERANCE * max(1.0, abs(wanted))


def _same(got: Any, wanted: Any, fold: bool) -> bool:
    if got == wanted:
        return True
    match got, wanted:
        case list(), list():
            return len(got) == len(wanted) and all(
                _same(*pair, fold) for pair in zip(got, wanted, strict=True)
            )
        case dict(), dict():
            return got.keys() == wanted.keys() and all(_same(got[key], wanted[key], fold) for key in got)
        case str(), str():
            return fold and got.casefold() == wanted.casefold()
        case int() | float(), float():
            return _close(got, wanted)
    return False


def loads(text: str | bytes, **options: Any) -> Any:
    """A very long integer becomes a Decimal, which takes linear time where `int` takes quadratic."""
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError:
        raise
    except ValueError:
        return json.loads(
            text, parse_int=lambda digits: (int if len(digits) < _SHORT else Decimal)(digits), **options
        )


def dumps(value: Any) -> bytes:
    """JSON for arguments and results, whose integers may pass Python's limit on digits."""
    try:
        return json.dumps(value).encode()
    except TypeError:
        match value:
            case Decimal():
                return str(value).encode()
            case list() | tuple():
                return b"[%s]" % b", ".join(map(dumps, value))
            case dict():
                return b"{%s}" % b", ".join(dumps(str(k)) + b": " + dumps(v) for k, v in value.items())
        raise
