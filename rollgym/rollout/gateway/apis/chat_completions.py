"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollgym.rollout.gateway.apis import fields
from rollgym.rollout.gateway.apis.fields import Content, Json, Positive, Recall, Stops, StopText
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
    AgentReply,
    AgentRequest,
    AgentTool,
    RequestRefused,
    ToolChoice,
)

_FINISH_REASONS = {"end": "stop", "stop": "stop", "calls": "tool_calls", "length": "length"}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _CalledFunction(Struct, gc=False):
    name: str
    arguments: str | Json = ""


class _Call(Struct, gc=False):
    function: _CalledFunction
    id: str = ""


class _Message(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    # Servers differ in what they call a thought.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class _ChatBody(Struct):
    messages: list[_Message]
    model: str = ""
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    stop: StopText | Stops = []
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stream: bool = False
    stream_options: Json = {}
    n: int = 1
    response_format: Json | None = None
    modalities: list[str] = []


def read(body: Json, recall: Recall) -> AgentRequest:
    given, sampling, ignored = fields.read_body(body, _ChatBody)
    fields.require("n", given.n, [1])
    fields.require("modalities", given.modalities, [[], ["text"]])
    tool_choice, tool_name = _read_choice(given.tool_choice)
    return AgentRequest(
        messages=list(_read_messages(given.messages)),
        tools=tuple(map(_read_tool, given.tools)),
        tool_choice=tool_choice,
        tool_name=tool_name,
        parallel_calls=given.parallel_tool_calls,
        stop=(given.stop,) if isinstance(given.stop, str) else tuple(given.stop),
        max_tokens=given.max_completion_tokens or given.max_tokens,
        schema=fields.read_format("response_format", given.response_format or None),
        ignored=tuple(ignored),
        sampling=sampling,
        model=given.model,
        stream=given.stream,
        stream_usage=bool(given.stream_options.get("include_usage")),
    )


def _read_messages(messages: list[_Message]) -> Iterator[AgentMessage]:
    """A tool's message can hold no image in this API, so agents put that in a user's message after it."""
    after_tool = False
    for message in messages:
        after_tool = message.role == "tool" or (after_tool and message.role != "assistant")
        yield _read_message(message, fields.text_of(message.content, from_tool=after_tool))


def _read_message(message: _Message, text: str) -> AgentMessage:
    if message.role == "assistant":
        calls = [
            fields.read_call(call.function.name, call.function.arguments, call.id)
            for call in message.tool_calls or ()
        ]
        thought = message.reasoning_content or message.reasoning or ""
        return AgentMessage("assistant", text, thought, tuple(calls))
    role = "system" if message.role == "developer" else message.role
    return AgentMessage(role, text, call_id=message.tool_call_id or "")


def _read_tool(tool: Json) -> AgentTool:
    fields.require("tools.type", tool.get("type"), ["function"])
    function = fields.convert(tool.get("function"), _Function)
    return fields.read_tool(function.name, function.description, function.parameters)


def _read_choice(choice: Any) -> tuple[ToolChoice, str | None]:
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", name
    raise fields.unsupported(f"`tool_choice` = {choice!r:.80}", "tool_choice")


def write(reply: AgentReply, request: AgentRequest) -> Json:
    choice = {
        "index": 0,
        "message": _write_message(reply.message),
        "logprobs": None,
        "finish_reason": _FINISH_REASONS[reply.end],
    }
    return _head(reply, request, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def stream(reply: AgentReply, request: AgentRequest) -> Iterator[bytes]:
    head = _head(reply, request, "chat.completion.chunk")

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return fields.event(head | {"choices": [choice]})

    message = _write_message(reply.message)
    yield chunk({"role": "assistant"})
    for part in ("reasoning_content", "content"):
        if message.get(part) is not None:
            yield chunk({part: message[part]})
    for index, call in enumerate(message.get("tool_calls", ())):
        yield chunk({"tool_calls": [{"index": index, **call}]})
    yield chunk({}, _FINISH_REASONS[reply.end])
    if request.stream_usage:
        yield fields.event(head | {"choices": [], "usage": _usage(reply)})
    yield b"data: [DONE]\n\n"


def error(refusal: RequestRefused) -> Json:
    return fields.openai_error(refusal)


def stream_error(refusal: RequestRefused) -> bytes:
    return fields.event(error(refusal))


def _head(reply: AgentReply, request: AgentRequest, kind: str) -> Json:
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": reply.created, "model": request.model}


def _write_message(message: AgentMessage) -> Json:
    written: Json = {"role": "assistant", "content": message.text}
    if message.thought:
        written["reasoning_content"] = message.thought
    if message.calls:
        written["content"] = message.text or None
        written["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": fields.arguments_text(call)},
            }
            for call in message.calls
        ]
    return written


def _usage(reply: AgentReply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.sampled_tokens,
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
    }
