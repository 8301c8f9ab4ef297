"""The frozen records that pass between an environment and whatever plays it."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from rollgym.core.task import Message, Rendered, to_messages, valid_text
from rollgym.core.thoughts import THINK_TAGS, ThoughtMarkers
from rollgym.errors import InputError

Finish = Literal["tag", "eos", "length"]
End = Literal["completed", "truncated"]
#: The role of every turn, unless an agent gives it another.
MAIN_ROLE = "policy"


class Markup(Struct, frozen=True):
    """Text that the environment vouches for. Only this may become control tokens."""

    text: str


Spans = tuple[str | Markup, ...]
Content = str | Spans | tuple[Message, ...] | Rendered


class MarkedText(str):
    """Text that remembers which of its spans are markup, for a tool whose result holds marker tokens."""

    spans: Spans

    @classmethod
    def of(cls, spans: Spans) -> "MarkedText":
        text = cls("".join(span if isinstance(span, str) else span.text for span in spans))
        text.spans = spans
        return text


def spans_of(text: str) -> Spans:
    return text.spans if isinstance(text, MarkedText) else (text,)


class Turn(Struct, frozen=True):
    """How the model's next turn is generated."""

    #: Tags at which generation stops. A reasoning model's `</answer>` is no stop inside an open thought.
    stop: tuple[str, ...] = ()
    #: A limit on this turn. A turn that it cuts still reaches `astep`.
    max_tokens: int | None = None
    #: The name of an entry of `Env.choices()`. The turn is constrained to one of its outputs.
    choices: str | None = None
    #: With `choices`, the width of a beam search. The turn is the likeliest output that it finds.
    beam: int | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if "" in self.stop:
            raise InputError("a stop tag cannot be empty")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"a turn's max_tokens must be at least 1, not {self.max_tokens}")
        if self.beam is not None and (self.beam < 1 or self.choices is None):
            raise InputError("a beam needs a width of at least 1, and `choices` to search")


class Observation(Struct, frozen=True):
    """What the model reads next: the prompt from `areset`, or the answer to a turn from `astep`."""

    #: Text, pieces of text and `Markup`, `Message`s, or a `Rendered` prompt. From `astep`, text and pieces
    #: continue the assistant's turn, while messages end it and open the next.
    content: Content
    #: How the model's next turn is generated.
    turn: Turn = Turn()
    #: In a prompt, markup that the model's first turn starts with.
    prefill: str = ""
    #: Pays the turn that this answers. The episode's reward is the sum of these and the grade.
    reward: float = 0.0
    #: Ends the episode as `completed` or `truncated`. It is graded, and the model never reads the content.
    end: End | None = None
    #: Makes the content the whole of a new context. The episode goes on in a new sequence.
    restart: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "reward", _finite("a turn's reward", self.reward))
        if self.end is not None and self.end not in get_args(End):
            raise InputError(f'an observation\'s `end` is "completed" or "truncated", not {self.end!r:.60}')
        if self.restart and self.end:
            raise InputError("an observation cannot both end the episode and restart its context")
        content: Any = self.content
        if isinstance(content, str | Rendered):
            return
        parts = tuple(content) if isinstance(content, list | tuple) else (content,)
        inline = all(isinstance(part, str | Markup) for part in parts)
        force_setattr(self, "content", parts if inline else to_messages(parts))

    @property
    def messages(self) -> tuple[Message, ...]:
        """The content's chat messages. Empty if the content is text or spans."""
        parts = self.content if isinstance(self.content, tuple) else ()
        return tuple(part for part in parts if isinstance(part, Message))

    @property
    def spans(self) -> Spans:
        """The content as pieces of text and `Markup`. Empty if the content is messages."""
        if isinstance(self.content, tuple):
            return tuple(part for part in self.content if not isinstance(part, Message))
        return (self.content if isinstance(self.content, str) else Markup(self.content.text),)

    @property
    def text(self) -> str:
        """The content and the prefill as one plain text. Messages are joined by blank lines."""
        if messages := self.messages:
            return "\n\n".join(message.content for message in messages) + self.prefill
        return "".join(span if isinstance(span, str) else span.text for span in self.spans) + self.prefill


class Call(Struct, frozen=True):
    """A tool call as the model wrote it.

    `error` says why it could not be parsed. `id` is set only in formats that give calls an id.
    """

    name: str
    arguments: dict[str, Any] = {}
    error: str | None = None
    id: str | None = None


class Action(Struct, frozen=True, omit_defaults=True):
    """One turn as the policy wrote it."""

    #: What the policy wrote, up to the end of its stop tag and without the end-of-turn token.
    text: str
    #: The parsed calls, if `Env.native_calls` is true. `Env.run_calls` runs them.
    calls: tuple[Call, ...] = ()
    #: What ended the turn: a stop `tag`, the model's `eos`, or a limit on its `length`.
    finish: Finish = "eos"
    #: Whether the turn began inside a thought, which the chat template or an earlier turn opened.
    thinking: bool = False
    #: Whether the turn limit is reached, so that the model will not read the next observation.
    last: bool = False
    #: The texts of a `Turn.beam`, best first.
    ranked: tuple[str, ...] = ()
    #: The model's own markers for a thought, if it has any. `reply` takes them into account.
    markers: ThoughtMarkers | None = None
    #: Who took the turn, for an agent with several roles.
    role: str = MAIN_ROLE

    @property
    def reply(self) -> str:
        """The text after the thought. Empty if the thought never ended."""
        return (self.markers or THINK_TAGS).reply(self.text, self.thinking)


def with_think_tags(action: Action) -> str:
    """The turn's text with its thoughts in `<think>` tags, whatever the model's own markers are."""
    return action.markers.respell(action.text, action.thinking) if action.markers else action.text


class ContextUse(NamedTuple):
    """How many `tokens` the model's context holds, and its `limit`, which is None where none is known."""

    tokens: int = 0
    limit: int | None = None

    @property
    def share(self) -> float:
        """How full the context is, from 0 to 1. It is 0 without a limit."""
        return self.tokens / self.limit if self.limit else 0.0


class Reward(Struct, frozen=True):
    """An episode's grade, with what to record beside it. The value and metrics must be finite numbers."""

    #: The grade.
    value: float
    #: Named numbers, which summaries and reports average.
    metrics: dict[str, float] = {}
    #: The policy's final answer, for votes.
    answer: str | None = None
    #: Named text that is stored with the episode, such as why a test failed. No model reads it.
    notes: dict[str, str] = {}

    def __post_init__(self) -> None:
        if not (isinstance(self.metrics, Mapping) and isinstance(self.notes, Mapping)):
            raise BadReward(
                f"metrics and notes go by name, as in Reward(1, {{'f1': 0.5}}); found {self!r:.80}"
            )
        for name, note in self.notes.items():
            if not (isinstance(name, str) and isinstance(note, str)):
                raise BadReward(f"the note {name!r} is {note!r:.60}, which is not text")
        force_setattr(self, "value", _finite("the reward", self.value))
        metrics = {valid_text(str(k)): _finite(f"metric {k!r}", v) for k, v in self.metrics.items()}
        force_setattr(self, "metrics", metrics)
        force_setattr(self, "notes", {valid_text(k): valid_text(str(v)) for k, v in self.notes.items()})
        if self.answer is not None:
            force_setattr(self, "answer", valid_text(str(self.answer)))


class BadReward(InputError):
    pass


def _finite(name: str, value: Any) -> float:
    # NumPy's booleans are not Real, but have an item() that is.
    number = value.item() if hasattr(value, "item") else value
    if not (isinstance(number, float | int | Real) and math.isfinite(number)):
        cure = (
            "; text belongs in Reward(notes=...)" if name != "the reward" and isinstance(value, str) else ""
        )
        raise BadReward(f"{name} is {value!r:.60}, which is not a finite number{cure}")
    return float(number)
