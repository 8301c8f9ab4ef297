"""An episode as a reward model reads it: plain text, with nothing of the policy's chat template."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from rollgym.core.task import Message
from rollgym.core.thoughts import CLOSE, OPEN
from rollgym.errors import InputError

SEPARATOR = "\n\n"
_THINK = re.compile(f"{OPEN}|{CLOSE}")


class Transcript(Struct, frozen=True):
    """An episode as a reward model reads it: plain text, without the policy's chat template.

    `turns` are the messages after the question. `steps` are the pieces that the policy wrote, stripped.

    `visible` is `turns` as a user would read them, without the thoughts that they begin with.

    A tool result that continued the assistant's turn is part of that turn, but of no step.
    """

    question: str
    turns: tuple[Message, ...]
    steps: tuple[str, ...]
    visible: tuple[Message, ...] = ()

    def __post_init__(self) -> None:
        if not self.visible:
            force_setattr(self, "visible", tuple(map(_without_thought, self.turns)))

    @classmethod
    def of(cls, question: str, response: str | Iterable[Message], separator: str = SEPARATOR) -> "Transcript":
        """Make a transcript of a question and a response, which is text or messages.

        `separator` is what the policy writes between steps. It becomes a blank line.
        """
        if not separator:
            raise InputError("the step separator cannot be empty")
        turns, steps = [], list[str]()
        for turn in [Message("assistant", response)] if isinstance(response, str) else response:
            if turn.role == "assistant":
                pieces = turn.content.split(separator)
                steps += (part.strip() for piece in pieces for part in _THINK.split(piece))
                turn = replace(turn, content=_uniform(SEPARATOR.join(pieces)))
            turns.append(turn)
        return cls(question, tuple(turns), tuple(filter(None, steps)))

    @property
    def response(self) -> str:
        """All the turns as one text, with a blank line between them."""
        return SEPARATOR.join(turn.content for turn in self.turns)


def after_thought(turn: str) -> str:
    """What follows the thought that a turn begins with. A tag anywhere else is text that a user reads."""
    return turn.partition(CLOSE)[2] if turn.lstrip().startswith(OPEN) else turn


def _without_thought(turn: Message) -> Message:
    return replace(turn, content=after_thought(turn.content).strip()) if turn.role == "assistant" else turn


def _uniform(turn: str) -> str:
    """With one newline after a leading `<think>`, whatever the template or the model wrote there."""
    turn = turn.strip()
    return f"{OPEN}\n{turn.removeprefix(OPEN).lstrip()}".rstrip() if turn.startswith(OPEN) else turn
