"""What the APIs share: the reading of fields, text parts and tools, and the form of a stream's events."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from rollgym.core.records import Call
from rollgym.core.text import note_for_media
from rollgym.data.bounds import is_too_deep
from rollgym.formats.pieces import WORD
from rollgym.formats.template import declare_tool
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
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
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("reasoning", "reasoning_effort", "thinking", "enable_thinking", "verbosity", "chat_template_kwargs"),
    *("think", "thinking_budget", "include_reasoning", "do_sample"),
}
#: Other fields that would change the prompt, the sampling or the reply's parts: those of the three APIs, of
#: SGLang and of vLLM, and any that is named like them. What is left is taken for bookkeeping.
_CHANGES_THE_REPLY = re.compile(
    r"^(n|functions?|function_call|audio|background|conversation|prompt|container|mcp_servers|suffix|echo"
    r"|documents|input|input_ids|messages|system|system_prompt|instructions|modalities|context_management"
    r"|best_of|extra_body|previous_response_id|continue_final_message|add_generation_prompt|ignore_eos"
    r"|bad_words|session_params|generation_config|response_schema|n_predict|(top|min|typical|tfs)_[akpz])$"
    r"|(^|_)(penalty|logits?|logprobs?|temperature|sampling|sampler|mirostat|beam|stop|tokens|token_ids"
    r"|guided|grammar|regex|ebnf|json_schema|structured|structural|constraints?|format|prefill|chat_template"
    r"|tools?|search|lora|thinking|reasoning|custom_params|xargs|repetition|ngram|length)"
    r"(?!_(id|version)$)(_|$)"
)
#: The one field of those whose usual value is not false.
_NEUTRAL = {"add_generation_prompt": True}
_MEDIA = re.compile(r"image|audio|video|document|file")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
#: Chat templates and JSON encoders recurse, and real schemas have a dozen levels.
MOST_LEVELS = 64
_TOOL_NAME = re.compile(WORD)
decode_object = msgspec.json.Decoder(Json).decode


#: Gives the reply with an id, if the episode has had one.
Recall = Callable[[str], AgentMessage | None]


class Api(Protocol):
    """What each API's module has."""

    def read(self, body: Json, recall: Recall) -> AgentRequest: ...

    def write(self, reply: AgentReply, request: AgentRequest) -> Json: ...

    def stream(self, reply: AgentReply, request: AgentRequest) -> Iterator[bytes]: ...

    def error(self, refusal: RequestRefused) -> Json: ...

    def stream_error(self, refusal: RequestRefused) -> bytes: ...


def read_body(body: Json, kind: type[BodyT]) -> tuple[BodyT, Json, list[str]]:
    """The fields that `kind` declares, those about sampling, and the names of those that are bookkeeping."""
    given = {name: value for name, value in body.items() if value is not None}
    others = []
    for name in sorted(given.keys() - kind.__struct_fields__ - _SAMPLING):
        if not _changes_the_reply(name):
            others.append(name)
        elif bool(given[name]) != _NEUTRAL.get(name, False):
            raise unsupported(f"`{name:.80}`", name[:80])
    return convert(given, kind), {name: given[name] for name in given.keys() & _SAMPLING}, others


def _changes_the_reply(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name[:200]).lower()
    return _CHANGES_THE_REPLY.search(words) is not None and not words.startswith(("log_", "skip_special"))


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


def text_of(content: Content, *, from_tool: bool = False) -> str:
    """Each of several parts starts a line.

    An image is refused, unless it is `from_tool`: the model asked for that one, and reads a note instead.
    """
    if isinstance(content, str):
        return content
    return "\n".join([_text_of_part(part, from_tool) for part in content or ()])


def _text_of_part(part: Json, from_tool: bool) -> str:
    if (kind := part.get("type")) not in _TEXT_PARTS:
        if from_tool and (media := _MEDIA.search(str(kind))):
            return note_for_media(media[0])
        raise unsupported(f"content of type {kind!r:.40}, only text")
    if not isinstance(text := part.get("text"), str):
        raise RequestRefused("a text part has no `text`")
    return text


def read_format(field: str, given: Json | None) -> Json | None:
    """The schema that an output format asks for. None for plain text."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "schema": dict(schema)} | {
            "type": "json_schema",
            "json_schema": {"schema": dict(schema)},
        }:
            if is_too_deep(schema, MOST_LEVELS):
                raise RequestRefused(f"`{field}` is nested over {MOST_LEVELS} levels deep", field=field)
            return schema
    raise RequestRefused(
        f"`{field}` is text, json_object, or json_schema with a schema; not {given!r:.80}", field=field
    )


def is_web_search(kind: object) -> bool:
    """Whether a tool's type is a provider's own search, which programs offer unless they are told not to."""
    return isinstance(kind, str) and kind.startswith("web_search")


def without_hosted(hosted: Sequence[str], others: Sequence[AgentTool]) -> list[str]:
    """Name the hosted tools that are left out. A request that has no other tool is for them alone."""
    if hosted and not others:
        raise RequestRefused(
            f"this endpoint cannot run the hosted tool {hosted[0]!r:.40}", RequestProblem.HOSTED, "tools"
        )
    return [f"the hosted tool {kind}" for kind in hosted]


def definition_of(tool: AgentTool) -> str:
    """How a tool's result shows a tool that it has loaded."""
    return msgspec.json.encode(declare_tool(tool)["function"]).decode()


def read_tool(name: str, description: str | None, schema: Json | None) -> AgentTool:
    if schema and is_too_deep(schema, MOST_LEVELS):
        raise RequestRefused(
            f"the schema of {name!r:.80} is nested over {MOST_LEVELS} levels deep", field="tools"
        )
    return AgentTool(tool_name(name), description or "", schema or {"type": "object", "properties": {}})


def read_call(name: str, arguments: str | Json, call_id: str) -> Call:
    """Arguments are parsed, so that a client's spacing does not count."""
    try:
        parsed = decode_object(arguments or "{}") if isinstance(arguments, str) else arguments
    except (msgspec.DecodeError, RecursionError):
        raise RequestRefused(f"the arguments of the call to {name!r:.80} are not a JSON object") from None
    return Call(tool_name(name), parsed, id=call_id)


@lru_cache(1024)
def tool_name(name: str) -> str:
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
