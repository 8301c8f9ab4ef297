"""One model's way of spelling a turn, a thought and a call, learned from its template and checked."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.core.thoughts import CLOSE, OPEN, ThoughtMarkers
from rollgym.formats.argument_types import ArgumentTypes
from rollgym.formats.calls import CallSyntax, ParseCalls, Schemas, read_calls
from rollgym.formats.deltas import Deltas, Spans
from rollgym.formats.escaping import render_escaped
from rollgym.formats.learning import choose_syntax, require_tools
from rollgym.formats.pieces import KEY, MARKER, NAME, VALUE
from rollgym.formats.samples import Samples
from rollgym.formats.showing import Showing
from rollgym.formats.template import STAND_IN_TOOL, ChatTemplate, Described, ToolDescription, calling
from rollgym.formats.turns import learn_turns
from rollgym.policies.tokenizer import Tokenizer
from rollgym.tools.schemas import ToolSchema


class ParsedTurn(NamedTuple):
    """A turn's parts, without the model's markup."""

    thought: str
    text: str
    calls: tuple[Call, ...]


class TurnParser(NamedTuple):
    """The part of a format that needs no tokenizer. Without a `syntax`, calls are not native."""

    markers: ThoughtMarkers
    syntax: CallSyntax | None
    schemas: Schemas

    @classmethod
    def of(
        cls, markers: ThoughtMarkers, syntax: CallSyntax | None, tools: Sequence[Described]
    ) -> "TurnParser":
        if syntax is None:
            return cls(markers, None, {})
        return cls(replace(markers, call=syntax.opening), syntax, {}).offering(tools)

    def offering(self, tools: Sequence[Described]) -> "TurnParser":
        """The parser that knows these tools too."""
        schemas = dict(self.schemas)
        for tool in tools:
            if tool.name not in schemas or schemas[tool.name].schema != tool.schema:
                schemas[tool.name] = ArgumentTypes(ToolSchema(tool.schema, tool.name))
        return self._replace(schemas=schemas)

    def parse(self, text: str, thinking: bool = False) -> ParsedTurn:
        """Split a turn into its thought, its words and its calls.

        `thinking` says that the turn began inside a thought. A call in a thought is no call.
        """
        thoughts = list(self.markers.thoughts(text, thinking))
        rest = text[thoughts[-1].end :] if thoughts else text
        calls: tuple[Call, ...] = ()
        if self.syntax and not self._is_one_message_to_user(rest):
            calls, rest = read_calls(self.syntax, rest, self.schemas)
        words = "\n\n".join(filter(None, (thought.words.strip() for thought in thoughts)))
        return ParsedTurn(words, self.markers.without_markup(rest, headed_only=bool(calls)).strip(), calls)

    def _is_one_message_to_user(self, reply: str) -> bool:
        """On channels, a call may start with plain words, which such a message could hold as well."""
        reply = reply.lstrip()
        header = next(filter(reply.startswith, self.markers.headers), None)
        return header is not None and not MARKER.search(reply, len(header))


class ChatFormat:
    """Writes prompts and reads turns as one model's chat template does.

    Making one raises `InputError` unless the calls that the template writes parse back.
    """

    #: What to suggest if the template cannot make native calls.
    _fallbacks: Sequence[str] = ("calls=tags",)

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Described] = (),
        calls: str | ParseCalls = "tags",
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.native = calls != "tags"
        arguments = template_args or {}
        self._showing = Showing(tokenizer, arguments)
        #: The tools that the template describes, and the same as it is given them.
        self.tools: tuple[Described, ...] = ()
        self.shown: Sequence[Described] = ()
        if self.native:
            require_tools(ChatTemplate(tokenizer, [STAND_IN_TOOL], arguments), self._fallbacks)
            self.tools = tuple(tools or [STAND_IN_TOOL])
            self.shown = self._shown(tools) or self.tools
        self.template = ChatTemplate(tokenizer, self.shown, arguments)
        self._markers, self._reply_end = learn_turns(self.template)
        samples = Samples.of(self.template, self._markers, self._reply_end) if self.native else None
        syntax = choose_syntax(calls, self.template, samples, self._fallbacks) if self.native else None
        if samples:
            self.template = samples.template
        self._samples, self._deltas = samples, Deltas(self.template, samples)
        self.parser = TurnParser.of(self._markers, syntax, tools)
        self.markers = self.parser.markers
        #: The control tokens that end a turn, beside the tokenizer's EOS.
        self.end_ids = (self._reply_end.ids | self._calls_end(samples)) - {tokenizer.eos_id}

    def offering(self, tools: Sequence[Described]) -> Self:
        """The same format for an episode with other tools. What was learned of the template is kept."""
        other = copy.copy(self)
        other.tools, other.shown = tuple(tools), self._shown(tools)
        other.parser = self.parser.offering(tools)
        other.declare(other.shown)
        return other

    def declare(self, tools: Sequence[Described]) -> None:
        """The deltas change too, since some templates list the tools before the last user message."""
        self.template = ChatTemplate(self.tokenizer, tools, self.template.arguments, self.template.style)
        self._deltas = Deltas(self.template, self._samples)

    def _shown(self, tools: Sequence[Described]) -> list[ToolDescription]:
        return [self._showing.tool(tool.description, ToolSchema(tool.schema, tool.name)) for tool in tools]

    def prompt(self, messages: Sequence[Message]) -> str:
        """The conversation, up to where the model writes."""
        return self.template.render(messages)

    def prompt_spans(self, messages: Sequence[Message]) -> Spans:
        """The same as (text, trusted) spans, in which a control token that a message spells stays text."""
        return render_escaped(self.template, messages)

    def delta(self, messages: Sequence[Message], calls: Sequence[Call] = (), *, again: bool = False) -> Spans:
        """The (text, trusted) spans from the end of a turn that made `calls` to the start of the next.

        `again` says that the first message's role has spoken before.
        """
        for message in messages:
            self._deltas.check(message.role, after_calls=bool(calls))
        return self._deltas.delta(messages, calls, again=again)

    def parse(self, text: str, thinking: bool = False) -> ParsedTurn:
        return self.parser.parse(text, thinking)

    def calls_in(self, text: str, thinking: bool) -> tuple[Call, ...]:
        """A turn's native calls. Under tags it has none."""
        return self.parse(text, thinking).calls if self.native else ()

    def message(self, text: str, thinking: bool) -> Message | None:
        """A turn with calls, as chat data sets hold one. None if a call cannot be read."""
        thought, words, calls = self.parse(text, thinking)
        if any(call.error for call in calls):
            return None
        return calling(calls, f"{OPEN}\n{thought}\n{CLOSE}\n\n{words}".strip() if thought else words)

    def check(self, role: str) -> None:
        """Refuse a template with which messages of this role cannot be appended."""
        self._deltas.check(role, after_calls=self.native)

    def already_written(self, delta: Sequence[int], last_token: int) -> int:
        """How many of a delta's first ids the model has made needless, by ending on `last_token`."""
        if not self.tokenizer.is_control(last_token):
            return 0
        # It may have closed its turn with another marker than the template's (<|eom_id|>).
        for closing in (last_token, self._closing_id):
            if closing in delta[:2]:
                return delta.index(closing) + 1
        return 0

    @cached_property
    def _closing_id(self) -> int | None:
        return next((control.id for control in self.tokenizer.find_controls(self._reply_end.closing)), None)

    def _calls_end(self, samples: Samples | None) -> set[int]:
        """The token with which the model hands over to the tools."""
        if samples is None or (samples.end and samples.end == self._reply_end.closing.strip()):
            return set()
        spans = self._deltas.delta([Message("tool", "result")], [Call(NAME)], again=False)
        delta = spans[0][0].lstrip()
        within_a_turn = samples.calls(Call(NAME, {KEY: VALUE})) + self._markers.closing
        first = self.tokenizer.find_controls(delta)[:1]
        return {c.id for c in first if c.start == 0 and delta[: c.end] not in within_a_turn}
