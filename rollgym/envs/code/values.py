"""JSON for the arguments and results of functions, whose integers may pass Python's limit on digits."""

import json
from decimal import Decimal
from typing import Any

_SHORT = 600  # under the lowest limit that a process can set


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
