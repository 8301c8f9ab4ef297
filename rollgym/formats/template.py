"""Derives, from a model's own chat template, the text that joins a new message to a finished turn.

History is never rendered again: templates rewrite it (Qwen3 deletes old thoughts), and text does not
tokenise back to the ids that were sampled. Instead the new messages are rendered after a stand-in
conversation, and what follows the stand-in's last reply is the joint.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from msgspec.structs import replace

from rollgym.core.records import Markup, spans_of
from rollgym.core.task import Message
from rollgym.errors import InputError, first_line
from rollgym.policies.tokenizer import Tokenizer
from rollgym.tools.tool import Tool

# Noncharacters, which Unicode keeps for a program's own use.
_REPLY = "reply\ufdd0"
_FENCE = "\ufdd1"
_QUESTION = Message("user", "question")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Tool], arguments: Mapping[str, Any]) -> None:
        """`tools` are described to the model through the template, for native calls."""
        self._tokenizer = tokenizer
        self._tools = tools
        self._arguments = dict(arguments)
        self._checked: set[str] = set()
        self.exists = bool(tokenizer.chat_template or arguments.get("chat_template"))
        ours = {"tools", "tokenize", "add_generation_prompt", "continue_final_message", "conversation"}
        if taken := ours.intersection(arguments):
            raise InputError(f"the engine sets the template argument {', '.join(sorted(taken))} itself")
        if arguments and not self.exists:
            raise InputError(f"{tokenizer.name} has no chat template to take {', '.join(arguments)}")
        if tools:
            without = self.render([_QUESTION])
            self._arguments["tools"] = [declare_tool(tool) for tool in tools]
            if self.render([_QUESTION]) == without:
                raise InputError(
                    f"the chat template of {tokenizer.name} ignores tools=, so the model would never "
                    "learn of them; use calls=tags"
                )

    def render(self, messages: Sequence[Message], *, prompt: bool = True) -> str:
        """With `prompt`, end where the model writes: in a new turn, or in a last assistant message."""
        if not self.exists:
            return _transcript(messages, prompt)
        prefill = prompt and messages[-1].role == "assistant"
        try:
            text: str = self._tokenizer.apply_chat_template(
                [{**message.extra, "role": message.role, "content": message.content} for message in messages],
                add_generation_prompt=prompt and not prefill,
                continue_final_message=prefill,
                **self._arguments,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message.role for message in messages)
            raise InputError(
                f"the chat template of {self._tokenizer.name} refuses the messages ({roles}): "
                f"{first_line(error)}"
            ) from None
        return text

    def joint(self, messages: Sequence[Message], *, again: bool) -> list[tuple[str, bool]]:
        """The (text, trusted) spans from the end of a reply to the start of the next.

        `again` says that this role has spoken before, which DeepSeek's template renders differently.
        """
        role = messages[0].role
        history = [_QUESTION, *([Message("assistant", "reply"), Message(role, "result")] if again else [])]
        fenced = [replace(message, content=self._fence(message.content)) for message in messages]
        _, found, joint = self.render([*history, Message("assistant", _REPLY), *fenced]).partition(_REPLY)
        if not found:
            raise self._unusable(role, "it leaves out the assistant's reply")
        return [(text, n % 2 == 0) for n, text in enumerate(joint.split(_FENCE))]

    @cached_property
    def end_marker(self) -> int | None:
        """The control token that closes an assistant's turn, if the template has one."""
        closing = self.render([_QUESTION, Message("assistant", _REPLY)], prompt=False).partition(_REPLY)[2]
        return next((control.id for control in self._tokenizer.find_controls(closing)), None)

    def check(self, role: str) -> None:
        """Compare the joints for this role with full renders of a conversation of several rounds."""
        if role in self._checked:
            return
        conversation = [Message("user", "What is two and two?")]
        for n, word in enumerate(("First", "Second", "Third")):
            calls = self._sample_calls() if role == "tool" else {}
            result = Message(role, f"{word} result")
            conversation += [Message("assistant", f"{word} reply", calls), result]
            spans = self.joint([result], again=n > 0)
            joint, full = "".join(text for text, _ in spans), self.render(conversation)
            if result.content not in joint:
                raise self._unusable(role, "it leaves such messages out")
            if not full.endswith(joint if calls else f"{word} reply{joint}"):
                raise self._unusable(role, f"a full render ends {full[-len(joint) - 12 :]!r}, not {joint!r}")
            ids = self._tokenizer.encode(spans)
            if self._tokenizer.encode_prompt(full)[-len(ids) :] != ids:
                raise self._unusable(role, f"{joint!r} has other ids within a full render")
        self._checked.add(role)

    def _fence(self, content: str) -> str:
        """Mark the control tokens in a message, so that they can be told from the template's own."""
        spans = spans_of(content)
        return "".join(span.text if isinstance(span, Markup) else self._fence_text(span) for span in spans)

    def _fence_text(self, content: str) -> str:
        content = content.replace(_FENCE, "\ufffd")
        pieces, at = [], 0
        for start, end, _ in self._tokenizer.find_controls(content):
            pieces += [content[at:start], content[start:end]]
            at = end
        return _FENCE.join([*pieces, content[at:]])

    def _sample_calls(self) -> dict[str, Any]:
        calls = [{"type": "function", "function": {"name": t.name, "arguments": {}}} for t in self._tools[:1]]
        return {"tool_calls": calls} if calls else {}

    def _unusable(self, role: str, why: str) -> InputError:
        return InputError(
            f"cannot append {role!r} messages with the chat template of {self._tokenizer.name}: {why}. "
            "Use another role, or inline observations."
        )


def declare_tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _transcript(messages: Sequence[Message], prompt: bool) -> str:
    """For a base model. A lone message stands as it is."""
    if len(messages) == 1:
        return messages[0].content
    text = "\n\n".join(f"{message.role.capitalize()}: {message.content}" for message in messages)
    return f"{text}\n\nAssistant:" if prompt and messages[-1].role != "assistant" else text
