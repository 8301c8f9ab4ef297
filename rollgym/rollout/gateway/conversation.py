"""All that one episode's agent asks of the policy, and the sequences that come of it."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from itertools import count, takewhile

from msgspec.structs import replace

from rollgym.core.records import Action, Call
from rollgym.core.seeds import derive_seed
from rollgym.core.task import Message
from rollgym.data.bounds import is_too_deep
from rollgym.envs.episode.session import Session
from rollgym.formats.chat_format import ChatFormat
from rollgym.rollout.context.sequence import TokenSequence
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.gateway.apis.fields import MOST_LEVELS, is_tool_name
from rollgym.rollout.gateway.context import Allowance, LimitReached, RequestContext, WrittenTurn
from rollgym.rollout.gateway.history import History, StoredTurn
from rollgym.rollout.gateway.neutral import (
    AgentMessage,
    AgentReply,
    AgentRequest,
    ReplyEnd,
    RequestProblem,
    RequestRefused,
)
from rollgym.rollout.gateway.refusals import LIMIT_WORDS, Refusals, comes_of_limit
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.segments import EnvSegment


class Conversation:
    """One agent's requests, and their sequences.

    `model_for` gives the model that is set up for a request's tools.
    """

    def __init__(
        self,
        plan: EpisodePlan,
        model_for: Callable[[AgentRequest], Model],
        session: Session,
        *,
        keep_thoughts: bool,
    ) -> None:
        self._plan, self._model_for, self._session = plan, model_for, session
        self._history = History(keep_thoughts)
        #: In the order in which they began. One that a limit left no room has no segments.
        self.sequences: list[TokenSequence] = []
        self._running: set[asyncio.Task[AgentReply]] = set()
        self._closed = False
        self._allowance = Allowance()
        self.refusals = Refusals()
        #: The names under which the policy knows this episode, and whether each is generating.
        self.policy_keys: dict[str, bool] = {}
        #: The first of the episode's limits that a request ran into.
        self.limit: str | None = None
        #: Gets what ends the episode whatever the agent makes of it: an outage, say, or the caller's abort.
        self.stopped: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    def stop(self, cause: Exception) -> None:
        if not self.stopped.done():
            self.stopped.set_result(cause)

    def answer(self, request: AgentRequest) -> asyncio.Task[AgentReply]:
        if self._closed:
            raise RequestRefused("the episode has ended", RequestProblem.STOPPED)
        self.refusals.took(request)  # if it is refused after all, it is added again
        task = asyncio.create_task(self._answer(request))
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def refused(self, refusal: RequestRefused, body: bytes) -> None:
        if refusal.problem is RequestProblem.SIZE and self.has_turns:
            # No context holds that much, and the model may have asked for it.
            self.limit = self.limit or "context"
        else:
            self.refusals.add(refusal, body)

    @property
    def has_turns(self) -> bool:
        return any(sequence.segments for sequence in self.sequences)

    @property
    def is_answering(self) -> bool:
        return bool(self._running)

    def gave_up(self, error: Exception, key: str) -> bool:
        return self.limit is not None and comes_of_limit(error, key)

    def close(self) -> list[asyncio.Task[AgentReply]]:
        """Take no more requests. Returns the turns that are still running, for the caller to cancel."""
        self._closed = True
        return list(self._running)

    def _finished(self, task: asyncio.Task[AgentReply]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # its client may have hung up, and asyncio would log it

    async def _answer(self, request: AgentRequest) -> AgentReply:
        key = self._take_key()
        try:
            return await self._play_turn(self._history.complete(request), key)
        except RequestRefused:
            raise
        except LimitReached as reached:
            self.limit = self.limit or reached.limit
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

    async def _play_turn(self, request: AgentRequest, key: str) -> AgentReply:
        _check_tool_choice(request)
        number = len(self._history)
        if limit := self._session.reached_limit(number):
            raise LimitReached(limit)
        model = self._model_for(request)
        # Two requests that are the same get different samples.
        seed = derive_seed(self._plan.sampling_seed, "turn", number)
        plan = self._plan._replace(key=key, sampling_seed=seed, waits_out_aborts=True)
        context = RequestContext(model, plan, request, number, self.sequences, self._allowance)
        turn, parent = self._place(request, context)
        prompt_tokens = len(context.sequence)
        try:
            written = await context.draw()
        finally:
            if parent is not None and len(parent.sequence.segments) == parent.end:
                parent.continued = False  # nothing was sampled, so the place is free again

        end = _store_reply(turn, written, request, model.chat)
        self._session.note_unpaid(
            Action(
                written.text,
                turn.written_calls,
                written.finish,
                written.thinking,
                markers=model.chat.markers.unless_plain,
            )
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

    def _place(self, request: AgentRequest, context: RequestContext) -> tuple[StoredTurn, StoredTurn | None]:
        """Give the request its sequence. Returns its turn, and the turn that it directly follows there."""
        parent, cause = self._history.place(request)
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
            )
            self.sequences.append(sequence)
        # From the seed, since an agent may show ids to the model, and a seeded run is to repeat.
        name = hashlib.blake2b(f"{self._plan.sampling_seed} {len(self._history)}".encode(), digest_size=10)
        turn = StoredTurn(name.hexdigest(), request.instructions, request.tools, messages, context.sequence)
        self._history.add(turn)
        return turn, parent if extends else None


def _observation(request: AgentRequest) -> EnvSegment:
    """What a sequence's first turn answers, for whatever reads the episode as one story."""
    latest = takewhile(lambda message: message.role != "assistant", reversed(request.messages))
    messages = tuple(Message(message.role, message.text) for message in latest)[::-1]
    results = sum(message.role == "tool" for message in messages)
    return EnvSegment(text="", messages=messages, calls=results)


def _check_tool_choice(request: AgentRequest) -> None:
    names = [tool.name for tool in request.tools]
    if request.tool_choice == "required" and not names:
        raise RequestRefused("`tool_choice` asks for a call, but there are no tools", field="tool_choice")
    if request.tool_name is not None and request.tool_name not in names:
        raise RequestRefused(
            f"`tool_choice` names {request.tool_name!r:.80}, which is no tool", field="tool_choice"
        )
    if request.tool_choice == "required" and request.prefill:
        raise RequestRefused(
            "a reply cannot begin both with given words and with a call", field="tool_choice"
        )


def _can_be_sent(call: Call) -> bool:
    """Whether the agent could send it back, and not be refused for what the model wrote."""
    return call.error is None and is_tool_name(call.name) and not is_too_deep(call.arguments, MOST_LEVELS)


def _store_reply(turn: StoredTurn, written: WrittenTurn, request: AgentRequest, chat: ChatFormat) -> ReplyEnd:
    """No API has a form for a call that cannot be read, so a turn with only such calls is text."""
    stop = ""
    if written.finish == "tag":
        stop = max(filter(written.text.endswith, request.stop), key=len, default="")
    thought, text, written_calls = chat.parse(written.text, written.thinking)
    calls = list(filter(_can_be_sent, written_calls))
    if request.tool_choice == "none" or not calls:
        calls = []
        text = chat.markers.reply(written.text.removesuffix(stop), written.thinking).strip()
    elif not request.parallel_calls:
        calls = calls[:1]
    if calls:
        text, stop = text.removesuffix(stop.strip()).rstrip(), ""
    named = tuple(replace(call, id=f"call_{turn.id}{n:02}") for n, call in enumerate(calls))
    turn.reply = AgentMessage("assistant", text, thought, named, stop=stop)
    turn.written_calls = tuple(calls)
    turn.end, turn.ended_at = len(turn.sequence.segments), time.perf_counter()
    if written.finish == "length":
        return "length"
    if calls:
        return "calls"
    return "stop" if stop else "end"
