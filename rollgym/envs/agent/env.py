"""The base class for an agent that already exists, and that calls its model over HTTP."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from os import PathLike
from typing import Any, ClassVar

from rollgym.core.records import Action, Observation, Reward
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Task
from rollgym.envs.agent.endpoint import Endpoint, Solved
from rollgym.envs.agent.programs import Command, Programs
from rollgym.envs.env import Env
from rollgym.envs.hooks import OptionsT, ResourcesT
from rollgym.errors import InputError
from rollgym.sandboxes.container import CommandResult, Container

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


class AgentEnv(Env[OptionsT, ResourcesT]):
    """An environment that runs an agent written for OpenAI's or Anthropic's API. Write `solve`.

    Each request of the agent is a turn. A request that only adds messages goes on from the stored token
    ids, and any other begins another sequence of the same episode.
    """

    #: The address that the endpoint listens on, in plain HTTP. Leave it for a program in a container.
    host: ClassVar[str] = "127.0.0.1"
    #: Whether the model still reads a thought that the agent did not send back. If not, that is a fork.
    keep_thoughts: ClassVar[bool] = True

    #: Set by the session. The prefix keeps it clear of a subclass's own attributes.
    rollgym_programs: Programs

    @abstractmethod
    def solve(self, task: Task, endpoint: Endpoint) -> Awaitable[Solved] | Solved:
        """Run the agent against `endpoint`, and return the reward, or a mapping from each role to its reward.

        Write it with `async def`. For an agent that blocks, use a plain `def`, which gets its own thread.

        An exception after a limit earns `forfeit_reward` if it comes of the limit's error: it quotes that
        error or is raised `from` it, or is a `KeyError` from reading it as a reply, or a `CalledProcessError`
        whose output quotes it or whose command holds the endpoint's key.
        """

    async def run_program(
        self,
        command: Command,
        endpoint: Endpoint,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | PathLike[str] | None = None,
        seconds: float | None = None,
        container: Container | None = None,
    ) -> CommandResult:
        """Run a program as the agent, and return its exit `status`, and its output and errors as `text`.

        `command` is a list of arguments, or a line for bash, and has no input. It runs on this machine with
        your rights, or in a `container` from `start_container`, which needs no network for it. It starts in
        `cwd`. On this machine the default is an empty folder that is also its `HOME`, and that is removed
        with the episode.

        It finds `endpoint` in `OPENAI_BASE_URL`, `OPENAI_API_BASE`, `OPENAI_API_KEY`, `OPENAI_MODEL`,
        `ANTHROPIC_BASE_URL`, `ANTHROPIC_API_KEY` and `ANTHROPIC_MODEL`, and `env` adds other variables. Of
        this machine's it gets only `PATH`, `LANG`, `LC_ALL`, `TMPDIR` and `TZ`, and in a container none.

        It is stopped after `seconds`, at a limit, or when the episode ends. Its `status` is then None.
        `text` holds the first and the last 8,000 bytes. The episode keeps both as the note `program`, and a
        second program's as `program_2`. The metric `program_errors` counts those that exit with an error.
        """
        left, user = math.inf if seconds is None else seconds, None
        workspace = self._bound.tools.containers.workspace
        if workspace and workspace.container is container:
            left, user = min(left, workspace.seconds_left), workspace.user
        folder = None if cwd is None else str(cwd)
        return await self.rollgym_programs.run(command, endpoint, env or {}, folder, left, container, user)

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
