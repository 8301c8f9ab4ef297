"""Anthropic's Messages."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from rollgym.core.text import note_for_media
from rollgym.rollout.gateway.apis import fields
from rollgym.rollout.gateway.apis.fields import Content, Json, Positive, Recall, Stops
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
    AgentReply,
    AgentRequest,
    AgentTool,
    RequestProblem,
    RequestRefused,
    ToolChoice,
)

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"end": "end_turn", "stop": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_ERROR_TYPES = {
    RequestProblem.KEY: "authentication_error",
    RequestProblem.ROUTE: "not_found_error",
    RequestProblem.SIZE: "request_too_large",
    RequestProblem.STOPPED: "api_error",
}


class _Block(Struct, gc=False):
    """The fields of all the kinds of block that can be read."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = None


class _AnthropicMessage(Struct, gc=False):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool = False


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ContextManagement(Struct, frozen=True):
    edits: list[Json] = []


class _MessagesBody(Struct):
    messages: list[_AnthropicMessage]
    model: str = ""
    system: Content = None
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    stop_sequences: Stops = []
    max_tokens: Positive | None = None
    stream: bool = False
    output_config: Json = {}
    output_format: Json | None = None
    context_management: _ContextManagement = _ContextManagement()


def read(body: Json, recall: Recall) -> AgentRequest:
    given, sampling, ignored = fields.read_body(body, _MessagesBody)
    schema = fields.read_format(
        "output_config.format", given.output_config.get("format") or given.output_format
    )
    if effort := {name: value for name, value in given.output_config.items() if name != "format"}:
        sampling["output_config"] = effort
    for edit in given.context_management.edits:
        # The environment's `keep_thoughts` decides on thoughts. Any other edit would shorten the context.
        if not str(edit.get("type")).startswith("clear_thinking"):
            raise fields.unsupported(
                f"the `context_management` edit {edit.get('type')!r:.60}", "context_management"
            )
        if edit.get("keep") == "all":
            ignored.append("context_management")
        else:
            sampling["context_management"] = edit
    own = [tool for tool in given.tools if not fields.is_web_search(tool.type)]
    tools = tuple(_read_tool(tool) for tool in own if not tool.defer_loading)
    deferred = tuple(_read_tool(tool) for tool in own if tool.defer_loading)
    ignored += fields.without_hosted(
        [str(tool.type) for tool in given.tools if fields.is_web_search(tool.type)], tools
    )
    messages = [part for message in given.messages for part in _read_message(message, (*tools, *deferred))]
    prefill = ""
    if messages and messages[-1].role == "assistant" and not messages[-1].calls:
        prefill = messages.pop().text
    choice = given.tool_choice
    return AgentRequest(
        messages=messages,
        instructions=fields.text_of(given.system),
        prefill=prefill,
        tools=tools,
        deferred=deferred,
        tool_choice=_CHOICES[choice.type],
        tool_name=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        stop=tuple(given.stop_sequences),
        max_tokens=given.max_tokens,
        schema=schema,
        ignored=tuple(ignored),
        sampling=sampling,
        model=given.model,
        stream=given.stream,
    )


def _read_message(message: _AnthropicMessage, tools: Sequence[AgentTool]) -> Iterator[AgentMessage]:
    """Each result in a user's message becomes a message of its own, before the user's words."""
    if isinstance(message.content, str):
        yield AgentMessage(message.role, message.content)
        return
    texts, thought, calls = [], "", []
    for block in message.content:
        match message.role, block.type:
            case _, "text":
                texts.append(block.text)
            case "assistant", "thinking":
                thought += block.thinking
            case "assistant", "tool_use":
                calls.append(fields.read_call(block.name, block.input, block.id))
            case "user", "tool_result":
                yield AgentMessage("tool", _result_text(block.content, tools), call_id=block.tool_use_id)
            case "user", "image" | "document" if any(one.type == "tool_result" for one in message.content):
                texts.append(note_for_media(block.type))
            case role, kind:
                raise fields.unsupported(f"content of type {kind!r:.40} from the {role}", "messages")
    if texts or message.role == "assistant":
        yield AgentMessage(message.role, "\n".join(texts), thought, tuple(calls))


def _result_text(content: Content, tools: Sequence[AgentTool]) -> str:
    if not isinstance(content, list):
        return content or ""
    return fields.text_of([_with_definition(part, tools) for part in content], from_tool=True)


def _with_definition(part: Json, tools: Sequence[AgentTool]) -> Json:
    """A `tool_reference` stands for the definition of the tool that it names."""
    if part.get("type") != "tool_reference":
        return part
    name = str(part.get("tool_name"))
    return {"type": "text", "text": next((fields.definition_of(t) for t in tools if t.name == name), name)}


def _read_tool(tool: _Tool) -> AgentTool:
    fields.require("tools.type", tool.type, [None, "custom"])
    return fields.read_tool(tool.name, tool.description, tool.input_schema)


def write(reply: AgentReply, request: AgentRequest) -> Json:
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": list(_write_blocks(reply)),
        "stop_reason": _STOP_REASONS[reply.end],
        "stop_sequence": reply.message.stop or None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens},
    }


def _write_blocks(reply: AgentReply) -> Iterator[Json]:
    message = reply.message
    if message.thought:
        yield {"type": "thinking", "thinking": message.thought, "signature": reply.id}
    if message.text or not message.calls:
        yield {"type": "text", "text": message.text}
    for call in message.calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def stream(reply: AgentReply, request: AgentRequest) -> Iterator[bytes]:
    for data in _events(write(reply, request), reply):
        yield fields.event(data, named=True)


def _events(whole: Json, reply: AgentReply) -> Iterator[Json]:
    usage = whole["usage"]
    begun = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": whole | begun}
    calls = iter(reply.message.calls)
    for index, block in enumerate(whole["content"]):
        if block["type"] == "thinking":
            empty: Json = {"thinking": "", "signature": ""}
            deltas = [{"type": f"{part}_delta", part: block[part]} for part in empty]
        elif block["type"] == "text":
            empty = {"text": ""}
            deltas = [{"type": "text_delta", "text": block["text"]}]
        else:
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": fields.arguments_text(next(calls))}]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"]}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def error(refusal: RequestRefused) -> Json:
    message = refusal.message
    if refusal.problem is RequestProblem.LIMIT:
        message = f"prompt is too long: {message}"  # words that clients look for
    kind = _ERROR_TYPES.get(refusal.problem, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def stream_error(refusal: RequestRefused) -> bytes:
    return fields.event(error(refusal), named=True)
