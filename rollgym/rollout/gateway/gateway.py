"""Plays the episodes of an `AgentEnv`: runs its agent against an endpoint, and keeps what was sampled."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Self

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.records import Reward
from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.settings import Limits
from rollgym.envs.agent import AgentEnv, AgentSession
from rollgym.envs.env import Env
from rollgym.envs.episode.loop import Ending, Graded
from rollgym.envs.episode.pool import Pool
from rollgym.errors import InputError, Refused, RollgymError
from rollgym.formats.agent_format import AgentFormat
from rollgym.formats.calls import ParseCalls
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.episode import trajectory_of, with_grade
from rollgym.rollout.gateway.context import CallerAborted
from rollgym.rollout.gateway.conversation import Conversation
from rollgym.rollout.gateway.history import fork_metrics
from rollgym.rollout.gateway.neutral import AgentRequest, AgentTool, RequestRefused
from rollgym.rollout.gateway.server import GatewayServer
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.trajectory import Trajectory

log = logging.getLogger(__name__)

_LIMIT_ADVICE = (
    "The agent had reached a limit. If that is why this was raised, return a reward in its place, "
    "or raise it `from` the client's error."
)
_TOOL_LISTS = 256


class ToolModels:
    """An agent's calls are always native, so "tags", which is the setting's default, stands for "auto"."""

    def __init__(self, model: Model, calls: str | ParseCalls) -> None:
        if not model.chat.template.exists:
            raise InputError(f"an agent sends messages, but {model.tokenizer.name} has no chat template")
        self._model, self._calls = model, calls
        self._plain = AgentFormat(model.tokenizer, "tags", model.chat.template.arguments)
        self._plain.check("user")
        self._formats: LRUCache[bytes, AgentFormat] = LRUCache(_TOOL_LISTS)
        if calls != "tags":
            self._native  # noqa: B018  (a format that was asked for is checked at start-up)

    def offering(self, tools: Sequence[AgentTool], limits: Limits) -> Model:
        chat = self._plain
        if tools:
            key = msgspec.json.encode(tools)
            if key not in self._formats:
                self._formats[key] = _offering(self._native, tools)
            chat = self._formats[key]
        return dataclasses.replace(
            self._model, chat=chat, framing=self._model.framing.under(limits).using(chat)
        )

    @cached_property
    def _native(self) -> AgentFormat:
        """Learned when it is first needed, since an agent without tools can use any template."""
        calls = "auto" if self._calls == "tags" else self._calls
        try:
            chat = AgentFormat(self._model.tokenizer, calls, self._plain.template.arguments)
        except InputError as error:
            raise InputError(f"the agent's tools cannot be offered: {error}") from None
        chat.check("tool")
        return chat


class Gateway:
    """Serves the policy to agents. Use it in `async with`, which starts and stops its server."""

    def __init__(self, model: Model, pool: Pool[Env], calls: str | ParseCalls) -> None:
        assert issubclass(pool.env_class, AgentEnv)
        self._model, self._pool, self._env_class = model, pool, pool.env_class
        self._check(pool.limits)
        self._models = ToolModels(model, calls)
        self._server = GatewayServer()
        self._running: dict[str, Conversation] = {}
        self._warned: set[str] = set()

    async def __aenter__(self) -> Self:
        await self._server.start(self._env_class.host)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._server.aclose()

    def abort(self, key: str) -> None:
        if conversation := self._running.get(key):
            conversation.stop(CallerAborted())

    async def play(self, plan: EpisodePlan) -> Trajectory:
        """An agent's state cannot be saved, so an aborted episode has no checkpoint. An outage is raised."""
        self._check(plan.limits)
        session = AgentSession(
            self._pool.new(plan.limits), plan.task, seed=plan.env_seed, limits=plan.limits, timed=plan.timed
        )
        conversation = Conversation(
            plan,
            partial(self._model_for, plan),
            session,
            keep_thoughts=self._env_class.keep_thoughts,
        )

        def so_far() -> Trajectory:
            # The sequences in which something was sampled. Failing that, the first prompt.
            kept = [one for one in conversation.sequences if one.segments] or conversation.sequences[:1]
            cut = kept[0].prompt.cut if kept else 0
            return trajectory_of(plan, [one.sequences()[0] for one in kept], session.actions, cut)

        plan.progress.session, plan.progress.so_far = session, so_far
        self._running[plan.key] = conversation
        agent = asyncio.create_task(session.run(partial(self._solve, session, conversation)))
        try:
            endings: list[asyncio.Future[Any]] = [agent, conversation.stopped]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finished = agent.done()
        finally:
            self._running.pop(plan.key, None)
            try:
                await cancel_all([agent, *conversation.close()])
            finally:
                plan.progress.session = None
                for key in conversation.policy_keys:
                    self._model.release(key)

        if conversation.stopped.done() and not isinstance(
            cause := conversation.stopped.result(), CallerAborted
        ):
            raise cause
        if not finished:
            return so_far()
        grade = agent.result()
        episode = with_grade(so_far(), Graded.of(session, self._ending(conversation), grade))
        return replace(episode, metrics=fork_metrics(episode.sequences) | episode.metrics)

    async def _solve(self, session: AgentSession, conversation: Conversation) -> Reward:
        try:
            with self._server.admit(conversation) as endpoint:
                return _without_key(await session.solve(endpoint, conversation), endpoint.key)
        except Exception as error:
            if not isinstance(error, RollgymError):
                _fail_if_refused(conversation)
                if conversation.limit:
                    error.add_note(_LIMIT_ADVICE)
            raise
        finally:
            await cancel_all(conversation.close())

    def _ending(self, conversation: Conversation) -> Ending:
        _fail_if_refused(conversation)
        if not (conversation.has_turns or conversation.limit):
            raise Refused(
                f"{self._env_class.__name__}.solve returned before the model had written anything; "
                "does its agent use endpoint.url and endpoint.key, and wait for the reply?"
            )
        return Ending("truncated", conversation.limit) if conversation.limit else Ending("completed")

    def _check(self, limits: Limits) -> None:
        if limits.compacts:
            raise InputError(
                f"{self._env_class.__name__} is an AgentEnv, whose agent decides what its context holds, "
                f"so when_full={limits.when_full} cannot apply"
            )

    def _model_for(self, plan: EpisodePlan, request: AgentRequest) -> Model:
        in_force = {"temperature": plan.sampling.temperature, "top_p": plan.sampling.top_p}
        if ignored := sorted(name for name, value in request.sampling.items() if in_force.get(name) != value):
            self._warn_once(
                "sampling",
                f"has an agent that sets {', '.join(ignored)}; the run's or the trainer's settings are used",
            )
        return self._models.offering(request.tools, plan.limits)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s %s", self._env_class.__name__, message)


def _offering(chat: AgentFormat, tools: Sequence[AgentTool]) -> AgentFormat:
    try:
        return chat.offering(tools)
    except InputError as error:
        raise RequestRefused(str(error), field="tools") from None


def _fail_if_refused(conversation: Conversation) -> None:
    """Whatever the agent made of a refusal, it did not get to play as it meant to."""
    if cause := conversation.refusals.cause:
        raise Refused(f"the agent's request was refused: {cause:.500}")


def _without_key(reward: Reward, key: str) -> Reward:
    notes = {name: note.replace(key, HIDDEN) for name, note in reward.notes.items()}
    return Reward(reward.value, reward.metrics, reward.answer and reward.answer.replace(key, HIDDEN), notes)
