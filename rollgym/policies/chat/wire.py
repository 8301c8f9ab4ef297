"""The messages and replies of /chat/completions."""

import json
import re
from collections.abc import Iterable
from itertools import count
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType

from rollgym.core.records import Call
from rollgym.core.task import Message, valid_text
from rollgym.errors import ServerError, Unavailable
from rollgym.net import Transient

_STOPPED = ("stop", "tool_calls", "eos", "eos_token", "end_turn")
_CUT = ("length", "max_tokens", "model_length")
CONTEXT_FULL = re.compile(
    r"context[ _](length|window|size)|prompt is too long|maximum model length|maximum allowed length"
    r"|exceeds the maximum number of tokens|input tokens exceed",
    re.I,
)
FILTERED = re.compile(r"content (management )?policy|content_filter|usage policy|invalid_prompt", re.I)


class Usage(Struct, frozen=True):
    """The tokens of one request, as the API counted them. Thoughts are among the completion's."""

    prompt_tokens: int
    completion_tokens: int


class Completion(NamedTuple):
    """A reply. `text` has the stop string that the server took off, and may run on past a stop tag."""

    text: str
    thought: str
    calls: tuple[Call, ...]
    finish: Literal["stop", "length"]
    usage: Usage | None
    #: The stop string that ended it, or None. Unset if the server does not say.
    matched: str | UnsetType | None
    #: The message's other fields. Some APIs want a turn's calls back with their signatures and thoughts.
    extra: dict[str, Any]


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function


class _Message(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: dict[str, Any]
    finish_reason: str | None = None
    # SGLang's and vLLM's names for what ended the reply: a string, a token's id, or null.
    matched_stop: str | int | UnsetType | None = UNSET
    stop_reason: str | int | UnsetType | None = UNSET


class _Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Reply(Struct):
    choices: list[_Choice] | None = None
    usage: _Counts | None = None


def parse_reply(body: bytes, stops: tuple[str, ...]) -> Completion | None:
    """Read the 200 reply to a request with these `stops`. None if it has no choice, as an error has not."""
    try:
        # Not msgspec's parser, which refuses the half of a surrogate pair that a cut reply may end in.
        reply = msgspec.convert(json.loads(body), _Reply)
        if not reply.choices:
            return None
        choice = reply.choices[0]
        message = msgspec.convert(choice.message, _Message)
    except msgspec.ValidationError as error:
        raise ServerError(f"the reply is not a chat completion: {error}") from None
    except (ValueError, RecursionError) as error:
        raise Transient(f"the reply is broken: {error}") from None

    finish = _finish(choice)
    matched = choice.stop_reason if choice.matched_stop is UNSET else choice.matched_stop
    if matched is not UNSET and (finish == "length" or matched not in stops):
        matched = None
    assert not isinstance(matched, int)
    text = _text(message.content) or message.refusal or ""
    if matched and not text.endswith(matched):
        text += matched
    calls = tuple(_call(call.function) for call in message.tool_calls or ())
    extra = {key: value for key, value in choice.message.items() if value and key not in ("role", "content")}
    thought = message.reasoning_content or message.reasoning or ""
    return Completion(
        valid_text(text), valid_text(thought), calls, finish, _usage(reply.usage), matched, _valid(extra)
    )


def _finish(choice: _Choice) -> Literal["stop", "length"]:
    reason = choice.finish_reason
    if reason == "content_filter":
        raise Unavailable("the API's content filter withheld the reply")
    if choice.matched_stop == "NaN happened":
        raise Transient("the model produced NaN")
    if reason not in (*_STOPPED, *_CUT):
        raise Transient(f"the reply ended with the finish_reason {reason!r:.40}")
    return "length" if reason in _CUT else "stop"


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
    return content or ""


def _usage(counts: _Counts | None) -> Usage | None:
    if counts is None or counts.prompt_tokens is None or counts.completion_tokens is None:
        return None
    return Usage(counts.prompt_tokens, counts.completion_tokens)


def _call(function: _Function) -> Call:
    name = valid_text(function.name or "")
    if (arguments := _arguments(function.arguments)) is None:
        return Call(name, error=f"the arguments of {name} must be a valid JSON object")
    return Call(name, arguments)


def _arguments(given: Any) -> dict[str, Any] | None:
    """A call's arguments, which come as JSON text or as an object. None if they are neither."""
    try:
        arguments = json.loads(given or "{}", strict=False) if isinstance(given, str | None) else given
        # NaN and half of a surrogate pair parse, but no tool or file could take them.
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _valid(data: dict[str, Any]) -> dict[str, Any]:
    cleaned: dict[str, Any] = json.loads(valid_text(json.dumps(data, ensure_ascii=False)))
    return cleaned


def encode_messages(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """The messages as APIs insist on them: each call has an id, and one tool message that answers it.

    Tool messages answer calls in order. One that answers no call is sent as the user's.
    """
    encoded: list[dict[str, Any]] = []
    unanswered: list[str] = []
    numbers = count()
    for message in messages:
        entry = {**message.extra, "role": message.role, "content": valid_text(str(message.content))}
        if message.role == "tool" and unanswered:
            given = entry.get("tool_call_id")
            entry["tool_call_id"] = unanswered.pop(unanswered.index(given) if given in unanswered else 0)
        else:
            encoded += ({"role": "tool", "content": "", "tool_call_id": call} for call in unanswered)
            unanswered = []
            if message.role == "tool":
                entry = {"role": "user", "content": entry["content"]}
            elif calls := entry.get("tool_calls"):
                entry["tool_calls"] = [_encode_call(call, next(numbers)) for call in calls]
                unanswered = [call["id"] for call in entry["tool_calls"]]
        encoded.append(entry)
    return encoded


def _encode_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function", call)
    # Servers refuse a history with broken arguments, and the tool's result says what was wrong with them.
    arguments = json.dumps(_arguments(function.get("arguments")) or {}, ensure_ascii=False)
    return {
        **(call if "function" in call else {}),
        "id": call.get("id") or f"call{number:05}",  # Mistral's models need nine letters or digits
        "type": "function",
        "function": {"name": function.get("name") or "", "arguments": arguments},
    }
