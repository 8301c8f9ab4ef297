"""Goes on in a shorter context when one is nearly full: the limit `when_full`.

A new context is put together from ids, so it works under any template and for any kind of call.
The environment sees none of it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from rollgym.core.records import Action, Call, Observation, Turn
from rollgym.core.settings import Limits
from rollgym.core.task import Message
from rollgym.envs.episode.loop import Ending, Interruption
from rollgym.envs.episode.session import NextTurn
from rollgym.errors import InputError
from rollgym.policies.policy import Policy
from rollgym.rollout.context.cutting import Cut
from rollgym.rollout.context.decoders import Drawn
from rollgym.rollout.context.framing import TooManyMessages
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.context.tokens import Model, TokenContext
from rollgym.rollout.segments import EnvSegment, EpisodeSequence, PolicySegment, Segment, as_played
from rollgym.rollout.transcripts import turns_of

DROPPED = "[dropped]"
# Both stand in the assistant's own turn, so they need no role that a template might lack.
SUMMARY_REQUEST = (
    "\nMy context is nearly full. I will summarise what I have done and found, and what is left to do."
    "\n<summary>\n"
)
SUMMARY_OPENING = (
    "My earlier work on this task was cleared to make room. This is my summary of it.\n<summary>\n"
)
SUMMARY_END = "</summary>"

_OPENING_TAG = re.compile(r"\s*<[\w.|-]+>")
_CLOSING_TAGS = re.compile(r"\s*</[\w.|-]+>(?:\s*</?[\w.|-]+>)*\s*\Z")
# Enough of a text's end to hold its last tags.
_TAIL = 128


def check_context_limit(limits: Limits, policy: Policy) -> None:
    if limits.compacts and limits.context is None and policy.room(0) is None:
        raise InputError(
            f"when_full={limits.when_full} needs the limit `context` (--max-context), "
            "since this policy does not tell its context length"
        )


class _Shortened:
    """The segments played so far with their results dropped, kept so that each stub is made once."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.segments: list[Segment] = []
        self.tokens = 0

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.tokens += len(segment.ids)


class _Rounds:
    """Follows a sequence as it grows, to know its longest turn and its longest observation."""

    def __init__(self, sequence: TokenSequence) -> None:
        self.sequence = sequence
        self._longest = {"policy": 0, "env": 0}
        self._seen = 0
        #: A turn that was aborted on the way has several segments.
        self._origin, self._stretch = "", 0

    def longest(self, pending: EnvSegment) -> int:
        """The tokens of both together."""
        for segment in self.sequence.segments[self._seen :]:
            if segment.origin != self._origin:
                self._origin, self._stretch = segment.origin, 0
            self._stretch += len(segment.ids)
            self._longest[segment.origin] = max(self._longest[segment.origin], self._stretch)
        self._seen = len(self.sequence.segments)
        return self._longest["policy"] + max(self._longest["env"], len(pending.ids))


class _CompactingContext(TokenContext):
    #: The `cause` of the sequences that this strategy begins.
    cause: str

    def append(self, observation: Observation, calls: int = 0) -> None:
        super().append(observation, calls)
        if observation.restart:
            vars(self).pop("_base", None)

    @cached_property
    def _base(self) -> EpisodeSequence:
        """The sequence of the last prompt that the environment wrote. Its segments may be out of date."""
        return self._since_base()[0]

    @property
    def _limit(self) -> int:
        check_context_limit(self._plan.limits, self._model.policy)
        return self.use().limit or 0

    def _since_base(self) -> list[EpisodeSequence]:
        """The sequences from the last prompt that the environment wrote, which comes first."""
        sequences = self.sequence.sequences()
        base = max(n for n, sequence in enumerate(sequences) if sequence.cause != self.cause)
        return [replace(sequences[base], observation=None), *sequences[base + 1 :]]

    def _observation_room(self) -> int | None:
        return self._plan.limits.observation_tokens or self._limit


class DroppingContext(_CompactingContext):
    """A context that makes room by dropping old tool results.

    Once two thirds full, it keeps every turn and the latest result, and drops the results before that.
    """

    cause = "drop_results"
    _shortened: _Shortened | None = None
    #: The segments in the context, and how many of the current sequence's are among them.
    _played: list[Segment]
    _seen = 0

    def append(self, observation: Observation, calls: int = 0) -> None:
        if observation.restart:
            self._shortened = None
        super().append(observation, calls)

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        latest = self.sequence.pending
        if latest is not None and len(self.sequence) > self._limit * 2 / 3:
            self._drop_before(latest, wanted.thinking or self.opens_thought)
        return await super().generate(wanted)

    def _segments_in_context(self) -> Sequence[Segment]:
        segments, seen = self.sequence.segments, self._seen
        has_only_grown = 0 < seen <= len(segments) and self._played and self._played[-1] is segments[seen - 1]
        if has_only_grown:
            self._played += segments[seen:]
        else:
            self._played = as_played(self._since_base())
        self._seen = len(segments)
        return self._played

    def _without_results(self) -> _Shortened:
        # A stub may depend on the tools that the model is offered.
        if self._shortened is None or self._shortened.model is not self._model:
            self._shortened = _Shortened(self._model)
        shortened = self._shortened
        for segment in self._segments_in_context()[len(shortened.segments) :]:
            if segment.origin == "env" and segment.calls:
                shortened.add(self._without_result(segment, shortened.segments))
            else:
                shortened.add(segment)
        return shortened

    def _drop_before(self, latest: EnvSegment, thinking: bool) -> None:
        base, shortened = self._base, self._without_results()
        freed = len(self.sequence) - len(base.prompt) - shortened.tokens - len(latest.ids)
        # A new sequence costs a prefill and a row of the batch, which a few tokens are not worth.
        if freed < self._limit / 10:
            return
        kept = [*shortened.segments, latest]
        prompt = base.prompt + tuple(chain.from_iterable(segment.ids for segment in kept))
        history = (m for m in turns_of(kept, structured=True) if m != Message("assistant", ""))
        start = EpisodeSequence(
            prompt=prompt,
            messages=base.messages and (*base.messages, *history),
            tools=base.tools,
            cause=self.cause,
            observation=latest.placed_at(len(prompt) - len(latest.ids)),
            thinking=thinking,
        )
        self.sequence = self.sequence.followed_by(start)

    def _without_result(self, result: EnvSegment, before: Sequence[Segment]) -> EnvSegment:
        """The observation's markup around a placeholder, unless that is no shorter."""
        if result.messages:
            emptied = Observation(tuple(Message(message.role, DROPPED) for message in result.messages))
            calls = _calls_of(before[-1], len(result.messages)) if self._model.chat.native else ()
            stub = self._model.framing.under(Limits()).observation(emptied, before, 0.0, result.calls, calls)
        else:
            opening, closing = _OPENING_TAG.match(result.text), _CLOSING_TAGS.search(result.text[-_TAIL:])
            spans = [self._span(opening, result), (DROPPED, False), self._span(closing, result)]
            ids = self._model.tokenizer.encode(spans)
            stub = EnvSegment(ids=tuple(ids), text=self._model.tokenizer.decode(ids))
        return stub if len(stub.ids) < len(result.ids) else result

    def _span(self, tag: re.Match[str] | None, result: EnvSegment) -> tuple[str, bool]:
        """A tag may be a control token only if it was one in the result, where a tool's text makes none."""
        text = tag[0] if tag else "\n"
        return text, all(control.id in result.ids for control in self._model.tokenizer.find_controls(text))


class SummarizingContext(_CompactingContext):
    """When another round might leave no room for it, the policy writes a summary and goes on from that."""

    cause = "summarize"
    _rounds: _Rounds | None = None

    def append(self, observation: Observation, calls: int = 0) -> None:
        super().append(observation, calls)
        sequence, tokenizer = self.sequence, self._model.tokenizer
        if sequence.pending is None:
            return
        opening = self._own_message()[0] if observation.messages and not self.opens_thought else ""
        request = tuple(tokenizer.encode([(opening, True), (SUMMARY_REQUEST, False)]))
        free = self._limit - len(sequence) - len(request) - self._summary_tokens
        gain = len(sequence) - len(self._base.prompt) - self._summary_tokens - len(request)
        if self._rounds is None or self._rounds.sequence is not sequence:
            self._rounds = _Rounds(sequence)
        if free >= max(self._limit // 6, self._rounds.longest(sequence.pending)) or gain <= 0:
            return
        if free < 0 and not self._cut_pending(observation, len(sequence.pending.ids) + free):
            return
        self.opens_thought = self.opens_thought or self._model.chat.markers.opens(opening)
        ids, text = sequence.pending.ids + request, tokenizer.decode(request)
        sequence.pending = replace(
            sequence.pending,
            ids=ids,
            text=sequence.pending.text + text,
            asks_for_summary=True,
            trim=len(text),
        )

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        if self._summarizing:
            turn = Turn(stop=(SUMMARY_END,), max_tokens=self._summary_tokens)
            summary = await super().generate(wanted._replace(turn=turn))
            if isinstance(summary, Ending):
                return summary._replace(unfinished=None)
            if isinstance(summary, Interruption):
                return summary
            if not (text := summary.text.removesuffix(SUMMARY_END).strip()):
                return Ending("truncated", "context")  # with nothing to go on from, the context stays full
            self._go_on_from(text)
        return await super().generate(wanted)

    @property
    def _summary_tokens(self) -> int:
        most = max(self._limit // 6, 1)
        return min(most, self._plan.limits.turn_tokens or most)

    @property
    def _summarizing(self) -> bool:
        """Read from the sequence, so that it holds after an abort too."""
        last = self.sequence.pending or next(reversed(self.sequence.segments), None)
        return last is not None and (last.summary if last.origin == "policy" else last.asks_for_summary)

    def _cut_pending(self, observation: Observation, tokens: int) -> bool:
        """Cut the observation to `tokens`, unless its markup alone is longer."""
        whole = self.sequence.pending
        assert whole is not None
        with suppress(InputError, TooManyMessages):
            limits = Limits(observation_tokens=tokens)
            self.sequence.pending = self._frame(observation, whole.seconds, whole.calls, limits)
            return True
        return False

    def _own_message(self) -> tuple[str, str]:
        """The markup around words that we put in the model's turn, if its messages have headers."""
        markers = self._model.chat.markers
        if not markers.headers:
            return "", ""
        return (markers.opening, markers.closing) if markers.own else (markers.headers[0], "")

    def _go_on_from(self, summary: str) -> None:
        base, tokenizer = self._base, self._model.tokenizer
        text = f"{SUMMARY_OPENING}{summary}\n{SUMMARY_END}\n"
        thinking = self._model.chat.markers.opens(tokenizer.decode(base.prompt[-_TAIL:]))
        opening, closing = ("", "") if thinking else self._own_message()
        start = EpisodeSequence(
            prompt=base.prompt + tuple(tokenizer.encode([(opening, True), (text, False), (closing, True)])),
            messages=base.messages and (*base.messages, Message("assistant", text)),
            tools=base.tools,
            cause=self.cause,
            thinking=thinking,
        )
        self.sequence, self.opens_thought = self.sequence.followed_by(start), False

    def _segment(
        self,
        drawn: Drawn,
        wanted: NextTurn,
        begun: list[int],
        kept: Cut,
        action: Action | None,
        seconds: float,
    ) -> PolicySegment:
        segment = super()._segment(drawn, wanted, begun, kept, action, seconds)
        return replace(segment, summary=True, message=None) if self._summarizing else segment


STRATEGIES = {kind.cause: kind for kind in (DroppingContext, SummarizingContext)}


def _calls_of(turn: Segment, count: int) -> list[Call]:
    """The names and ids of a turn's native calls, which some templates repeat beside the results."""
    if turn.origin == "env" or turn.message is None:
        return [Call("unknown")] * count
    return [Call(call["function"]["name"], id=call.get("id")) for call in turn.message.extra["tool_calls"]]
