"""Reads turns that are given as text, as `score` and `probe` get them, in a model's own format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rollgym.core.records import Call
from rollgym.core.task import Message
from rollgym.core.thoughts import THINK_TAGS, ThoughtMarkers
from rollgym.errors import InputError
from rollgym.formats.calls import ParseCalls, given_syntax
from rollgym.formats.chat_format import ChatFormat, TurnParser
from rollgym.formats.pieces import CALL_ID, NAME, TEXT, WORD
from rollgym.formats.template import ASKING
from rollgym.formats.template_args import refuse_unread
from rollgym.policies.tokenizer import Tokenizer
from rollgym.tools.tool import Tool


class Frame(NamedTuple):
    """Regular expressions for what stands before and after the environment's messages in a log."""

    before: str
    after: str


_CHAT_ML_TURN = r"(?:<\|im_end\|>\n<\|im_start\|>assistant\n|\nassistant\n)"
_LLAMA_TURN = r"<\|eot_id\|><\|start_header_id\|>assistant<\|end_header_id\|>\n\n"
#: The frames and end markers of the named formats' first models, for logs that come without a tokenizer.
_USUAL = {
    "hermes": (
        (
            Frame(
                r"(?:<\|im_end\|>\n<\|im_start\|>user\n|\nuser\n)?<tool_response>",
                "</tool_response>" + _CHAT_ML_TURN + "?",
            ),
            Frame(r"<\|im_end\|>\n<\|im_start\|>user\n", _CHAT_ML_TURN),
        ),
        ("<|im_end|>",),
    ),
    "llama": (
        (Frame(r"<\|start_header_id\|>(?:ipython|user)<\|end_header_id\|>", _LLAMA_TURN),),
        ("<|eot_id|>", "<|eom_id|>"),
    ),
}


@dataclass(frozen=True)
class LogFormat:
    parser: TurnParser
    #: Whether the template opens a thought at the start of each turn.
    opens_thought: bool = False
    frames: tuple[Frame, ...] = ()
    ends: tuple[str, ...] = ()

    @property
    def markers(self) -> ThoughtMarkers:
        return self.parser.markers

    @property
    def native(self) -> bool:
        return self.parser.syntax is not None

    def offering(self, tools: Sequence[Tool]) -> "LogFormat":
        return replace(self, parser=self.parser.offering(tools)) if self.native else self

    def calls(self, text: str, thinking: bool) -> tuple[Call, ...]:
        return self.parser.parse(text, thinking).calls if self.native else ()

    def without_end(self, turn: str) -> str:
        end = next(filter(turn.rstrip().endswith, self.ends), None)
        return turn if end is None else turn.rstrip().removesuffix(end)

    def turns(self, logged: str) -> list[str]:
        """The policy's turns in a whole response. What the environment said between them is dropped."""
        if not self.frames:
            return [logged]
        starts = list(re.finditer("|".join(f"({frame.before})" for frame in self.frames), logged))
        bounds = [*(start.start() for start in starts), len(logged)]
        turns = [logged[: bounds[0]]]
        for start, bound in zip(starts, bounds[1:], strict=True):
            after = self.frames[(start.lastindex or 1) - 1].after
            closings = list(re.compile(after).finditer(logged, start.end(), bound))
            if closings:
                # A result may quote its own frame. But channels repeat that frame within the model's turn.
                turns.append(logged[closings[0 if self.markers.headers else -1].end() : bound])
        return [turn for turn in turns if turn.strip()]


def log_format(
    calls: str | ParseCalls,
    tokenizer: Any,
    tools: Sequence[Tool],
    template_args: Mapping[str, Any] | None = None,
) -> LogFormat | None:
    """Find how written turns are to be read.

    None for plain text, which is what tags and no tokenizer mean.
    """
    if tokenizer is not None:
        chat = ChatFormat(Tokenizer.load(tokenizer), tools, calls, template_args)
        refuse_unread(chat.tokenizer, chat.template.arguments, chat.template.arguments)
        return _of_model(chat)
    if template_args:
        raise InputError("--template-arg needs the model's chat template, so name the model with --tokenizer")
    if calls == "auto":
        raise InputError("calls=auto reads the model's chat template, so name the model with --tokenizer")
    if (syntax := given_syntax(calls)) is None:
        return None
    frames, ends = _USUAL.get(str(calls), ((), ()))
    return LogFormat(TurnParser.of(THINK_TAGS, syntax, tools), False, frames, ends)


def _of_model(chat: ChatFormat) -> LogFormat:
    tokenizer = chat.tokenizer
    frames = []
    if chat.native:
        chat.check("tool")
        for role in ("tool", "user"):
            spans = chat.delta([Message(role, TEXT)], [Call(NAME, id=NAME * 2)])
            before, _, after = "".join(text for text, _ in spans).partition(TEXT)
            if before.strip() and after.strip():
                frames.append(Frame(_with_any_name(before), _with_any_name(after)))
    end_ids = [token for token in (*chat.end_ids, tokenizer.eos_id) if token is not None]
    ends = tuple(tokenizer.decode([token]) for token in end_ids)
    return LogFormat(chat.parser, chat.markers.opens(chat.prompt([ASKING])), tuple(frames), ends)


def _with_any_name(frame: str) -> str:
    return re.escape(frame.strip()).replace(NAME * 2, CALL_ID).replace(NAME, WORD)
