"""The messages and replies of /chat/completions."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.core.task import Message, valid_text
from rollgym.core.thoughts import CLOSE, OPEN
from rollgym.errors import Refused, ServerError
from rollgym.net import Transient

Finish = Literal["stop", "length", "context"]

# The finish reasons, by what they mean. Gemini's come in capitals, and after a prefix and a colon.
_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "stop"),
    **dict.fromkeys(("length", "max_tokens"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "context"),
}
_FILTERED = frozenset(
    {"content_filter", "refusal", "sensitive", "guardrail_intervened"}
    | {"safety", "recitation", "blocklist", "prohibited_content", "spii"}
)
_BAD_CALLS = frozenset({"malformed_function_call", "unexpected_tool_call"})
_THOUGHT = re.compile(rf"\s*{OPEN}.*?{CLOSE}", re.S)
#: One that the chat template opened. A model ends it on a line of its own, and a mention is in a sentence.
_OPENED_THOUGHT = re.compile(rf"(?:(?!{OPEN}|```).)*?^{CLOSE}(?=\n\n)", re.S | re.M)


class Usage(Struct, frozen=True):
    """The tokens of one request, as the API counted them. Thoughts are among the completion's."""

    prompt_tokens: int
    completion_tokens: int


class Completion(NamedTuple):
    """A reply. `text` has the stop string that the server took off, and may run on past a stop tag."""

    text: str = ""
    thought: str = ""
    calls: tuple[Call, ...] = ()
    #: "length" if a limit on new tokens cut it, and "context" if the end of the model's context did.
    finish: Finish = "stop"
    usage: Usage | None = None
    #: How many of the completion's tokens the API counted apart, as some do a thought's.
    counted_apart: int = 0
    #: The stop string that ended it, or None. Unset if the server does not say.
    matched: str | UnsetType | None = None
    #: The message's other fields. Some APIs want a turn's calls back with their signatures and thoughts.
    extra: Mapping[str, Any] = {}
    #: The API rejected the call that the model wrote. `calls` holds the error, and `text` what is left of it.
    rejected: bool = False
    #: Where the thought ends that the API left at the start of `text`. 0 if there is no whole one.
    thought_end: int = 0
    #: The model that the reply names, which for an alias is often the version behind it.
    model: str | None = None

    @classmethod
    def bad_call(cls, error: str, written: str = "") -> "Completion":
        return cls(valid_text(written), calls=(Call("", error=valid_text(error)),), rejected=True)

    @property
    def ends_in_thought(self) -> bool:
        if self.thought:
            return self.text == (self.matched or "")
        return not self.thought_end and self.text.lstrip().startswith(OPEN)

    @property
    def thinks_unmarked(self) -> bool:
        """Whether it has a thought that no opening tag in the text announces."""
        return bool(self.thought or (self.thought_end and not self.text.lstrip().startswith(OPEN)))


class _RepliedFunction(Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct):
    function: _RepliedFunction


class _ReplyMessage(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: dict[str, Any] | None = None
    finish_reason: str | None = None
    #: The provider's own, where a router gives one of OpenAI's in its place.
    native_finish_reason: str | None = None
    error: Any = None
    # SGLang's and vLLM's names for what ended the reply: a string, a token's id, or null.
    matched_stop: str | int | UnsetType | None = UNSET
    stop_reason: str | int | UnsetType | None = UNSET


class _Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _ChatReply(Struct):
    choices: list[_Choice] | None = None
    usage: _Counts | None = None
    model: Any = None


def parse_reply(body: bytes, stops: tuple[str, ...]) -> Completion | None:
    """Read the 200 reply to a request with these `stops`. None if it holds an error, or nothing."""
    try:
        # Not msgspec's parser, which refuses the half of a surrogate pair that a cut reply may end in.
        reply = msgspec.convert(json.loads(body), _ChatReply)
        if not reply.choices or reply.choices[0].error:
            return None
        choice = reply.choices[0]
        fields = choice.message or {}
        message = msgspec.convert(fields, _ReplyMessage)
    except msgspec.ValidationError as error:
        raise ServerError(f"the reply is not a chat completion: {error}") from None
    except (ValueError, RecursionError) as error:
        raise Transient(f"the reply is broken: {error}") from None

    text = _text(message.content) or message.refusal or ""
    thought = valid_text(message.reasoning_content or message.reasoning or "")
    usage, apart = _usage(reply.usage)
    if _BAD_CALLS & _reasons(choice):
        bad_call = Completion.bad_call("the tool call is malformed, or names no tool that is offered", text)
        return bad_call._replace(thought=thought, usage=usage, counted_apart=apart)

    finish = _finish(choice)
    matched = choice.stop_reason if choice.matched_stop is UNSET else choice.matched_stop
    if matched is not UNSET and (finish != "stop" or matched not in stops):
        matched = None
    assert not isinstance(matched, int)
    if matched and not text.endswith(matched):
        text += matched
    calls = tuple(_call(call.function) for call in message.tool_calls or ())
    # A model that chose to say nothing has still written the token that ends its turn.
    if finish == "stop" and not (text or thought or calls or (usage and usage.completion_tokens)):
        return None
    extra = {key: value for key, value in fields.items() if value and key not in ("role", "content")}
    model = valid_text(str(reply.model)) if reply.model else None
    return Completion(
        valid_text(text), thought, calls, finish, usage, apart, matched, _valid(extra), model=model
    )


def thought_end(text: str, may_be_opened: bool) -> int:
    """Where the thought ends that opens this text, or 0. `may_be_opened`: the template may have begun it."""
    thought = _THOUGHT.match(text) or (may_be_opened and _OPENED_THOUGHT.match(text))
    return thought.end() if thought else 0


def _reasons(choice: _Choice) -> set[str]:
    given = f"{choice.finish_reason}:{choice.native_finish_reason}"
    return {reason.strip() for reason in given.lower().split(":")}


def _finish(choice: _Choice) -> Finish:
    reason = choice.finish_reason
    if filtered := _FILTERED & _reasons(choice):
        raise Refused(f"the API's content filter withheld the reply ({', '.join(sorted(filtered))})")
    if choice.matched_stop == "NaN happened":
        raise Transient("the model produced NaN")
    if (finish := _FINISHES.get(str(reason).lower())) is None:
        raise Transient(f"the reply ended with the finish_reason {reason!r:.40}")
    return "context" if _FINISHES.get(str(choice.native_finish_reason)) == "context" else finish


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
    return content or ""


def _usage(counts: _Counts | None) -> tuple[Usage | None, int]:
    """The usage, and how many of its new tokens are only in the total, as Gemini's and xAI's thoughts are."""
    if counts is None or counts.prompt_tokens is None:
        return None, 0
    if counts.completion_tokens is None and counts.total_tokens is None:
        return None, 0
    listed = counts.completion_tokens or 0
    apart = max(0, (counts.total_tokens or 0) - counts.prompt_tokens - listed)
    return Usage(counts.prompt_tokens, listed + apart), apart


def _call(function: _RepliedFunction) -> Call:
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


def with_thoughts(messages: Sequence[Message], thoughts: Mapping[int, str]) -> list[Message]:
    """Each of the assistant's turns with its thought, as DeepSeek wants. A space stands for none."""
    returned = list(messages)
    for place, message in enumerate(messages):
        if message.role == "assistant":
            thought = message.extra.get("reasoning_content") or thoughts.get(place) or " "
            returned[place] = replace(message, extra={**message.extra, "reasoning_content": thought})
    return returned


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
