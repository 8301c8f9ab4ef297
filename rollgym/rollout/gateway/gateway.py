"""Plays the episodes of an `AgentEnv`: runs its agent against an endpoint, and keeps what was sampled."""

import asyncio
import dataclasses
import logging
from functools import cached_property, partial
from typing import Any, Self

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.records import Reward
from rollgym.core.settings import Limits
from rollgym.envs.agent.endpoint import Roles
from rollgym.envs.agent.env import AgentEnv
from rollgym.envs.agent.session import AgentSession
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
from rollgym.rollout.gateway.neutral import AgentRequest, RequestRefused
from rollgym.rollout.gateway.remarks import overridden
from rollgym.rollout.gateway.server import GatewayServer
from rollgym.rollout.plan import EpisodePlan
from rollgym.rollout.roles import with_role_grades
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

    def offering(self, request: AgentRequest, limits: Limits) -> Model:
        chat = self._plain
        if request.tools:
            key = msgspec.json.encode((request.tools, request.deferred))
            if key not in self._formats:
                self._formats[key] = _offering(self._native, request)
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
        if plan.ticket:
            await plan.ticket.wait_to_begin()
            if plan.aborting():
                return trajectory_of(plan)
        session = AgentSession(
            self._pool.new(plan.limits),
            plan.task,
            seed=plan.env_seed,
            limits=plan.limits,
            timed=plan.timed,
            stopwatch=plan.progress.stopwatch,
        )
        conversation = Conversation(
            plan,
            self._model_for,
            session,
            keep_thoughts=self._env_class.keep_thoughts,
        )

        def so_far() -> Trajectory:
            episode = trajectory_of(plan, conversation.sequences(), session.actions, conversation.prompt_cut)
            return replace(episode, notes=conversation.remarks.notes | session.notes)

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
        grade, played = agent.result(), so_far()
        if plan.ticket:
            plan.ticket.finish()
        episode = with_grade(played, Graded.of(session, self._ending(conversation, session), grade))
        broken = sum(call.error is not None for action in episode.actions for call in action.calls)
        metrics = (
            fork_metrics(episode.sequences)
            | {"broken_calls": float(broken)}
            | session.metrics
            | episode.metrics
        )
        if "refused" in played.notes:
            self._warn_once(
                "refused", f"had a request refused, and was graded all the same: {played.notes['refused']!r}"
            )
        episode = replace(episode, metrics=metrics, notes=played.notes | episode.notes)
        return with_role_grades(episode, session.role_grades)

    async def _solve(self, session: AgentSession, conversation: Conversation) -> Reward:
        try:
            with conversation.phases, self._server.admit(conversation) as endpoint:
                return _without_keys(await session.solve(endpoint, conversation), conversation.roles)
        except Exception as error:
            if not isinstance(error, RollgymError):
                _fail_if_refused(conversation)
                if conversation.limit:
                    error.add_note(_LIMIT_ADVICE)
            raise
        finally:
            await cancel_all(conversation.close())

    def _ending(self, conversation: Conversation, session: AgentSession) -> Ending:
        _fail_if_refused(conversation)
        # An opponent may lose a game before the trained player has moved.
        was_decided = conversation.has_untrained_turns and session.role_grades
        limit = conversation.limit or conversation.cut_short
        if not (conversation.has_turns or limit or was_decided):
            if printed := list(session.notes.values()):
                raise Refused(f"the program asked the model for no turn: {printed[-1][-500:]}")
            where = " in a trained role" if conversation.has_untrained_turns else ""
            raise Refused(
                f"{self._env_class.__name__}.solve returned before the model had written anything{where}; "
                "does its agent use endpoint.url and endpoint.key, and wait for the reply?"
            )
        return Ending("truncated", limit) if limit else Ending("completed")

    def _check(self, limits: Limits) -> None:
        if limits.compacts:
            raise InputError(
                f"{self._env_class.__name__} is an AgentEnv, whose agent decides what its context holds, "
                f"so when_full={limits.when_full} cannot apply"
            )

    def _model_for(self, plan: EpisodePlan, request: AgentRequest) -> Model:
        if ignored := overridden(request, plan.sampling):
            self._warn_once(
                "sampling",
                f"has an agent that sets {', '.join(ignored)}; the run's or the trainer's settings are used",
            )
        return self._models.offering(request, plan.limits)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s %s", self._env_class.__name__, message)


def _offering(chat: AgentFormat, request: AgentRequest) -> AgentFormat:
    try:
        chat = chat.offering(request.tools)
        chat.parser = chat.parser.offering(request.deferred)
    except InputError as error:
        raise RequestRefused(str(error), field="tools") from None
    return chat


def _fail_if_refused(conversation: Conversation) -> None:
    """Whatever the agent made of a refusal, it did not get to play as it meant to."""
    if cause := conversation.refusals.cause:
        raise Refused(f"the agent's request was refused: {cause:.500}")


def _without_keys(reward: Reward, roles: Roles) -> Reward:
    notes = {name: roles.without_keys(note) for name, note in reward.notes.items()}
    return Reward(reward.value, reward.metrics, reward.answer and roles.without_keys(reward.answer), notes)
