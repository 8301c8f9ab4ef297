"""OpenAI's Responses."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollgym.rollout.gateway.apis import fields
from rollgym.rollout.gateway.apis.fields import Content, Json, Positive
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
    AgentReply,
    AgentRequest,
    AgentTool,
    RequestRefused,
    ToolChoice,
)

_ID_PREFIX = "resp_"


class _FunctionTool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Item(Struct, gc=False):
    """The fields of all the kinds of item that can be read."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: list[Json] | None = None
    name: str | None = None
    arguments: str | Json = ""
    call_id: str | None = None
    output: Content = None


class _ResponsesBody(Struct):
    input: str | list[_Item]
    model: str = ""
    instructions: str = ""
    previous_response_id: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Positive | None = None
    stream: bool = False
    text: Json = {}
    include: list[str] = []
    truncation: str = "disabled"


def read(body: Json) -> AgentRequest:
    given, sampling = fields.read_body(body, _ResponsesBody)
    fields.require("text.format", given.text.get("format"), [None, {"type": "text"}])
    fields.require("truncation", given.truncation, ["disabled"])
    for extra in given.include:
        # Clients ask for this in order to send a thought back, and here the thought comes as text.
        fields.require("include", extra, ["reasoning.encrypted_content"])
    if verbosity := given.text.get("verbosity"):
        sampling["verbosity"] = verbosity
    tool_choice, tool_name = _read_choice(given.tool_choice)
    previous = given.previous_response_id
    return AgentRequest(
        messages=_read_input(given.input),
        instructions=given.instructions,
        previous=previous and previous.removeprefix(_ID_PREFIX),
        tools=tuple(map(_read_tool, given.tools)),
        tool_choice=tool_choice,
        tool_name=tool_name,
        parallel_calls=given.parallel_tool_calls,
        max_tokens=given.max_output_tokens,
        sampling=sampling,
        model=given.model,
        stream=given.stream,
    )


def _read_input(items: str | list[_Item]) -> list[AgentMessage]:
    """A turn's thought, words and calls are separate items, which make one message."""
    if isinstance(items, str):
        return [AgentMessage("user", items)]
    messages: list[AgentMessage] = []
    for part in map(_read_item, items):
        if messages and part.role == messages[-1].role == "assistant":
            turn = messages[-1]
            text = "\n\n".join(filter(None, (turn.text, part.text)))
            messages[-1] = AgentMessage(
                "assistant", text, turn.thought + part.thought, turn.calls + part.calls
            )
        else:
            messages.append(part)
    return messages


def _read_item(item: _Item) -> AgentMessage:
    match item.type:
        case "message":
            if item.role is None:
                raise RequestRefused("a message in `input` has no `role`", field="input")
            return AgentMessage(
                "system" if item.role == "developer" else item.role, fields.text_of(item.content)
            )
        case "reasoning":
            return AgentMessage("assistant", "", thought=fields.text_of(item.content or item.summary))
        case "function_call":
            call = fields.read_call(item.name or "", item.arguments, item.call_id or "")
            return AgentMessage("assistant", "", calls=(call,))
        case "function_call_output":
            return AgentMessage("tool", fields.text_of(item.output), call_id=item.call_id or "")
    raise fields.unsupported(f"items of type {item.type!r:.40}", "input")


def _read_tool(tool: Json) -> AgentTool:
    fields.require("tools.type", tool.get("type"), ["function"])
    function = fields.convert(tool, _FunctionTool)
    return fields.read_tool(function.name, function.description, function.parameters)


def _read_choice(choice: Any) -> tuple[ToolChoice, str | None]:
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function", "name": str(name)}:
            return "required", name
    raise fields.unsupported(f"`tool_choice` = {choice!r:.80}", "tool_choice")


def write(reply: AgentReply, request: AgentRequest) -> Json:
    cut = reply.end == "length"
    named = {"type": "function", "name": request.tool_name}
    return {
        "id": _ID_PREFIX + reply.id,
        "object": "response",
        "created_at": reply.created,
        "status": "incomplete" if cut else "completed",
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "model": request.model,
        "output": list(_write_items(reply)),
        "parallel_tool_calls": request.parallel_calls,
        "tool_choice": named if request.tool_name else request.tool_choice,
        "tools": [
            {"type": "function", "name": tool.name, "parameters": tool.schema, "strict": False}
            for tool in request.tools
        ],
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        },
    }


def _write_items(reply: AgentReply) -> Iterator[Json]:
    message = reply.message
    if message.thought:
        content = [{"type": "reasoning_text", "text": message.thought}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content}
    if message.text or not message.calls:
        yield {
            "type": "message",
            "id": f"msg_{reply.id}",
            "role": "assistant",
            "status": "incomplete" if reply.end == "length" else "completed",
            "content": [{"type": "output_text", "text": message.text, "annotations": []}],
        }
    for number, call in enumerate(message.calls):
        yield {
            "type": "function_call",
            "id": f"fc_{reply.id}{number}",
            "call_id": call.id,
            "name": call.name,
            "arguments": fields.arguments_text(call),
            "status": "completed",
        }


def stream(reply: AgentReply, request: AgentRequest) -> Iterator[bytes]:
    for number, (kind, data) in enumerate(_events(write(reply, request))):
        yield fields.event({"type": f"response.{kind}", "sequence_number": number, **data}, named=True)


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": index}
        if item["type"] == "function_call":
            empty = item | {"arguments": "", "status": "in_progress"}
            yield "output_item.added", {"output_index": index, "item": empty}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
        else:
            empty = item | {"content": [], "status": "in_progress"}
            yield "output_item.added", {"output_index": index, "item": empty}
            yield from _part_events(item["content"][0], place | {"content_index": 0})
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _part_events(part: Json, place: Json) -> Iterator[tuple[str, Json]]:
    kind, text = part["type"], part["text"]
    logprobs: Json = {"logprobs": []} if kind == "output_text" else {}
    yield "content_part.added", place | {"part": part | {"text": ""}}
    yield f"{kind}.delta", place | {"delta": text} | logprobs
    yield f"{kind}.done", place | {"text": text} | logprobs
    yield "content_part.done", place | {"part": part}


def error(refusal: RequestRefused) -> Json:
    return fields.openai_error(refusal)


def stream_error(refusal: RequestRefused) -> bytes:
    # The event is documented with the error's fields at the top, but the client raises only on `error`.
    body = error(refusal)
    return fields.event({**body["error"], **body, "type": "error", "sequence_number": 0}, named=True)
