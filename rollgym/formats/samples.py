"""Has a template write calls, to learn its delimiters from them and to check that they parse back."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from msgspec.structs import replace

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.core.thoughts import ThoughtMarkers
from rollgym.formats.argument_types import NO_TYPES, ArgumentTypes
from rollgym.formats.calls import CallSyntax, read_calls
from rollgym.formats.pieces import KEY, MARKER, NAME, OTHER_NAME, TEXT, THOUGHT, VALUE, call_id
from rollgym.formats.template import CallStyle, ChatTemplate, calling
from rollgym.formats.turns import THOUGHT_KEYS, TurnEnd, written_turn
from rollgym.tools.schemas import ToolSchema, named

#: Each argument's type and value.
_ARGUMENTS: dict[str, tuple[Any, Any]] = {
    "code": ("string", "  if a < b:\n\tprint('it\\'s \\n', \"é→\", end='')\n<b>1</b><i>&amp;</i> {[,\n"),
    "count": ("integer", -3),
    "digits": ("string", "007"),
    "empty": ("string", ""),
    "flag": ("boolean", False),
    "items": ("array", [1, "a \"b\" 'c'", {"deep": [True, "7"]}]),
    "json": ("string", '{"a": 1}'),
    "share": ("number", 0.25),
    "table": ("object", {"k": "v", "n": 2}),
    "tags": ("string", "<think>a</think> b"),
    "word": ("string", "true"),
}
_SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, (kind, _) in _ARGUMENTS.items()}}
_SCHEMAS = {name: ArgumentTypes(ToolSchema(_SCHEMA, name)) for name in (NAME, OTHER_NAME)}
_SIMPLE = Call(NAME, {"word": "hello"})
_HARD = Call(OTHER_NAME, {key: value for key, (_, value) in _ARGUMENTS.items()})
_ONE = Call(NAME, {KEY: VALUE})


class Samples:
    """Turns with calls, as one template writes them."""

    def __init__(self, template: ChatTemplate, markers: ThoughtMarkers, reply_end: TurnEnd) -> None:
        self.template, self.markers, self._reply_end = template, markers, reply_end
        self._end_ids = reply_end.ids | {template.tokenizer.eos_id}
        self._written: dict[str, str] = {}

    @classmethod
    def of(cls, template: ChatTemplate, markers: ThoughtMarkers, reply_end: TurnEnd) -> "Samples | None":
        """Have a template write sample calls.

        In the first style in which the template writes a call. None if it writes none.

        Arguments go in as JSON text only if the template cannot spell them. One that can will often copy
        such text as it is, which is not what its model writes.
        """
        for name_in_id, as_text in product((False, True), repeat=2):
            style = CallStyle(as_text, name_in_id)
            styled = ChatTemplate(template.tokenizer, template.tools, template.arguments, style)
            turn = written_turn(styled, calling([_ONE]))
            if NAME in turn and VALUE in turn and repr(_ONE.arguments) not in turn:
                return cls(styled, markers, reply_end)
        return None

    def calls(self, *calls: Call) -> str:
        """The calls alone, without an empty thought before them or the end of the turn."""
        # Measured on one call, since what closes a channel's thought also stands between calls.
        one = self._turn(calling([_ONE]))
        thought = one.removesuffix(self.markers.after_thoughts(one, False))
        return self._turn(calling(calls)).removeprefix(thought)

    def without_end(self, turn: str) -> str:
        return turn.rstrip().removesuffix(self.end).rstrip()

    @cached_property
    def parallel(self) -> bool:
        """Whether the template writes several calls in a turn."""
        return self._whole_turn(calling([_ONE, replace(_ONE, name=OTHER_NAME)])).count(VALUE) == 2

    @cached_property
    def end(self) -> str:
        """What the template writes after a last turn's calls, to end it. That may be nothing."""
        tail = self._whole_turn(calling([_ONE])).rpartition(VALUE)[2].rstrip()
        closing = self._reply_end.closing.strip()
        if closing and tail.endswith(closing):
            return closing
        for control in self.template.tokenizer.find_controls(tail):
            if control.id in self._end_ids:
                return tail[control.start :]
        if not closing:
            return ""  # the next turn's header is all that ends one
        last = "".join(MARKER.findall(tail)[-1:])
        # A marker that also stands between two calls ends a call, and not the turn.
        two = self._whole_turn(calling([_ONE, _ONE])) if self.parallel else ""
        return last if tail.endswith(last) and two.count(last) < 2 else ""

    def misreading(self, syntax: CallSyntax, *, exact: bool) -> str | None:
        """How `syntax` misreads a turn that the template writes, if it does.

        With `exact`, it must also find the calls' ids, and leave none of their markup in the text.
        """
        markers = replace(self.markers, call=syntax.opening)
        schemas = _SCHEMAS | {call.name: NO_TYPES for call in self._own_calls}
        for message, wanted in self._cases():
            turn = self._turn(message)
            if self._holds_end(turn):
                return f"it writes {turn!r:.300}, which would be cut at the end-of-turn marker in it"
            calls, rest = read_calls(syntax, markers.after_thoughts(turn, self._inside(turn)), schemas)
            if _comparable(calls) != _comparable(wanted):
                return f"it writes {turn!r:.300}, which is read as {list(calls)!r:.300}"
            text = markers.without_markup(rest, headed_only=bool(calls)).strip()
            if exact and text not in ("", message.content):
                return f"it writes {turn!r:.300}, of which {text!r:.100} is taken for the reply"
            if exact and call_id(0) in turn and calls[0].id != call_id(0):
                return f"it writes {turn!r:.300}, whose id is not found"
        return None

    def _cases(self) -> Iterator[tuple[Message, list[Call]]]:
        several = [[_HARD, Call(NAME), _SIMPLE]] if self.parallel else []
        for calls in ([_SIMPLE], [Call(NAME)], [_HARD], *several):
            yield calling(calls), calls
        for call in self._own_calls:
            yield calling([call]), [call]
        yield Message("assistant", TEXT), []
        thinking: list[dict[str, Any]] = [
            {key: THOUGHT} for key in THOUGHT_KEYS if key in self.template.source
        ]
        for message in (calling([_SIMPLE], TEXT), *(calling([_SIMPLE], **extra) for extra in thinking)):
            # A template may refuse words beside a call, write only the words, or make them a turn.
            if "hello" in (turn := self._turn(message)) and not self._holds_end(turn):
                yield message, [_SIMPLE]

    @cached_property
    def _own_calls(self) -> list[Call]:
        """A call to each tool that has more than letters and digits in its name or in an argument's."""
        calls = []
        for tool in self.template.tools:
            keys = named(tool.schema)
            if not all(word.isascii() and word.isidentifier() for word in (tool.name, *keys)):
                calls.append(Call(tool.name, dict.fromkeys(keys, "hello")))
        return calls

    def _holds_end(self, turn: str) -> bool:
        return any(control.id in self._end_ids for control in self.template.tokenizer.find_controls(turn))

    def _inside(self, turn: str) -> bool:
        """Whether the turn goes on with a thought that the prompt opened."""
        return self.markers.opening not in turn and turn.lstrip().startswith(THOUGHT)

    def _turn(self, message: Message) -> str:
        turn = self._whole_turn(message)
        if "tool_calls" in message.extra:
            return self.without_end(turn)
        return turn.removesuffix(self._reply_end.closing)

    def _whole_turn(self, message: Message) -> str:
        key = repr(message)
        if key not in self._written:
            self._written[key] = written_turn(self.template, message)
        return self._written[key]


def _comparable(calls: Sequence[Call]) -> str:
    """As text, since 0 == False. Some templates sort the keys."""
    return json.dumps(
        [[call.name, call.arguments, call.error] for call in calls], sort_keys=True, default=repr
    )
