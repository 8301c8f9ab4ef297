"""All that one episode's agent asks of the policy, and the sequences that come of it."""

import asyncio
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile

from msgspec.structs import replace

from rollgym.core.records import Action
from rollgym.core.seeds import derive_seed
from rollgym.core.task import Message
from rollgym.envs.agent.endpoint import Roles
from rollgym.envs.episode.session import Session
from rollgym.formats.agent_format import AgentFormat
from rollgym.rollout.context.framing import is_far_over
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.gateway.context import Allowance, LimitReached, RequestContext
from rollgym.rollout.gateway.history import History, StoredTurn
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
    AgentReply,
    AgentRequest,
    RequestProblem,
    RequestRefused,
)
from rollgym.rollout.gateway.phases import AgentPhases
from rollgym.rollout.gateway.prompts import all_texts, template_refusals, whole_conversation
from rollgym.rollout.gateway.refusals import LIMIT_WORDS, Refusals, comes_of_limit
from rollgym.rollout.gateway.remarks import Remarks
from rollgym.rollout.gateway.replies import store_reply
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.segments import EnvSegment, EpisodeSequence, out_of_loss

#: An untrained role uses none of the episode's turns, but its agent must still come to an end.
MOST_UNTRAINED_REQUESTS = 1000


@dataclass
class _Turns:
    """Those of the trained roles, or those of the others."""

    count: int = 0
    #: In the order in which they began. One that a limit left no room has no segments.
    sequences: list[TokenSequence] = field(default_factory=list)


class Conversation:
    """One agent's requests, and their sequences.

    `model_for` gives the model that is set up for a request's tools.
    """

    def __init__(
        self,
        plan: EpisodePlan,
        model_for: Callable[[EpisodePlan, AgentRequest], Model],
        session: Session,
        *,
        keep_thoughts: bool,
    ) -> None:
        self._plan, self._model_for, self._session = plan, model_for, session
        self.roles = Roles()
        self._histories: defaultdict[str, History] = defaultdict(partial(History, keep_thoughts))
        self._trained, self._untrained = _Turns(), _Turns()
        self._running: set[asyncio.Task[AgentReply]] = set()
        self._answered_at = time.monotonic()
        self._closed = False
        self._allowance = Allowance()
        self.refusals = Refusals()
        self.remarks = Remarks()
        self.phases = AgentPhases(plan.progress.stopwatch)
        #: The names under which the policy knows this episode, and whether each is generating.
        self.policy_keys: dict[str, bool] = {}
        #: The first of the episode's limits that a request ran into.
        self.limit: str | None = None
        #: Why the episode counts as truncated, although its trained roles could go on.
        self.cut_short: str | None = None
        self._untrained_limit: str | None = None
        #: Set once a program runs.
        self.model_has_key = False
        self._first_sequences_ids: list[str] = []
        #: Gets what ends the episode whatever the agent makes of it: an outage, say, or the caller's abort.
        self.stopped: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    @property
    def prompt_cut(self) -> int:
        return self._trained.sequences[0].prompt.cut if self._trained.sequences else 0

    def sequences(self) -> list[EpisodeSequence]:
        """Those in which something was sampled, the trained ones first. Failing any, the first prompt."""
        begun = self._trained.sequences
        trained = [one.sequences()[0] for one in [one for one in begun if one.segments] or begun[:1]]
        untrained = [
            replace(one.sequences()[0], segments=tuple(map(out_of_loss, one.segments)))
            for one in self._untrained.sequences
            if one.segments
        ]
        return [*(trained or [EpisodeSequence()]), *untrained]

    def stop(self, cause: Exception) -> None:
        if not self.stopped.done():
            self.stopped.set_result(cause)

    def answer(self, request: AgentRequest, role: str) -> asyncio.Task[AgentReply]:
        if self._closed:
            raise RequestRefused("the episode has ended", RequestProblem.STOPPED)
        self.refusals.took(request)  # if it is refused after all, it is added again
        task = asyncio.create_task(self._answer(request, role))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def recall(self, reply_id: str) -> AgentMessage | None:
        return next(filter(None, (history.reply(reply_id) for history in self._histories.values())), None)

    def count_tokens(self, request: AgentRequest) -> int:
        """The length of the request's prompt, if it were rendered afresh."""
        model = self._model_for(self._plan, request)
        assert isinstance(model.chat, AgentFormat)
        room = self._plan.limits.context or model.policy.room(0)
        if room and is_far_over(all_texts(request), room, model.tokenizer):
            raise RequestRefused(f"it has far more than {room} tokens", RequestProblem.LIMIT)
        with template_refusals():
            messages = whole_conversation(request, model.chat, thoughts=True)
            return len(model.chat.prompt_ids(messages)) if messages else 0

    def refused(self, refusal: RequestRefused, body: bytes) -> None:
        if refusal.problem is RequestProblem.SIZE and self.has_turns:
            # No context holds that much, and the model may have asked for it.
            self.limit = self.limit or "context"
        elif refusal.problem is RequestProblem.HOSTED or self._may_be_the_models(body):
            self.remarks.add("refused", [refusal.message])
        else:
            self.refusals.add(refusal, body)

    def _may_be_the_models(self, body: bytes) -> bool:
        """Whether the model could have sent it from a program's shell, to have a bad episode fail.

        The program's own requests hold the ids of its first sequence's replies, which the model is not shown.
        """
        if not (self.model_has_key and self.has_turns):
            return False
        return not any(turn_id.encode() in body for turn_id in self._first_sequences_ids)

    def _note_turn(self, turn: StoredTurn) -> None:
        if self.model_has_key and self._trained.sequences[:1] == [turn.sequence]:
            self._first_sequences_ids.append(turn.id)
            # The program goes on, so no refusal has stopped it.
            self.remarks.add("refused", self.refusals.withdraw())

    @property
    def has_turns(self) -> bool:
        return any(sequence.segments for sequence in self._trained.sequences)

    @property
    def has_asked(self) -> bool:
        """Whether the model has begun a trained turn."""
        return self._trained.count > 0

    @property
    def has_untrained_turns(self) -> bool:
        return any(sequence.segments for sequence in self._untrained.sequences)

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._running else time.monotonic() - self._answered_at

    def gave_up(self, error: Exception) -> bool:
        if not ((self.limit or self._untrained_limit) and comes_of_limit(error, self.roles.episode)):
            return False
        self.cut_short = self.cut_short or self._untrained_limit
        return True

    def close(self) -> list[asyncio.Task[AgentReply]]:
        """Take no more requests. Returns the turns that are still running, for the caller to cancel."""
        self._closed = True
        return list(self._running)

    def _finished(self, task: asyncio.Task[AgentReply]) -> None:
        self._running.discard(task)
        # Asking also keeps asyncio from logging an error whose client has hung up.
        if not (task.cancelled() or task.exception()):
            self._answered_at = time.monotonic()

    async def _answer(self, request: AgentRequest, role: str) -> AgentReply:
        key = self._take_key()
        self.phases.asked()
        try:
            return await self._play_turn(self._histories[role].complete(request), role, key)
        except RequestRefused:
            raise
        except LimitReached as reached:
            if self.roles.trained[role] or reached.limit == "turns":
                self.limit = self.limit or reached.limit
            else:  # An agent may well do without a title.
                self._untrained_limit = reached.limit
            raise RequestRefused(f"{LIMIT_WORDS} on {reached.limit}", RequestProblem.LIMIT) from None
        except Exception as error:
            self.stop(error)
            raise RequestRefused(
                "the policy has failed, and the episode with it", RequestProblem.STOPPED
            ) from None
        finally:
            self.policy_keys[key] = False

    def _take_key(self) -> str:
        """A policy runs one generation for each key, so requests that overlap need more."""
        keys = (f"{self._plan.key}-{n}" if n else self._plan.key for n in count())
        key = next(key for key in keys if not self.policy_keys.get(key))
        self.policy_keys[key] = True
        return key

    async def _play_turn(self, request: AgentRequest, role: str, key: str) -> AgentReply:
        _check_tool_choice(request)
        plan, trained = self._plan, self.roles.trained[role]
        if not trained:
            plan, request = _apart_from_limits(plan, request)
        turns = self._trained if trained else self._untrained
        if limit := self._reached_limit(trained):
            raise LimitReached(limit)
        model = self._model_for(plan, request)
        # From the seed, since an agent may show ids to the model, and a seeded run is to repeat.
        turn_id = hashlib.blake2b(f"{plan.sampling_seed} {turns.count}".encode(), digest_size=10).hexdigest()
        # Two requests that are the same get different samples.
        seed = derive_seed(plan.sampling_seed, "turn", turns.count)
        plan = plan._replace(key=key, sampling_seed=seed, waits_out_aborts=True)
        context = RequestContext(model, plan, request, turns.count, turns.sequences, self._allowance)
        turn, parent = self._place(turn_id, request, role, context)
        turns.count += 1
        if parent is None:
            turns.sequences.append(context.sequence)
        self._note_turn(turn)
        self.remarks.note_request(request, plan.sampling, asks_for_json=context.asks_for_json)

        prompt_tokens = len(context.sequence)
        try:
            written = await context.draw()
        finally:
            if parent is not None and len(parent.sequence.segments) == parent.end:
                parent.continued = False  # nothing was sampled, so the place is free again
        end, calls = store_reply(turn, written, request, model.chat)
        self.phases.replied(turn.written_calls, [tool.name for tool in request.tools])
        if trained:
            markers = model.chat.markers.unless_plain
            self._session.note_unpaid(
                Action(written.text, calls, written.finish, written.thinking, markers=markers, role=role)
            )
        assert turn.reply is not None
        words = turn.reply.text.removeprefix(request.prefill.strip())
        return AgentReply(
            id=turn.id,
            created=int(time.time()),
            message=replace(turn.reply, text=words),
            end=end,
            prompt_tokens=prompt_tokens,
            sampled_tokens=written.sampled_tokens,
        )

    def _reached_limit(self, trained: bool) -> str | None:
        if trained:
            return self._session.reached_limit(self._trained.count)
        return "turns" if self._untrained.count >= MOST_UNTRAINED_REQUESTS else None

    def _place(
        self, turn_id: str, request: AgentRequest, role: str, context: RequestContext
    ) -> tuple[StoredTurn, StoredTurn | None]:
        """Give the request its sequence. Returns its turn, and the turn that it directly follows there."""
        history = self._histories[role]
        parent, cause = history.place(request)
        extends = parent is not None and cause is None
        messages: Sequence[AgentMessage] = request.messages
        if parent is None:
            context.begin()
        else:
            (context.extend if extends else context.branch)(parent)
            parent.continued = True
            # The stored messages, so that a long conversation is in memory only once.
            messages = [*parent.conversation, *messages[len(parent.messages) + 1 :]]
        if not extends:
            sequence = context.sequence
            sequence.start = replace(
                sequence.start,
                cause=cause,
                observation=_observation(request).placed_at(len(sequence.prompt.ids)),
                thinking=context.begins_thinking,
                role=role,
                trained=self.roles.trained[role],
            )
        turn = StoredTurn(turn_id, request.instructions, request.tools, messages, context.sequence)
        history.add(turn)
        return turn, parent if extends else None


def _apart_from_limits(plan: EpisodePlan, request: AgentRequest) -> tuple[EpisodePlan, AgentRequest]:
    """For an untrained role. The limits on tokens only cut its turn, as a `max_tokens` of its own would."""
    limits = plan.limits
    cap = min(filter(None, (request.max_tokens, limits.turn_tokens, limits.tokens)), default=None)
    plan = plan._replace(
        limits=replace(limits, tokens=None, turn_tokens=None, prompt_tokens=None, overlong=None),
        sampling_seed=derive_seed(plan.sampling_seed, "untrained"),
    )
    return plan, replace(request, max_tokens=cap)


def _observation(request: AgentRequest) -> EnvSegment:
    """What a sequence's first turn answers, for whatever reads the episode as one story."""
    latest = takewhile(lambda message: message.role != "assistant", reversed(request.messages))
    messages = tuple(Message(message.role, message.text) for message in latest)[::-1]
    results = sum(message.role == "tool" for message in messages)
    return EnvSegment(text="", messages=messages, calls=results)


def _check_tool_choice(request: AgentRequest) -> None:
    if request.tool_choice == "required" and not request.tools:
        raise RequestRefused("`tool_choice` asks for a call, but there are no tools", field="tool_choice")
    if request.tool_name is not None and request.tool(request.tool_name) is None:
        raise RequestRefused(
            f"`tool_choice` names {request.tool_name!r:.80}, which is no tool", field="tool_choice"
        )
    if request.tool_choice == "required" and request.prefill:
        raise RequestRefused(
            "a reply cannot begin both with given words and with a call", field="tool_choice"
        )
