"""A model's format for an agent, whose prompts and tools are all untrusted, and which may demand a call."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.errors import InputError
from rollgym.formats.calls import ParseCalls
from rollgym.formats.chat_format import ChatFormat
from rollgym.formats.deltas import Spans
from rollgym.formats.escaping import Escaper
from rollgym.formats.pieces import KEY, MARKER, NAME, THOUGHT, VALUE
from rollgym.formats.template import STAND_IN_TOOL, Described, ToolDescription, calling
from rollgym.formats.turns import THOUGHT_KEYS, written_turn
from rollgym.policies.tokenizer import Tokenizer

_CALL = Call(NAME, {KEY: VALUE})
_AFTER_NAME = re.compile(rf"{MARKER.pattern}|[^\w\s]*\n?")
_NUMBERED_WORD = re.compile(r"zq\d+zq")
_SHORTEST_PROOF = 12
#: Enough for the control token that most prompts begin with.
_HEAD_CHARACTERS = 64


class ThoughtFrame(NamedTuple):
    #: What opens the thought. Empty if the template's prompt does that.
    opening: str
    #: The white space after its closing marker.
    gap: str


class AgentFormat(ChatFormat):
    """A chat format that escapes all that it is given, and that can force a call.

    It is learned without tools, and `offering` gives it those of a request.
    """

    _fallbacks = ()

    def __init__(
        self, tokenizer: Tokenizer, calls: str | ParseCalls, template_args: Mapping[str, Any]
    ) -> None:
        super().__init__(tokenizer, (), calls, template_args)
        self._escaper = Escaper(tokenizer.control_texts)
        self._deltas_list_tools = self.native and any(
            STAND_IN_TOOL.description in text
            for role, calls_made in (("user", []), ("tool", [_CALL]))
            for text, _ in self._deltas.delta([Message(role, VALUE)], calls_made, again=False)
        )

    def declare(self, tools: Sequence[Described]) -> None:
        escape = self._escaper.escape
        deltas = self._deltas
        super().declare(
            [ToolDescription(tool.name, escape(tool.description), escape(tool.schema)) for tool in tools]
        )
        if not self._deltas_list_tools:
            self._deltas = deltas  # which are checked already, and spare each turn a render of every schema

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """The conversation up to where the model writes. Its only control tokens are the template's own."""
        escape = self._escaper.escape
        escaped = [Message(m.role, escape(m.content), escape(m.extra)) for m in messages]
        text = self.prompt(escaped)
        if not _holds_each_in_order(text, escaped):
            self._require_shown(messages)
        spans = self._escaper.unescape(text)
        # `encode` is much the faster, but it knows nothing of how a tokenizer treats the start of a text.
        first = self.tokenizer.find_controls(text[:_HEAD_CHARACTERS])[:1]
        if len(spans) > 1 or (first and first[0].start == 0):
            return self.tokenizer.encode(spans)
        return self.tokenizer.encode_prompt(text)

    def _require_shown(self, messages: Sequence[Message]) -> None:
        """Refuse a conversation of which the template would drop a message.

        A template may rewrite a text, so this renders a numbered word in place of each.
        """
        stand_ins, expected = [], {}
        for number, message in enumerate(messages):
            word, calls = f"zq{number}zq" if message.content else "", message.extra.get("tool_calls", ())
            stand_ins.append(calling([_CALL] * len(calls), word) if calls else Message(message.role, word))
            if _must_be_shown(message):
                expected[word] = number, message.role
        shown = set(_NUMBERED_WORD.findall(self.prompt(stand_ins)))
        for word, (number, role) in expected.items():
            if word not in shown:
                raise InputError(
                    f"the chat template of {self.tokenizer.name} leaves out message {number + 1}, "
                    f"whose role is {role!r}"
                )

    def with_late_system_shown(self, later: Sequence[Message]) -> list[Message]:
        """Messages that follow a conversation's start. The system's become the user's, if need be."""
        if all(message.role != "system" for message in later) or self._shows_late_system:
            return list(later)
        shown: list[Message] = []
        for before, message in zip([None, *later], later, strict=False):
            roles = {message.role, before and before.role}
            # Joined, since some templates refuse two of the user's in a row.
            if roles in ({"system"}, {"system", "user"}):
                shown[-1] = Message("user", f"{shown[-1].content}\n\n{message.content}")
            else:
                shown.append(Message("user", message.content) if message.role == "system" else message)
        return shown

    @cached_property
    def _shows_late_system(self) -> bool:
        try:
            self._deltas.check("system", after_calls=False)
        except InputError:
            return False
        return VALUE in self.template.after_question(Message("system", VALUE), prompt=True)

    def delta(self, messages: Sequence[Message], calls: Sequence[Call] = (), *, again: bool = False) -> Spans:
        """Some templates list the tools again in a delta."""
        spans: Spans = []
        for text, trusted in super().delta(messages, calls, again=again):
            spans += self._escaper.unescape(text) if trusted else [(text, False)]
        return spans

    @cached_property
    def thought_key(self) -> str:
        """Where the template looks for a message's thought."""
        return next((key for key in THOUGHT_KEYS if key in self.template.source), THOUGHT_KEYS[0])

    @cached_property
    def opens_thought(self) -> bool:
        """Whether each turn begins inside a thought."""
        return self.markers.opens(self._turn_header)

    @cached_property
    def thought_frame(self) -> ThoughtFrame | None:
        """How a turn's thought begins and ends. None if this model, with these arguments, has none."""
        extra: dict[str, Any] = {self.thought_key: THOUGHT}
        message = calling([_CALL], **extra) if self._samples else Message("assistant", VALUE, extra)
        opening, found, rest = written_turn(self.template, message).partition(THOUGHT)
        after = rest.partition(self.markers.closing)[2]
        gap = after.removesuffix(after.lstrip())
        if self.opens_thought:
            return ThoughtFrame("", gap)
        if found and self.markers.own and not self.markers.closes(self._turn_header):
            return ThoughtFrame(self._at_turn_start(opening), gap)
        return None

    def call_opening(self, name: str | None) -> str:
        """The markup after which the model can only write a call, or a call to the tool of this name."""
        if self._samples is None or self.parser.syntax is None:
            raise InputError(f"the chat template of {self.tokenizer.name} does not show how a call begins")
        before, _, after = self._samples.calls(_CALL).partition(NAME)
        before = before.lstrip() if self.thought_frame else self._at_turn_start(before)
        if name is None:
            marker = re.search(self.parser.syntax.opening, before)
            return before[: marker.end()] if marker and marker[0] else before
        # What ends the name, or the model could make a longer one of it.
        delimiter = next(_AFTER_NAME.finditer(after))[0]
        needs_arguments = not self._samples.calls(Call(NAME)).partition(NAME)[2].startswith(delimiter)
        return before + name + ("" if needs_arguments else delimiter)

    @cached_property
    def call_closing(self) -> str | None:
        """The marker that ends a call, if another call could follow it."""
        if self._samples is None or not self._samples.parallel:
            return None
        call = self._samples.calls(_CALL)
        return next((marker for marker in MARKER.findall(call) if call.endswith(marker)), None)

    @cached_property
    def _turn_header(self) -> str:
        return self.template.after_question(prompt=True)

    def _at_turn_start(self, markup: str) -> str:
        """Without the white space that the turn's header has written already."""
        return markup.lstrip() if self._turn_header[-1:].isspace() else markup


def _must_be_shown(message: Message) -> bool:
    """Many templates leave out the words beside a call."""
    return bool(message.content) and "tool_calls" not in message.extra


def _holds_each_in_order(prompt: str, messages: Sequence[Message]) -> bool:
    """A quick proof that no message was dropped. A short text may be there by chance."""
    at = 0
    for text in (message.content.strip() for message in messages if _must_be_shown(message)):
        if len(text) < _SHORTEST_PROOF or (at := prompt.find(text, at)) < 0:
            return False
        at += len(text)
    return True
