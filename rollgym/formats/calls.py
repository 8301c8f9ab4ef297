"""Parses the tool calls that models write in their native JSON formats."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from rollgym.core.records import Call
from rollgym.errors import InputError

MAX_CALLS = 16
Parser = Callable[[str], Iterator[Call]]

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;,]*")
_JSON = json.JSONDecoder(strict=False)  # models put raw newlines in code arguments


def _hermes(text: str) -> Iterator[Call]:
    opening, closing = "<tool_call>", "</tool_call>"
    at = 0
    while (start := text.find(opening, at)) >= 0:
        body = start + len(opening)
        # Read as JSON first, since a string in it may hold the closing tag.
        call, end = _read_call(text, _skip(_SPACE, text, body))
        at = end or body
        if end and not text.startswith(closing, _skip(_SPACE, text, end)):
            call = Call(call.name, error=f"expected {closing} right after the JSON object")
        yield call
    if not at and closing in text:
        yield Call("", error=f"{closing} has no {opening} before it")


def _llama(text: str) -> Iterator[Call]:
    _, tagged, after = text.partition("<|python_tag|>")
    text = (after if tagged else text).strip()
    if not tagged and not (text.startswith(("{", "[")) and '"name"' in text):
        return
    if text.startswith("["):
        text = text[1:].removesuffix("]")
    at: int | None = _skip(_SPACE, text, 0)
    while at is not None:
        call, end = _read_call(text, at)
        yield call
        at = following if end and text.startswith("{", following := _skip(_SEPARATOR, text, end)) else None


_FORMATS: dict[str, Parser] = {"hermes": _hermes, "llama": _llama}


def call_parser(name: str) -> Callable[[str], tuple[Call, ...]] | None:
    """None for "tags", which environments parse themselves."""
    if name == "tags":
        return None
    if name not in _FORMATS:
        raise InputError(f"calls must be one of tags, {', '.join(_FORMATS)}, not {name!r}")

    def parse(text: str) -> tuple[Call, ...]:
        return limit_calls(_FORMATS[name](text))

    return parse


def limit_calls(written: Iterable[Call]) -> tuple[Call, ...]:
    """The first calls of a turn, and one error that stands for any beyond the limit."""
    calls = tuple(islice(written, MAX_CALLS + 1))
    if len(calls) <= MAX_CALLS:
        return calls
    return (*calls[:-1], Call("", error=f"only the first {MAX_CALLS} calls of a turn are run"))


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _read_call(text: str, at: int) -> tuple[Call, int | None]:
    """The call that starts here, and where it ends if it is JSON at all."""
    try:
        value, end = _JSON.raw_decode(text, at)
        return _to_call(value), end
    except json.JSONDecodeError as error:
        return Call("", error=f"the call is not valid JSON: {error.msg} at character {error.pos - at}"), None
    except (RecursionError, ValueError):
        return Call("", error="the call is nested too deeply, or holds too long a number"), None


def _to_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return Call("", error='a call is a JSON object with "name" and "arguments"')
    arguments = value.get("arguments", value.get("parameters", {}))
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        # Half of a surrogate pair is valid JSON, but no text that a tool or a file could take.
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return Call("", error="the call's arguments are not valid JSON text")
    if not isinstance(arguments, dict):
        return Call(name, error=f"the arguments of {name} must be a JSON object")
    return Call(name, arguments)
