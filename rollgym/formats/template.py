"""Renders messages with a model's own chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jinja2 import TemplateError

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.errors import InputError, first_line
from rollgym.formats.pieces import KEY, NAME, QUESTION, call_id
from rollgym.policies.tokenizer import Tokenizer

ASKING = Message("user", QUESTION)
SET_BY_THE_ENGINE = {"tools", "tokenize", "add_generation_prompt", "continue_final_message", "conversation"}


class Described(Protocol):
    """What a template is told of a tool."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def schema(self) -> dict[str, Any]: ...


class ToolDescription(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any]


#: What a format is learned on where no tool is known yet.
STAND_IN_TOOL = ToolDescription(
    NAME,
    "zqdescription",
    {"type": "object", "properties": {KEY: {"type": "string", "description": "A value."}}},
)


class CallStyle(NamedTuple):
    """How a template wants to be given calls."""

    arguments_as_text: bool = False
    #: Some templates write only a call's id, and expect it to hold the name.
    name_in_id: bool = False

    def id_for(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}" if self.name_in_id else call_id(number)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Described],
        arguments: Mapping[str, Any],
        style: CallStyle | None = None,
    ) -> None:
        """`tools` are described to the model. With a `style`, calls get the ids and names that they lack."""
        self.tokenizer, self.tools, self.arguments, self.style = tokenizer, tools, arguments, style
        self.declared = tuple(map(declare_tool, tools))
        self.source = str(arguments.get("chat_template") or tokenizer.chat_template or "")
        self.exists = bool(self.source)
        if taken := SET_BY_THE_ENGINE.intersection(arguments):
            raise InputError(f"the engine sets the template argument {', '.join(sorted(taken))} itself")
        if arguments and not self.exists:
            raise InputError(f"{tokenizer.name} has no chat template to take {', '.join(arguments)}")

    def render(self, messages: Sequence[Message], *, prompt: bool = True) -> str:
        """Render a conversation.

        With `prompt`, end where the model writes: in a new turn, or in a last assistant message.
        """
        if not self.exists:
            return _transcript(messages, prompt)
        prefill = prompt and messages[-1].role == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                as_dicts(messages, self.style),
                tools=list(self.declared) or None,
                stand_in=messages[0] is ASKING,
                add_generation_prompt=prompt and not prefill,
                continue_final_message=prefill,
                **self.arguments,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            roles = ", ".join(message.role for message in messages)
            raise InputError(
                f"the chat template of {self.tokenizer.name} refuses the messages ({roles}): "
                f"{first_line(error)}"
            ) from None

    def after_question(self, *messages: Message, prompt: bool = False) -> str:
        """What these messages add to a stand-in question. Empty if the template refuses them."""
        try:
            return self.render([ASKING, *messages], prompt=prompt).rpartition(QUESTION)[2]
        except InputError:
            return ""


def calling(calls: Sequence[Call], text: str = "", **extra: Any) -> Message:
    """The assistant's message that makes these calls."""
    listed = []
    for call in calls:
        entry = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        listed.append(entry if call.id is None else {"id": call.id, **entry})
    return Message("assistant", text, {"tool_calls": listed, **extra})


def as_dicts(messages: Sequence[Message], style: CallStyle | None) -> list[dict[str, Any]]:
    """Turn messages into what a chat template takes.

    With a `style`, each call has an id, and each result the id and the name of its call.
    """
    dicts: list[dict[str, Any]] = [
        {"role": message.role, "content": message.content} | _extra(message) for message in messages
    ]
    if style is None:
        return dicts
    count = 0
    unanswered: list[dict[str, Any]] = []
    for message in dicts:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_styled(call, count + n, style) for n, call in enumerate(calls)]
            count, unanswered = count + len(calls), list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0) if len(unanswered) > 1 else unanswered[0]
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
    return dicts


def _extra(message: Message) -> dict[str, Any]:
    return {key: value for key, value in message.extra.items() if key not in ("role", "content")}


def _styled(call: Mapping[str, Any], number: int, style: CallStyle) -> dict[str, Any]:
    function = dict(call.get("function", call))
    if style.arguments_as_text and not isinstance(function.get("arguments"), str):
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
    return {"id": style.id_for(function["name"], number), "type": "function", **call, "function": function}


def declare_tool(tool: Described) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _transcript(messages: Sequence[Message], prompt: bool) -> str:
    """For a base model. A lone message stands as it is."""
    if len(messages) == 1:
        return messages[0].content
    text = "\n\n".join(f"{message.role.capitalize()}: {message.content}" for message in messages)
    return f"{text}\n\nAssistant:" if prompt and messages[-1].role != "assistant" else text
