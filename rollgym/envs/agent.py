"""The base class for an agent that already exists, and that calls its model over HTTP."""

import asyncio
import inspect
from abc import abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Protocol

from rollgym.concurrency.threads import start_thread
from rollgym.core.records import Action, Observation, Reward
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Task
from rollgym.envs.env import Env
from rollgym.envs.episode.session import Session, forfeit
from rollgym.envs.hooks import OptionsT, ResourcesT
from rollgym.errors import InputError, first_line

#: What an agent does for itself, so that an override would never be called.
_UNUSED_HOOKS = (
    "areset",
    "astep",
    "agrade",
    "snapshot",
    "arestore",
    "choices",
    "distinct_group",
    "tools_for",
)


@dataclass(frozen=True)
class Endpoint:
    """Where one episode's agent finds the policy. `url` ends in `/v1`, and `key` dies with the episode."""

    url: str
    key: str = field(repr=False)


class AgentEnv(Env[OptionsT, ResourcesT]):
    """An environment that runs an agent written for OpenAI's or Anthropic's API. Write `solve`.

    Each request of the agent is a turn. A request that only adds messages goes on from the stored token
    ids, and any other begins another sequence of the same episode.
    """

    #: The address that the endpoint listens on.
    host: ClassVar[str] = "127.0.0.1"
    #: Whether the model still reads a thought that the agent did not send back. If not, that is an edit.
    keep_thoughts: ClassVar[bool] = True

    @abstractmethod
    def solve(self, task: Task, endpoint: Endpoint) -> Awaitable[Reward | float] | Reward | float:
        """Run the agent against `endpoint`, and return the reward.

        Write it with `async def`. For an agent that blocks, use a plain `def`, which gets its own thread.
        """

    @classmethod
    def defaults(cls, options: OptionsT) -> Defaults:
        return Defaults(Limits(turns=64))

    @classmethod
    def may_restart(cls, options: OptionsT) -> bool:
        return True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for hook in _UNUSED_HOOKS:
            if inspect.getattr_static(cls, hook) is not inspect.getattr_static(AgentEnv, hook):
                raise InputError(
                    f"{cls.__name__} is an AgentEnv, so its {hook} would never be called; "
                    "set up, play and grade in `solve`, and clean up in `aend`"
                )
        if cls.tools:
            raise InputError(
                f"{cls.__name__} is an AgentEnv, so its `tools` would never be offered; "
                "its agent sends its own with each request"
            )

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        raise _needs_a_policy(type(self))

    async def astep(self, action: Action) -> Observation | None:
        raise _needs_a_policy(type(self))

    async def agrade(self, actions: Sequence[Action]) -> Reward | float:
        raise _needs_a_policy(type(self))


def refuse_agent(kind: type[Env]) -> None:
    """Refuse an `AgentEnv` where turns were written earlier, or are typed."""
    if issubclass(kind, AgentEnv):
        raise _needs_a_policy(kind)


def _needs_a_policy(kind: type) -> InputError:
    return InputError(
        f"{kind.__name__} is an AgentEnv: its agent asks for turns, and cannot be handed written ones. "
        "Play it with `rollgym run`, an Engine or a trainer; `--policy script:FILE` gives it fixed replies."
    )


class AgentsRequests(Protocol):
    """What a session needs to know of the requests that its agent has made."""

    @property
    def is_answering(self) -> bool: ...

    def gave_up(self, error: Exception, key: str) -> bool:
        """Whether the agent with this key raised this because a limit reached it."""


class AgentSession(Session):
    """A session in which the environment, and not the episode loop, asks for each turn."""

    _turns_seen = 0

    async def solve(self, endpoint: Endpoint, requests: AgentsRequests) -> Reward:
        self._seed_instance()
        self._requests = requests
        return await self._graded_by("solve", self._solve(endpoint))

    async def _solve(self, endpoint: Endpoint) -> Reward | float:
        assert isinstance(self._env, AgentEnv)
        solve = partial(self._env.solve, self._task, endpoint)
        try:
            if inspect.iscoroutinefunction(solve):
                reward = await solve()
            else:
                reward = await asyncio.wrap_future(start_thread(solve))
            # A coroutine under a plain decorator has yet to run.
            given: Reward | float = await reward if inspect.isawaitable(reward) else reward
            return given
        except Exception as error:
            if not self._requests.gave_up(error, endpoint.key):
                raise
            return forfeit(self._env, agent_error=f"{type(error).__name__}: {first_line(error)[:300]}")

    def _waits_on_others(self) -> bool:
        """The time for `solve` starts again with each request."""
        seen, self._turns_seen = self._turns_seen, len(self.turn_rewards)
        return seen != self._turns_seen or self._requests.is_answering or super()._waits_on_others()
