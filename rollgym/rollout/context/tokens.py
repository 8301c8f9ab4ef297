"""The conversation as exact token ids. Only the environment's text is ever tokenised, and only once."""

import asyncio
import dataclasses
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from rollgym.core.choices import Trie
from rollgym.core.records import Action, Call, ContextUse, Observation, with_think_tags
from rollgym.core.seeds import derive_seed
from rollgym.core.settings import Limits
from rollgym.envs.episode.loop import Ending, Interruption
from rollgym.envs.episode.session import NextTurn
from rollgym.errors import Unavailable
from rollgym.formats.chat_format import ChatFormat
from rollgym.formats.template import Described, declare_tool
from rollgym.policies.policy import Generation, Policy, Request, WeightSpan
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.context.cutting import Cut, cut
from rollgym.rollout.context.decoders import ABORTED, Decoder, Decoders, Drawn, StepDecoder, marker_ids
from rollgym.rollout.context.framing import Framing, TokenisedPrompt, TooManyMessages, is_oversize, shorten
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.plan import ABORT_POLL_SECONDS, EpisodePlan
from rollgym.rollout.segments import MID_TURN, EnvSegment, PolicySegment, Segment
from rollgym.tools.episode_tools import announcement_in

# A turn's cap when no limit is set and the policy does not know its context length.
_LAST_RESORT_TOKENS = 4096
# How many times in a row a server may abort a turn without adding a token.
_MOST_STALLS = 8
_NOTHING = Drawn(Generation([], [], "length"))


@dataclass(frozen=True)
class Model:
    """A started policy, with all that is needed to write to it and to read what it says."""

    policy: Policy
    tokenizer: Tokenizer
    framing: Framing
    decoders: Decoders
    chat: ChatFormat
    _by_tools: "LRUCache[str, Model]" = field(init=False, default_factory=partial(LRUCache, 64))

    @property
    def fingerprint(self) -> str:
        return self.tokenizer.fingerprint

    @property
    def tries(self) -> Mapping[str, Trie]:
        return self.decoders.tries

    def adapted(self, limits: Limits, separator: str | None) -> "Model":
        """The model under an episode's own limits. With a `separator`, it pauses after each step."""
        decoders = self.decoders
        if separator is not None:
            decoders = dataclasses.replace(decoders, free=StepDecoder(self.tokenizer, separator))
        return dataclasses.replace(self, framing=self.framing.under(limits), decoders=decoders)

    def offering(self, tools: Sequence[Described]) -> "Model":
        """The model for an episode with these tools, which under native calls its template describes."""
        if not self.chat.native or tuple(tools) == self.chat.tools:
            return self
        key = json.dumps(list(map(declare_tool, tools)))
        if key not in self._by_tools:
            chat = self.chat.offering(tools)
            self._by_tools[key] = dataclasses.replace(self, chat=chat, framing=self.framing.using(chat))
        return self._by_tools[key]

    def new_context(
        self,
        plan: EpisodePlan,
        markers: Callable[[], Sequence[str]],
        tools: Callable[[], Sequence[Described]],
        saved: TokenSequence | None,
    ) -> "TokenContext":
        return TokenContext(self, plan, markers, tools, saved)

    def abort(self, key: str) -> None:
        self.policy.abort(key)

    def release(self, key: str) -> None:
        self.policy.release(key)


class TokenBudget(NamedTuple):
    """How many tokens a generation may take, and which limit says so. None is the turn's own."""

    tokens: int
    limit: str | None


class _TurnGoesOn:
    """The server stopped at an answer tag that a thought only quotes."""


class TokenContext:
    """One episode's conversation as token ids.

    Once the environment has been reset, `markers` gives its marker tokens and `tools` its tools.
    """

    def __init__(
        self,
        model: Model,
        plan: EpisodePlan,
        markers: Callable[[], Sequence[str]],
        tools: Callable[[], Sequence[Described]],
        saved: TokenSequence | None = None,
    ) -> None:
        self._pool_model, self._plan, self._markers, self._tools = model, plan, markers, tools
        self._prompted = saved is not None
        self.sequence = TokenSequence(TokenisedPrompt()) if saved is None else saved
        #: Whether the text since the policy's last turn has opened a thought.
        self.opens_thought = False
        self._overflowed = False
        #: How long a request may wait for room in the server's cache.
        self._longest_pause = math.inf
        self._last_calls: tuple[Call, ...] = ()
        self._turn_ended = time.perf_counter()

    @cached_property
    def _model(self) -> Model:
        return self._pool_model.offering(self._tools())

    def append(self, observation: Observation, calls: int = 0) -> None:
        framing = self._model.framing
        if not self._prompted:
            marker_ids(self._model.tokenizer, self._markers())
            self.sequence, self._prompted = TokenSequence(framing.prompt(observation)), True
            self.opens_thought = self.sequence.prompt.opens_thought
            return
        if self._model.chat.native and tuple(self._tools()) != self._model.chat.tools:
            self._model = self._pool_model.offering(self._tools())
            framing = self._model.framing
        seconds = time.perf_counter() - self._turn_ended
        if observation.restart:
            self.sequence = self.sequence.restarted(framing.later_prompt(observation), seconds, calls)
            self.opens_thought = False
            return
        try:
            self.sequence.pending = self._frame(observation, seconds, calls)
        except TooManyMessages:
            self._overflowed = True
        else:
            self.opens_thought = self._model.chat.markers.opens(self.sequence.pending.text)

    def use(self) -> ContextUse:
        length = len(self.sequence)
        limit, room = self._plan.limits.context, self._model.policy.room(length)
        if room is not None and (limit is None or length + room < limit):
            limit = length + room
        return ContextUse(length, limit)

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        if self._overflowed:
            return Ending("truncated", "tokens")
        if self.sequence.earlier and self.sequence.in_first_turn:
            wanted = wanted._replace(thinking=self.sequence.start.thinking)
        elif self.opens_thought:
            wanted = wanted._replace(thinking=True)
        stalls = 0
        while True:
            length = len(self.sequence)
            outcome = await self._draw(wanted)
            if outcome is Interruption.ABORT and self._plan.waits_out_aborts and not self._plan.aborting():
                # The server aborted on its own, as it does to load weights. The turn goes on afterwards.
                stalls = 0 if len(self.sequence) > length else stalls + 1
                if stalls > _MOST_STALLS:
                    raise Unavailable("the server kept aborting it")
                await asyncio.sleep(ABORT_POLL_SECONDS * stalls)
            elif not isinstance(outcome, _TurnGoesOn):
                return outcome

    async def _draw(self, wanted: NextTurn) -> Action | Ending | Interruption | _TurnGoesOn:
        """Make one request, and keep what belongs to the turn."""
        decoder, own_cap = self._model.decoders.for_turn(wanted.turn)
        begun = self.sequence.unfinished_turn()
        budget = self._budget(own_cap, len(begun))
        drawn, seconds = _NOTHING, 0.0
        if budget.tokens > 0:
            drawn, seconds = await self._send(decoder, self._request(wanted, budget.tokens))

        kept = cut(self._model.chat, drawn.generation, begun, budget.tokens, wanted, drawn.step_end)
        action = self._action(wanted, kept, drawn)
        if kept.ids:
            self.sequence.add(self._segment(drawn, wanted, begun, kept, action, seconds))
        self._turn_ended = time.perf_counter()
        if kept.finish == "abort":
            return Interruption.ABORT
        if action is None:
            return _TurnGoesOn() if drawn.step_end is None else Interruption.PAUSE

        self._last_calls = action.calls
        limit = budget.limit
        if len(drawn.generation.ids) < budget.tokens:
            limit = "tokens" if drawn.generation.capped else "context"
        if action.finish == "length" and limit:
            return Ending("truncated", limit, action if begun or drawn.generation.ids else None)
        return action

    async def _send(self, decoder: Decoder, request: Request) -> tuple[Drawn, float]:
        """Wait for room in the server's cache, and draw. Also returns the time that the model took."""
        plan, role, generation = self._plan, self.sequence.start.role, None
        if plan.aborting():
            return ABORTED, 0.0
        if plan.ticket:
            await plan.ticket.wait(request, role, self.sequence, self._longest_pause)
        try:
            if plan.ticket and plan.aborting():
                return ABORTED, 0.0
            started = time.perf_counter()
            with plan.progress.stopwatch.during("model"):
                drawn = await decoder(self._model.policy, request)
            generation = drawn.generation
            return drawn, time.perf_counter() - started
        finally:
            if plan.ticket:
                plan.ticket.answered(request.key, role, generation)

    def _frame(
        self, observation: Observation, seconds: float, calls: int, limits: Limits | None = None
    ) -> EnvSegment:
        """The observation's ids, under the episode's limits or under `limits`."""
        framing = self._model.framing if limits is None else self._model.framing.under(limits)
        # What describes new tools must not push out the result. It does have to fit into the context.
        note = announcement_in(observation) if limits is None else ""
        dropped = 0
        if is_oversize(observation) and (room := self._observation_room()) is not None:
            observation, dropped = shorten(observation, room + len(note), self._model.tokenizer)
        segment = framing.observation(
            observation, self._segments_in_context(), seconds, calls, self._last_calls, note
        )
        return replace(segment, cut=segment.cut + dropped) if dropped else segment

    def _segments_in_context(self) -> Sequence[Segment]:
        return self.sequence.segments

    def _observation_room(self) -> int | None:
        """How many tokens of an observation can matter. With more, it is cut or it ends the episode."""
        limits, length = self._plan.limits, len(self.sequence)
        caps = (limits.tokens, limits.context, self._model.policy.room(length))
        return limits.observation_tokens or min(
            (max(cap, 0) for cap in caps if cap is not None), default=None
        )

    def _budget(self, own_cap: int | None, begun: int) -> TokenBudget:
        limits, length = self._plan.limits, len(self.sequence)
        # On a tie the first wins: a turn that has all the tokens it asked for was not cut short.
        budgets = (
            (own_cap and own_cap - begun, None),
            (limits.turn_tokens and limits.turn_tokens - begun, "tokens"),
            (limits.tokens and limits.tokens - self.sequence.response_tokens, "tokens"),
            (limits.context and limits.context - length, "context"),
            (self._model.policy.room(length), "context"),
        )
        known = [TokenBudget(tokens, limit) for tokens, limit in budgets if tokens is not None]
        last_resort = TokenBudget(_LAST_RESORT_TOKENS - begun, "tokens")
        return min(known, key=lambda budget: budget.tokens, default=last_resort)

    def _request(self, wanted: NextTurn, max_tokens: int) -> Request:
        plan, sequence = self._plan, self.sequence
        # No two of an episode's requests have the same place.
        place = len(sequence) + sum(len(one.prompt) for one in sequence.earlier) + sequence.earlier_tokens
        return Request(
            sequence.ids(copy=not self._model.policy.borrows_ids),
            max_tokens,
            plan.sampling,
            wanted.turn.stop,
            plan.key,
            derive_seed(plan.sampling_seed, place),
            plan.task.key,
            wanted.number,
            seed_required=plan.seed_was_given,
            end_ids=tuple(self._model.chat.end_ids),
        )

    def _action(self, wanted: NextTurn, kept: Cut, drawn: Drawn) -> Action | None:
        """The finished turn, with what only this context knows: the model's markers, a beam, native calls."""
        if kept.finish == "abort" or kept.finish == "step":
            return None
        chat, text = self._model.chat, kept.text
        calls = chat.calls_in(text, wanted.thinking)
        ranked = tuple(text for text, _ in drawn.ranked)
        return replace(wanted.action(text, kept.finish, chat.markers), calls=calls, ranked=ranked)

    def _segment(
        self,
        drawn: Drawn,
        wanted: NextTurn,
        begun: list[int],
        kept: Cut,
        action: Action | None,
        seconds: float,
    ) -> PolicySegment:
        tokenizer, ids, finish = self._model.tokenizer, kept.ids, kept.finish
        generation, count, text = drawn.generation, len(ids), tokenizer.decode(ids)
        trim = 0
        if finish not in MID_TURN:
            whole_turn = tokenizer.decode(begun + ids) if begun else text
            trim = max(0, len(whole_turn) - len(kept.text))
        start = len(self.sequence) - len(self.sequence.prompt.ids)
        versions = tuple(
            WeightSpan(span.version, start + span.start, start + min(span.end, count))
            for span in generation.weight_versions
            if span.start < min(span.end, count)
        )
        return PolicySegment(
            ids=tuple(ids),
            logprobs=tuple(generation.logprobs[:count]),
            text=text,
            finish=finish,
            stop=wanted.turn.stop,
            temperature=self._plan.sampling.effective_temperature,
            logprob_kind=generation.logprob_kind,
            crc=self.sequence.checksum_with(ids),
            seconds=seconds,
            weight_versions=versions,
            cached_tokens=generation.cached_tokens,
            meta=generation.meta,
            per_token={name: values[:count] for name, values in generation.per_token.items()},
            trim=trim,
            choices=wanted.turn.choices,
            thinking=wanted.thinking,
            ranked=drawn.ranked,
            quoted_answers=kept.quoted_answers,
            plain=_plain(action) if action else None,
            message=self._model.chat.message(action.text, action.thinking)
            if action and action.calls
            else None,
        )


def _plain(action: Action) -> str | None:
    plain = with_think_tags(action)
    return None if plain == action.text else plain
