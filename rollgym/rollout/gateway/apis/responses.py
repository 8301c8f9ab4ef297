"""OpenAI's Responses."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from rollgym.core.records import Call
from rollgym.rollout.gateway.apis import fields
from rollgym.rollout.gateway.apis.fields import Content, Json, Positive, Recall
from rollgym.rollout.gateway.apis.responses_tools import SEARCH, ResponsesTools
from rollgym.rollout.gateway.neutral import (
    TEXT_ARGUMENT,
    AgentMessage,
    AgentReply,
    AgentRequest,
    AgentTool,
    RequestRefused,
    ToolChoice,
)

_ID_PREFIX = "resp_"
_ITEM_ID = re.compile(r"(rs|msg|fc)_([0-9a-f]+)(?:_(\d{1,6}))?")
#: For the calls that stream their text: the field that holds it, and the name of its events.
_STREAMED = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class _Item(Struct, gc=False):
    """The fields of all the kinds of item that can be read."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: list[Json] | None = None
    name: str | None = None
    arguments: str | Json = ""
    call_id: str | None = None
    output: Content = None
    namespace: str | None = None
    input: str = ""
    tools: list[Json] = []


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


def read(body: Json, recall: Recall) -> AgentRequest:
    given, sampling, ignored = fields.read_body(body, _ResponsesBody)
    fields.require("truncation", given.truncation, ["disabled"])
    for extra in given.include:
        # Clients ask for this in order to send a thought back, and here the thought comes as text.
        fields.require("include", extra, ["reasoning.encrypted_content"])
    if verbosity := given.text.get("verbosity"):
        sampling["verbosity"] = verbosity
    tool_choice, tool_name = _read_choice(given.tool_choice)
    previous = given.previous_response_id
    tools = ResponsesTools(given.tools)
    messages = _read_input(given.input, tools, recall)
    return AgentRequest(
        messages=messages,
        instructions=given.instructions,
        previous=previous and previous.removeprefix(_ID_PREFIX),
        tools=tools.listed,
        deferred=tools.deferred,
        tool_choice=tool_choice,
        tool_name=tool_name,
        parallel_calls=given.parallel_tool_calls,
        max_tokens=given.max_output_tokens,
        schema=fields.read_format("text.format", given.text.get("format")),
        ignored=(*ignored, *tools.ignored),
        sampling=sampling,
        model=given.model,
        stream=given.stream,
    )


def _read_input(items: str | list[_Item], tools: ResponsesTools, recall: Recall) -> list[AgentMessage]:
    """A turn's thought, words and calls are separate items, which make one message."""
    if isinstance(items, str):
        return [AgentMessage("user", items)]
    messages: list[AgentMessage] = []
    after_tool = False
    for item in items:
        if item.type == "item_reference" or (item.id and not (item.type or item.role)):
            part = _recalled(item.id or "", recall)
        else:
            part = _read_item(item, tools, after_tool=after_tool)
        after_tool = part.role == "tool" or (after_tool and part.role != "assistant")
        if messages and part.role == messages[-1].role == "assistant":
            turn = messages[-1]
            text = "\n\n".join(filter(None, (turn.text, part.text)))
            messages[-1] = AgentMessage(
                "assistant", text, turn.thought + part.thought, turn.calls + part.calls
            )
        else:
            messages.append(part)
    return messages


def _read_item(item: _Item, tools: ResponsesTools, *, after_tool: bool) -> AgentMessage:
    call_id = item.call_id or ""
    match item.type:
        case "message" | None:
            if item.role is None:
                raise RequestRefused("a message in `input` has no `role`", field="input")
            role = "system" if item.role == "developer" else item.role
            return AgentMessage(role, fields.text_of(item.content, from_tool=after_tool))
        case "reasoning":
            return AgentMessage("assistant", "", thought=fields.text_of(item.content or item.summary))
        case "function_call" | "custom_tool_call" | "tool_search_call":
            name = (
                SEARCH
                if item.type == "tool_search_call"
                else tools.shown_name(item.namespace, item.name or "")
            )
            arguments = {TEXT_ARGUMENT: item.input} if item.type == "custom_tool_call" else item.arguments
            return AgentMessage("assistant", "", calls=(fields.read_call(name, arguments, call_id),))
        case "function_call_output" | "custom_tool_call_output":
            return AgentMessage("tool", fields.text_of(item.output, from_tool=True), call_id=call_id)
        case "tool_search_output":
            return AgentMessage("tool", tools.load(item.tools), call_id=call_id)
    raise fields.unsupported(f"items of type {item.type!r:.40}", "input")


def _recalled(item_id: str, recall: Recall) -> AgentMessage:
    """The part of an earlier reply that `_write_items` gave this id."""
    kind, reply_id, number = found.groups() if (found := _ITEM_ID.fullmatch(item_id)) else ("", "", "")
    if reply := recall(reply_id):
        if kind == "rs":
            return AgentMessage("assistant", "", thought=reply.thought)
        if kind == "msg":
            return AgentMessage("assistant", reply.text)
        if number and int(number) < len(reply.calls):
            return AgentMessage("assistant", "", calls=(reply.calls[int(number)],))
    raise RequestRefused(f"no reply of this episode has the item {item_id!r:.80}", field="input")


def _read_choice(choice: Any) -> tuple[ToolChoice, str | None]:
    match choice:
        case "auto" | "none" | "required":
            return choice, None
        case {"type": "function" | "custom", "name": str(name)}:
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
        "output": list(_write_items(reply, request)),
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


def _write_items(reply: AgentReply, request: AgentRequest) -> Iterator[Json]:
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
        item = {"id": f"fc_{reply.id}_{number}", "call_id": call.id, "status": "completed"}
        yield item | _write_call(call, request.tool(call.name))


def _write_call(call: Call, tool: AgentTool | None) -> Json:
    if tool and tool.kind == "search":
        return {"type": "tool_search_call", "execution": "client", "arguments": call.arguments}
    named = {"name": call.name}
    if tool and tool.namespace:
        named = {"name": call.name.removeprefix(f"{tool.namespace}."), "namespace": tool.namespace}
    if tool and tool.kind == "text":
        return {"type": "custom_tool_call", **named, "input": call.arguments[TEXT_ARGUMENT]}
    return {"type": "function_call", **named, "arguments": fields.arguments_text(call)}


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
        if item["type"] in _STREAMED:
            field, event = _STREAMED[item["type"]]
            yield (
                "output_item.added",
                {"output_index": index, "item": item | {field: "", "status": "in_progress"}},
            )
            yield f"{event}.delta", place | {"delta": item[field]}
            yield f"{event}.done", place | {field: item[field]}
        elif item["type"] == "tool_search_call":
            yield "output_item.added", {"output_index": index, "item": item | {"status": "in_progress"}}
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
