"""The token context of one request: where its ids come from, and how its turn is drawn."""

import asyncio
import dataclasses
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollgym.core.records import Action, Finish, Observation, Turn
from rollgym.core.task import Message
from rollgym.envs.episode.loop import Ending, Interruption
from rollgym.envs.episode.session import NextTurn
from rollgym.errors import ServerError
from rollgym.formats.agent_format import AgentFormat
from rollgym.formats.deltas import Spans
from rollgym.formats.template import declare_tool
from rollgym.rollout.context.decoders import GrammarDecoder
from rollgym.rollout.context.framing import TokenisedPrompt, is_far_over
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.context.tokens import Model, TokenBudget, TokenContext
from rollgym.rollout.gateway.history import StoredTurn
from rollgym.rollout.gateway.neutral import AgentRequest, RequestRefused
from rollgym.rollout.gateway.prompts import (
    all_texts,
    asking_for_json,
    later_messages,
    template_refusals,
    texts_of,
    whole_conversation,
)
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.segments import EnvSegment, checksum

#: An agent may give up on a stream that brings no event, whatever its client's timeout.
_LONGEST_SILENT_STREAM = 30.0


class Allowance:
    """A request waits while the running ones might use up what it needs, so none is cut for their sake."""

    def __init__(self) -> None:
        self._promised = 0
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, needed: Callable[[], int], left: Callable[[], int]) -> AsyncIterator[None]:
        """Set tokens aside for a request.

        Both counts are asked for again after a wait. `left` takes no account of the running requests.
        """
        while self._promised and needed() + self._promised > left():
            self._returned.clear()
            await self._returned.wait()
        tokens = max(0, needed())
        self._promised += tokens
        try:
            yield
        finally:
            self._promised -= tokens
            self._returned.set()


class LimitReached(Exception):
    """One of the episode's limits cut the turn, or left no room for it."""

    def __init__(self, limit: str) -> None:
        self.limit = limit


class CallerAborted(Exception):
    """Whoever asked for the episode wants it stopped."""


class WrittenTurn(NamedTuple):
    #: All of the turn, with any markup that was written for the model.
    text: str
    #: Whether it began inside a thought.
    thinking: bool
    finish: Finish
    sampled_tokens: int


class RequestContext(TokenContext):
    """The context of one request.

    Call `begin`, `extend` or `branch`, and then `draw`.

    A turn that must be a call, or must begin with given words, gets that start as the environment's
    tokens. A reasoning model thinks first, and also before it writes under a grammar.
    """

    def __init__(
        self,
        model: Model,
        plan: EpisodePlan,
        request: AgentRequest,
        number: int,
        sequences: Sequence[TokenSequence],
        allowance: Allowance,
    ) -> None:
        """`number` counts the requests before this one. `sequences` is the episode's own, growing list."""
        super().__init__(model, plan, markers=tuple, tools=lambda: model.chat.tools)
        assert isinstance(model.chat, AgentFormat)
        self._chat, self._asked, self._number = model.chat, request, number
        self._sequences, self._allowance = sequences, allowance
        self._longest_pause = _longest_pause(request)
        self._forced: Spans = []
        if request.tool_choice == "required":
            self._forced = [(self._chat.call_opening(request.tool_name), True)]
        elif request.prefill:
            self._forced = [(request.prefill, False)]
        self._text, self._sampled = "", 0
        # A grammar holds from a reply's first token, so it leaves no way to call a tool or to name a channel.
        may_call = bool(request.tools) and request.tool_choice != "none"
        is_plain = not (may_call or self._forced or self._chat.markers.headers)
        self._grammar = request.schema if is_plain and model.policy.has_grammar else None
        #: Whether the request's schema is put to the model in words, since no grammar can enforce it.
        self.asks_for_json = (
            request.schema is not None and self._grammar is None and request.tool_choice != "required"
        )

    @property
    def begins_thinking(self) -> bool:
        return self._chat.opens_thought

    def begin(self) -> None:
        """Start a sequence with the whole conversation, rendered afresh."""
        self._refuse_huge_prompt()
        with template_refusals():
            ids = self._chat.prompt_ids(self._conversation(thoughts=True))
        self._start(ids)

    def extend(self, parent: StoredTurn) -> None:
        """Add the new messages to the sequence that ends with this turn."""
        self._follow(parent, parent.sequence)

    def branch(self, parent: StoredTurn) -> None:
        """Start a sequence with the ids up to this turn, and the new messages. All of that is its prompt."""
        so_far = replace(parent.sequence.start, segments=tuple(parent.sequence.segments[: parent.end]))
        self._follow(parent, TokenSequence.restore([so_far], None))
        self._start(self.sequence.ids())

    async def draw(self) -> WrittenTurn:
        markers, thinking = self._chat.markers, self.begins_thinking
        self.opens_thought = thinking
        if (self._forced or self._grammar is not None) and (frame := self._chat.thought_frame):
            self._write([(frame.opening, True)])
            self.opens_thought = True
            text, finish = await self._sample((markers.closing,))
            if finish != "tag":
                return WrittenTurn(text, thinking, finish, self._sampled)
            if self._sampled == self._asked.max_tokens:
                return WrittenTurn(text, thinking, "length", self._sampled)
            self.opens_thought = False
            self._write([(frame.gap, True)])
        # A transcript reads an observation's messages, and so would miss a start that is written after them.
        start_is_hidden = bool(self._forced and self.sequence.pending and self.sequence.pending.messages)
        self._write(self._forced)

        if self._grammar is not None:
            return await self._sample_json(self._grammar, thinking)
        stop = self._asked.stop
        if not self._asked.parallel_calls and self._asked.tool_choice != "none" and self._chat.call_closing:
            stop += (self._chat.call_closing,)
        while True:
            text, finish = await self._sample(stop)
            # A stop text is meant for the reply, so one in a thought does not count.
            self.opens_thought = markers.ends_inside(text, thinking)
            if finish != "tag" or not self.opens_thought:
                break
        if start_is_hidden:
            self.sequence.segments[-1] = replace(self.sequence.segments[-1], plain=text)
        return WrittenTurn(text, thinking, finish, self._sampled)

    async def _sample_json(self, schema: dict[str, Any], thinking: bool) -> WrittenTurn:
        model = self._model
        self._model = dataclasses.replace(
            model, decoders=dataclasses.replace(model.decoders, free=GrammarDecoder(schema))
        )
        try:
            text, finish = await self._sample(self._asked.stop)
        except ServerError as error:
            if re.search("grammar|schema", str(error), re.IGNORECASE):
                raise RequestRefused(f"the server has no grammar for this schema: {error}") from None
            raise
        return WrittenTurn(text, thinking, finish, self._sampled)

    def _follow(self, parent: StoredTurn, sequence: TokenSequence) -> None:
        self.sequence, self._prompted = sequence, True
        self._last_calls, self._turn_ended = parent.written_calls, parent.ended_at
        added = self._asked.messages[len(parent.messages) + 1 :]
        results = sum(message.role == "tool" for message in added)
        if self._plan.limits.observation_tokens is None:
            self._refuse_over_context(texts_of(added))
        with template_refusals():
            messages = self._with_schema(later_messages(added, self._chat, thoughts=False))
            self.append(Observation(tuple(messages)), results)
        if self._overflowed:
            raise LimitReached("tokens")

    def _refuse_huge_prompt(self) -> None:
        """Tokenising one would hold up every other episode for many seconds."""
        texts, limits = all_texts(self._asked), self._plan.limits
        if self._number or limits.prompt_tokens is None:
            self._refuse_over_context(texts)
        elif limits.overlong in (None, "error", "filter") and self._is_far_over(texts, limits.prompt_tokens):
            raise self._model.framing.prompt_refusal("very many")

    def _refuse_over_context(self, texts: Iterable[str]) -> None:
        rooms = [room for room in (self._plan.limits.context, self._model.policy.room(0)) if room is not None]
        if rooms and self._is_far_over(texts, min(rooms)):
            raise LimitReached("context")

    def _is_far_over(self, texts: Iterable[str], tokens: int) -> bool:
        return is_far_over(texts, tokens, self._model.tokenizer)

    def _start(self, ids: Sequence[int]) -> None:
        kept = self._model.framing.fit(tuple(ids)) if self._number == 0 else tuple(ids)
        prompt = TokenisedPrompt(
            kept,
            checksum(kept),
            cut=len(ids) - len(kept),
            messages=tuple(self._conversation(thoughts=False)),
            tools=tuple(map(declare_tool, self._model.chat.shown)),
        )
        self.sequence, self._prompted = TokenSequence(prompt), True

    def _conversation(self, *, thoughts: bool) -> list[Message]:
        return self._with_schema(whole_conversation(self._asked, self._chat, thoughts=thoughts))

    def _with_schema(self, messages: list[Message]) -> list[Message]:
        schema = self._asked.schema
        return asking_for_json(messages, schema) if schema is not None and self.asks_for_json else messages

    def _write(self, spans: Spans) -> None:
        """Add the environment's tokens to the turn."""
        if not (ids := tuple(self._model.tokenizer.encode(spans))):
            return
        text = self._model.tokenizer.decode(ids)
        self._text += text
        pending = self.sequence.pending or EnvSegment(text="")
        self.sequence.pending = replace(pending, ids=pending.ids + ids, text=pending.text + text)

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        if self._plan.limits.tokens is None:
            return await super().generate(wanted)

        def needed() -> int:
            begun = len(self.sequence.unfinished_turn())
            return _unanswered_tokens(self.sequence) + self._budget(wanted.turn.max_tokens, begun).tokens

        async with self._allowance.reserve(needed, self._tokens_left):
            return await super().generate(wanted)

    async def _sample(self, stop: tuple[str, ...]) -> tuple[str, Finish]:
        """Generate once, through any pause of the server. Returns the turn's text so far."""
        cap = self._asked.max_tokens and self._asked.max_tokens - self._sampled
        if cap == 0:
            return self._text, "length"
        wanted = NextTurn(Turn(stop, cap), self._number, thinking=False, last=False, answers_in_thought=True)
        segments, first = self.sequence.segments, len(self.sequence.segments)
        outcome = await self.generate(wanted)
        self._longest_pause = 0.0  # a turn of several generations may pause only before its first
        if isinstance(outcome, Interruption):
            raise CallerAborted
        if isinstance(outcome, Ending):
            raise LimitReached(outcome.reason or "tokens")

        text = self._text + outcome.text
        # The last token may run past a stop text, and the turn may yet go on after it.
        ids = [token for segment in segments[first:] if segment.origin == "policy" for token in segment.ids]
        self._sampled += len(ids)
        if outcome.finish == "tag":
            self._text += self._model.tokenizer.decode(ids)
        return text, outcome.finish

    def _budget(self, own_cap: int | None, begun: int) -> TokenBudget:
        """The limit on a turn covers all of its generations, and the one on tokens all of the sequences."""
        budgets, limits = [super()._budget(own_cap, begun)], self._plan.limits
        if limits.turn_tokens is not None:
            budgets.append(TokenBudget(limits.turn_tokens - self._sampled - begun, "tokens"))
        if limits.tokens is not None:
            budgets.append(TokenBudget(self._tokens_left() - _unanswered_tokens(self.sequence), "tokens"))
        return min(budgets, key=lambda budget: budget.tokens)

    def _tokens_left(self) -> int:
        assert self._plan.limits.tokens is not None
        used = (sequence.response_tokens - _unanswered_tokens(sequence) for sequence in self._sequences)
        return self._plan.limits.tokens - sum(used)


def _unanswered_tokens(sequence: TokenSequence) -> int:
    """The length of the messages that have had no turn yet, and that count only once they do."""
    return len(sequence.pending.ids) if sequence.pending else 0


def _longest_pause(request: AgentRequest) -> float:
    """Most of the client's time is left for the turn itself. One that has not told it is never paused."""
    seconds = (request.timeout or 0.0) / 4
    return min(seconds, _LONGEST_SILENT_STREAM) if request.stream else seconds
