"""What every syntax of native calls has in common, and the ones that can be named without a template."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from rollgym import plugins
from rollgym.core.records import Call
from rollgym.errors import InputError
from rollgym.formats.argument_types import ArgumentTypes
from rollgym.formats.values import Malformed, skip_space
from rollgym.tools.schemas import Schema

MAX_CALLS = 16
#: What is known of each tool's arguments, by the tool's name.
Schemas = Mapping[str, ArgumentTypes]
#: A user's own format: the calls in a turn's text after its thought, given each tool's JSON Schema.
ParseCalls = Callable[[str, Mapping[str, Schema]], Iterable[Call]]

_SEPARATOR = re.compile(r"[\s;,]*")
_JSON = json.JSONDecoder(strict=False)  # models put raw newlines in code arguments


class CallSyntax(Protocol):
    @property
    def opening(self) -> str:
        """A regular expression for the marker that starts the calls. Empty if there is none."""

    def read(self, text: str, schemas: Schemas) -> Iterator[tuple[Call, int]]:
        """Each call, and where it ends."""


class Hermes:
    """`<tool_call>{"name": …, "arguments": …}</tool_call>`"""

    opening, closing = "<tool_call>", "</tool_call>"

    def read(self, text: str, schemas: Schemas) -> Iterator[tuple[Call, int]]:
        at = 0
        while (start := text.find(self.opening, at)) >= 0:
            body = start + len(self.opening)
            # Read as JSON first, since a string in it may hold the closing tag.
            call, end = _read_call(text, skip_space(text, body))
            at = end or body
            if end and text.startswith(self.closing, closing_at := skip_space(text, end)):
                yield call, closing_at + len(self.closing)
            elif end:
                yield Call(call.name, error=f"expected {self.closing} right after the JSON object"), end
            else:
                yield call, len(text)
        if not at and self.closing in text:
            yield Call("", error=f"{self.closing} has no {self.opening} before it"), len(text)


class Llama:
    """A reply that is nothing but `{"name": …, "parameters": …}` objects, perhaps after a marker."""

    opening = re.escape("<|python_tag|>")

    def read(self, text: str, schemas: Schemas) -> Iterator[tuple[Call, int]]:
        _, tagged, after = text.partition("<|python_tag|>")
        body = (after if tagged else text).strip()
        if not tagged and not (body.startswith(("{", "[")) and '"name"' in body):
            return
        if body.startswith("["):
            body = body[1:].removesuffix("]")
        at = skip_space(body, 0)
        while True:
            call, end = _read_call(body, at)
            yield call, len(text)
            separator = _SEPARATOR.match(body, end) if end else None
            if separator is None or not body.startswith("{", at := separator.end()):
                return


@dataclass(frozen=True)
class UsersSyntax:
    parse: ParseCalls
    opening: str = ""

    def read(self, text: str, schemas: Schemas) -> Iterator[tuple[Call, int]]:
        for call in self.parse(text, {name: types.schema for name, types in schemas.items()}):
            if not isinstance(call, Call):
                raise InputError(f"a call format must return rollgym.Call objects, not {call!r:.60}")
            yield call, len(text)


NAMED: Mapping[str, CallSyntax] = {"hermes": Hermes(), "llama": Llama()}


def given_syntax(calls: str | ParseCalls) -> CallSyntax | None:
    """The syntax that the setting `calls` stands for. None for "tags" and "auto"."""
    if calls in ("tags", "auto"):
        return None
    if isinstance(calls, str) and calls in NAMED:
        return NAMED[calls]
    parse = plugins.load(calls, "function") if isinstance(calls, str) and ":" in calls else calls
    if not callable(parse):
        raise InputError(
            f"calls must be one of tags, {', '.join(NAMED)}, auto or file.py:function, not {calls!r}"
        )
    return UsersSyntax(parse)


def name_of(calls: str | ParseCalls) -> str:
    return str(getattr(calls, "__name__", calls))


def describe_calls(calls: str | ParseCalls) -> str:
    """The setting for a run's record. A user's format is known by its name and its source."""
    syntax = given_syntax(calls)
    if not isinstance(syntax, UsersSyntax):
        return str(calls)
    name = getattr(syntax.parse, "__name__", type(syntax.parse).__name__)
    return f"{name}@{plugins.fingerprint(plugins.users_files([syntax.parse]))}"


def read_calls(syntax: CallSyntax, text: str, schemas: Schemas) -> tuple[tuple[Call, ...], str]:
    """The calls in a text, which can all be stored, and the text around them."""
    found = list(islice(syntax.read(text, schemas), MAX_CALLS + 1))
    if not found:
        return (), text
    calls = limit_calls(_storable(call) for call, _ in found)
    end = found[-1][1] if len(found) <= MAX_CALLS else len(text)
    opening = re.search(syntax.opening, text)
    return calls, text[: opening.start() if opening else 0] + text[end:]


def limit_calls(written: Iterable[Call]) -> tuple[Call, ...]:
    """The first calls of a turn, and one error that stands for any beyond the limit."""
    calls = tuple(islice(written, MAX_CALLS + 1))
    if len(calls) <= MAX_CALLS:
        return calls
    return (*calls[:-1], Call("", error=f"only the first {MAX_CALLS} calls of a turn are run"))


def read_json(text: str, at: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, at)
    except json.JSONDecodeError as error:
        raise Malformed(f"the call is not valid JSON: {error.msg} at character {error.pos - at}") from None
    except (RecursionError, ValueError):
        raise Malformed("the call is nested too deeply, or holds too long a number") from None


def json_call(name: str, arguments: Any, call_id: str | None = None) -> Call:
    """Make a call of a name and its JSON arguments. `arguments` is an object, or the JSON text of one."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (RecursionError, ValueError):
            return Call("", error="the call's arguments are not valid JSON text")
    if not isinstance(arguments, dict):
        return Call(name, error=f"the arguments of {name} must be a JSON object")
    return Call(name, arguments, id=call_id)


def _read_call(text: str, at: int) -> tuple[Call, int | None]:
    """The call that starts here, and where it ends if it is JSON at all."""
    try:
        value, end = read_json(text, at)
    except Malformed as error:
        return Call("", error=str(error)), None
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return Call("", error='a call is a JSON object with "name" and "arguments"'), end
    return json_call(name, value.get("arguments", value.get("parameters", {}))), end


def _storable(call: Call) -> Call:
    try:
        # Half of a surrogate pair is valid JSON, but no text that a tool or a file could take.
        json.dumps([call.name, call.arguments, call.error], ensure_ascii=False, allow_nan=False).encode()
    except (RecursionError, ValueError):
        return Call("", error="the call's arguments are not valid JSON text")
    return call
