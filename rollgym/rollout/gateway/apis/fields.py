"""What the APIs share: the reading of fields, text parts and tools, and the form of a stream's events."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from rollgym.core.records import Call
from rollgym.data.bounds import is_too_deep
from rollgym.formats.pieces import WORD
from rollgym.rollout.gateway.neutral import (
    AgentReply,
    AgentRequest,
    AgentTool,
    RequestProblem,
    RequestRefused,
)

BodyT = TypeVar("BodyT", bound=Struct)
Json = dict[str, Any]
Content = str | list[Json] | None
Positive = Annotated[int, Meta(ge=1)]
StopText = Annotated[str, Meta(min_length=1)]
#: SGLang takes 32, and a turn may need some of its own.
Stops = Annotated[list[StopText], Meta(max_length=16)]

#: Fields that say how to sample or how long to think, in one API or in a server's extension of it.
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("reasoning", "reasoning_effort", "thinking", "verbosity", "chat_template_kwargs"),
}
#: Fields for a provider's billing, logs and caches. They would not change its reply either.
_BOOKKEEPING = {
    *("metadata", "user", "user_profile_id", "safety_identifier", "store", "service_tier", "speed"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "prediction"),
    *("inference_geo", "workspace_id", "stream_options"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
#: Chat templates and JSON encoders recurse, and real schemas have a dozen levels.
MOST_LEVELS = 64
_TOOL_NAME = re.compile(WORD)
decode_object = msgspec.json.Decoder(Json).decode


class Api(Protocol):
    """What each API's module has."""

    def read(self, body: Json) -> AgentRequest: ...
    def write(self, reply: AgentReply, request: AgentRequest) -> Json: ...
    def stream(self, reply: AgentReply, request: AgentRequest) -> Iterator[bytes]: ...
    def error(self, refusal: RequestRefused) -> Json: ...
    def stream_error(self, refusal: RequestRefused) -> bytes: ...


def read_body(body: Json, kind: type[BodyT]) -> tuple[BodyT, Json]:
    """The fields that `kind` declares, and those about sampling. Any other that is set is refused."""
    given = {name: value for name, value in body.items() if value is not None}
    for name in given.keys() - kind.__struct_fields__ - _SAMPLING - _BOOKKEEPING:
        if given[name]:
            raise unsupported(f"`{name}`", name)
    return convert(given, kind), {name: given[name] for name in given.keys() & _SAMPLING}


def convert(value: Any, kind: type[BodyT]) -> BodyT:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestRefused(f"the request is malformed: {error}") from None


def unsupported(what: str, field: str | None = None) -> RequestRefused:
    return RequestRefused(f"this endpoint does not support {what}", field=field)


def require(field: str, value: Any, supported: Collection[Any]) -> None:
    if value not in supported:
        raise unsupported(f"`{field}` = {value!r:.80}", field)


def text_of(content: Content) -> str:
    """Each of several parts starts a line."""
    if isinstance(content, str):
        return content
    return "\n".join(map(_text_of_part, content or ()))


def _text_of_part(part: Json) -> str:
    if part.get("type") not in _TEXT_PARTS:
        raise unsupported(f"content of type {part.get('type')!r:.40}, only text")
    if not isinstance(text := part.get("text"), str):
        raise RequestRefused("a text part has no `text`")
    return text


def read_tool(name: str, description: str | None, schema: Json | None) -> AgentTool:
    if schema and is_too_deep(schema, MOST_LEVELS):
        raise RequestRefused(
            f"the schema of {name!r:.80} is nested over {MOST_LEVELS} levels deep", field="tools"
        )
    return AgentTool(_tool_name(name), description or "", schema or {"type": "object", "properties": {}})


def read_call(name: str, arguments: str | Json, call_id: str) -> Call:
    """Arguments are parsed, so that a client's spacing does not count."""
    try:
        parsed = decode_object(arguments or "{}") if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        raise RequestRefused(f"the arguments of the call to {name!r:.80} are not a JSON object") from None
    return Call(_tool_name(name), parsed, id=call_id)


@lru_cache(1024)
def _tool_name(name: str) -> str:
    if not is_tool_name(name):
        raise RequestRefused(f"a tool's name is up to 128 letters, digits, dots, _ and -, not {name!r:.80}")
    return name


def is_tool_name(name: str) -> bool:
    return _TOOL_NAME.fullmatch(name) is not None


def arguments_text(call: Call) -> str:
    return msgspec.json.encode(call.arguments).decode()


def event(data: Mapping[str, Any], *, named: bool = False) -> bytes:
    """A server-sent event. One that is `named` takes its name from the data's type."""
    name = f"event: {data['type']}\n".encode() if named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))


def openai_error(refusal: RequestRefused) -> Json:
    problem, message = refusal.problem, refusal.message
    if problem is RequestProblem.LIMIT:
        message = f"This model's maximum context length is exceeded: {message}"  # words that clients look for
    kind = "server_error" if problem is RequestProblem.STOPPED else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": refusal.field, "code": problem.code}}
