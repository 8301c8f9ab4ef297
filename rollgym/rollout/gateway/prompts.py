"""A request's messages as the model's chat template takes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from rollgym.core.task import Message
from rollgym.errors import InputError
from rollgym.formats.agent_format import AgentFormat
from rollgym.formats.template import calling
from rollgym.rollout.gateway.apis.fields import arguments_text
from rollgym.rollout.gateway.neutral import AgentMessage, AgentRequest, RequestRefused

_BILLING = "x-anthropic-billing-header:"
_ASK_FOR_JSON = "Give your final reply as nothing but JSON that fits this schema:\n"


def whole_conversation(request: AgentRequest, chat: AgentFormat, *, thoughts: bool) -> list[Message]:
    """Many templates allow one system message only, so those at the start are joined."""
    leading = list(takewhile(lambda message: message.role == "system", request.messages))
    system = "\n\n".join(filter(None, (request.instructions, *(message.text for message in leading))))
    later = later_messages(request.messages[len(leading) :], chat, thoughts=thoughts)
    return [Message("system", system), *later] if system else later


def later_messages(given: Sequence[AgentMessage], chat: AgentFormat, *, thoughts: bool) -> list[Message]:
    messages = []
    for message in given:
        extra: dict[str, Any] = {chat.thought_key: message.thought} if thoughts and message.thought else {}
        if message.calls:
            # The template gives them ids of the form that it needs.
            calls = [replace(call, id=None) for call in message.calls]
            messages.append(calling(calls, message.text, **extra))
        else:
            messages.append(Message(message.role, message.text, extra))
    return chat.with_late_system_shown(messages)


def asking_for_json(messages: Sequence[Message], schema: dict[str, Any]) -> list[Message]:
    """The messages, ending with the user's words that ask for the schema."""
    words = _ASK_FOR_JSON + msgspec.json.encode(schema).decode()
    if messages and messages[-1].role == "user":
        return [*messages[:-1], Message("user", f"{messages[-1].content}\n\n{words}")]
    return [*messages, Message("user", words)]


def texts_of(messages: Sequence[AgentMessage]) -> Iterator[str]:
    """What every template shows of them. Some leave out thoughts."""
    for message in messages:
        yield from (message.role, message.text, *map(arguments_text, message.calls))


def all_texts(request: AgentRequest) -> list[str]:
    declared = msgspec.json.encode((request.tools, request.schema)).decode()
    return [request.instructions, request.prefill, declared, *texts_of(request.messages)]


@contextmanager
def template_refusals() -> Iterator[None]:
    """Messages that the chat template will not take are the request's fault, and not the episode's."""
    try:
        yield
    except (InputError, RecursionError) as error:
        raise RequestRefused(str(error), field="messages") from None


def without_billing_line(request: AgentRequest) -> AgentRequest:
    """Claude Code begins its system prompt with a line for its provider, which changes between requests."""
    if request.instructions.startswith(_BILLING):
        return replace(request, instructions=request.instructions.partition("\n")[2])
    match request.messages:
        case [AgentMessage("system", text), *rest] if text.startswith(_BILLING):
            return replace(request, messages=[AgentMessage("system", text.partition("\n")[2]), *rest])
    return request
