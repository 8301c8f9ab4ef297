"""Tells a turn's thoughts from its reply. No other code knows how a thought is marked."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

#: The tags that environments use in their own wording. They mark a thought for every model.
OPEN, CLOSE = "<think>", "</think>"
#: The stop tag that a reasoning model may quote while it thinks.
ANSWER_END = "</answer>"

_QUOTED = (
    r"```(?s:.*?)```",
    r"`[^`\n]++`",
    r'(?<!\\)"(?:[^"\\\n]|\\.)*+"',
    r"(?<![\w\\])'(?:[^'\\\n]|\\.)*+'(?!\w)",
)


class Thought(NamedTuple):
    """A thought's place in a turn, markers included, and its words."""

    start: int
    end: int
    words: str
    closed: bool = True
    #: False if only its closing marker shows that it was a thought, as in a log without its prompt.
    opened: bool = True


class ThoughtMarkers(Struct, frozen=True, omit_defaults=True):
    """How one model marks its thoughts. Outside a thought, a marker in quotes, code or a call is text."""

    opening: str = OPEN
    closing: str = CLOSE
    #: Whether the model's template or vocabulary has these markers.
    own: bool = False
    #: The markup before and after a reply's words, for a model that writes on channels.
    headers: tuple[str, ...] = ()
    trailer: str = ""
    #: A regular expression for the start of a native call.
    call: str = ""

    @property
    def unless_plain(self) -> "ThoughtMarkers | None":
        """These markers as an `Action` holds them, which is None for plain `<think>` tags."""
        return None if self == THINK_TAGS else self

    def thoughts(self, text: str, inside: bool) -> Iterator[Thought]:
        """Each thought of a turn. `inside` says that the turn began in one."""
        if not (inside or any(marker in text for marker in (self.opening, self.closing, OPEN, CLOSE))):
            return
        at = 0
        if inside:
            yield (thought := _until(text, 0, 0, self.closing, CLOSE))
            at = thought.end
        reply_start = at
        while (found := _scanner(self).search(text, at)) and found.lastgroup != "call":
            at = found.end()
            if found.lastgroup == "opening":
                thought = _until(text, found.start(), at, CLOSE if found[0] == OPEN else self.closing)
            elif found.lastgroup == "closing":
                before, reply_start = text[reply_start : found.start()], at
                if found[0] != CLOSE and before.lstrip().startswith(self.headers):
                    continue  # it ends a message to the user
                thought = Thought(found.start() - len(before), at, before, opened=False)
            else:
                continue
            yield thought
            at = reply_start = thought.end

    def after_thoughts(self, text: str, inside: bool) -> str:
        """What follows the last thought, with its markup. Empty if that thought never ended."""
        return text[max((thought.end for thought in self.thoughts(text, inside)), default=0) :]

    def reply(self, text: str, inside: bool) -> str:
        return self.without_markup(self.after_thoughts(text, inside))

    def without_markup(self, reply: str, *, headed_only: bool = False) -> str:
        """The words of a reply. `headed_only` leaves out the channels that are not meant for the user."""
        if self.trailer and reply.rstrip().endswith(self.trailer):
            reply = reply.rstrip().removesuffix(self.trailer)
        if not self.headers:
            return reply
        messages = []
        for message in [reply] if self.closing == CLOSE else reply.split(self.closing):
            header = next(filter(message.lstrip().startswith, self.headers), None)
            if header is not None:
                messages.append(message.lstrip().removeprefix(header))
            elif not headed_only:
                messages.append(message)
        return "\n".join(messages)

    def ends_inside(self, text: str, inside: bool) -> bool:
        """Whether a thought is still open after this turn."""
        return any(not thought.closed for thought in self.thoughts(text, inside))

    def opens(self, context: str) -> bool:
        """Whether what follows this text starts inside a thought."""
        return context[-len(self.opening) - 32 :].rstrip().endswith((self.opening, OPEN))

    def closes(self, text: str) -> bool:
        return self.closing in text or CLOSE in text

    def quoted_answers(self, text: str, inside: bool) -> int:
        """How many answer tags stand in open thoughts, before the first one that does not."""
        if not self.own or ANSWER_END not in text:
            return 0
        count = at = 0
        for thought in self.thoughts(text, inside):
            if not thought.opened:
                continue
            if ANSWER_END in text[at : thought.start]:
                break
            count, at = count + thought.words.count(ANSWER_END), thought.end
        return count

    def respell(self, text: str, inside: bool) -> str:
        """The turn with `<think>` tags in place of the model's own markup."""
        if self.closing == CLOSE and not (self.headers or self.trailer):
            return text
        pieces, at = [], 0
        for thought in self.thoughts(text, inside):
            pieces.append(self.without_markup(text[at : thought.start]))
            if thought.opened and not (inside and at == 0):
                pieces.append(OPEN)
            pieces.append(thought.words.replace(OPEN, "").replace(CLOSE, ""))
            if thought.closed:
                pieces.append(CLOSE)
            at = thought.end
        return "".join(pieces) + self.without_markup(text[at:])


#: For text whose model is unknown, or has no markers of its own.
THINK_TAGS = ThoughtMarkers()


def _until(text: str, start: int, words_start: int, *closings: str) -> Thought:
    found = [(at, closing) for closing in closings if (at := text.find(closing, words_start)) >= 0]
    if not found:
        return Thought(start, len(text), text[words_start:], closed=False)
    at, closing = min(found)
    return Thought(start, at + len(closing), text[words_start:at])


@lru_cache(64)
def _scanner(markers: ThoughtMarkers) -> re.Pattern[str]:
    opening = f"(?P<opening>{re.escape(markers.opening)}|{OPEN})"
    closing = f"(?P<closing>{re.escape(markers.closing)}|{CLOSE})"
    call = [f"(?P<call>{markers.call})"] if markers.call else []
    return re.compile("|".join([opening, closing, *call, *_QUOTED]))
