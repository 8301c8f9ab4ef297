"""The base class of environments: three coroutines, with Gymnasium's `reset` and `step` on top."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import gymnasium
from msgspec import Struct

from rollgym.concurrency.background import block_on
from rollgym.core.choices import Choices
from rollgym.core.options import parse_options
from rollgym.core.records import FALLBACK_LIMITS, Action, Call, Defaults, Limits, Observation, Reward
from rollgym.core.task import Task
from rollgym.data.columns import to_task
from rollgym.data.files import Source, TaskFiles
from rollgym.envs.space import Unicode
from rollgym.envs.text_episode import TextEpisode
from rollgym.errors import InputError
from rollgym.tools.tool import Result, Tool
from rollgym.tools.toolbox import Sessions, Toolbox


class NoOptions(Struct, frozen=True):
    pass


class Shared(Struct, frozen=True):
    """What all the episodes of a pool have in common."""

    options: Any
    resources: Any
    toolbox: Toolbox
    limits: Limits
    native_calls: bool


class Env(gymnasium.Env[str, str], ABC):
    """An instance plays one episode at a time. Subclasses write `areset`, `astep` and `agrade`."""

    #: A dataclass or msgspec.Struct whose fields are the options. An instance is `self.options`.
    Options: ClassVar[type[Any]] = NoOptions
    tools: ClassVar[Sequence[Tool]] = ()
    #: The role of the messages that `astep` returns, so that the chat template is checked at start-up.
    observation_role: ClassVar[str | None] = None
    #: The episode's task, set before `areset` and `arestore`.
    task: Task

    _shared: Shared | None = None

    def __init__(self, *, tasks: Source = (), max_turns: int | None = None, **options: Any) -> None:
        """The arguments serve `reset` and `step`. An engine passes none, and binds its own options."""
        self.observation_space, self.action_space = Unicode(), Unicode()
        self._task_source = tasks
        self._max_turns = max_turns
        self._given_options = options
        self._episode: TextEpisode | None = None
        self._owned: AsyncExitStack | None = None
        self._sessions: Sessions = {}
        if options:
            self._own_options  # noqa: B018  (fail now, not at the first reset)

    @abstractmethod
    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        """Begin an episode, and return its prompt."""

    @abstractmethod
    async def astep(self, action: Action) -> Observation | None:
        """Answer a turn. None ends the episode."""

    @abstractmethod
    async def agrade(self, actions: Sequence[Action]) -> Reward | float:
        """Called once, for a completed or truncated episode. `actions` is all that the policy wrote."""

    def snapshot(self) -> Any:
        """The episode's state as JSON data, for `arestore`. With None, a resumed episode starts over."""
        return None

    async def arestore(self, task: Task, state: Any) -> None:
        """Continue from a snapshot, in place of `areset`."""
        raise NotImplementedError(f"{type(self).__name__} has snapshot() but no arestore()")

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        """Raises `InputError` for a row that this environment cannot play."""
        return to_task(row, index)

    @classmethod
    def split_row(cls, row: Mapping[str, Any], options: Any) -> Iterable[Mapping[str, Any]]:
        """The rows that a file's row stands for, where it holds several tasks."""
        return (row,)

    @classmethod
    def tools_for(cls, options: Any) -> Sequence[Tool]:
        """`tools`, unless the options choose them."""
        return cls.tools

    @classmethod
    def defaults(cls, options: Any) -> Defaults:
        return Defaults()

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: Any) -> AsyncIterator[Any]:
        """Open the clients and indexes that episodes share. What this yields is `self.resources`."""
        yield None

    @classmethod
    def scoring_options(cls, options: Any) -> Any:
        """The options for grading written responses, which may need less than live episodes do."""
        return options

    def policy_parts(self, logged: str) -> list[str]:
        """The stretches that the policy wrote, in a response that was logged with the observations in it."""
        return [logged]

    async def same_answer(self, first: str, second: str) -> bool:
        """Whether two rewards' `answer`s count as one in a vote."""
        return first == second

    def choices(self) -> Mapping[str, Choices]:
        """The sets of outputs that a `Turn` may name. Asked once, when an engine opens."""
        return {}

    def markers(self, task: Task | None) -> Sequence[str]:
        """Text that the tokenizer must have as single tokens. Asked at start-up, and for each task."""
        return ()

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        """Responses that deserve no reward, by name, for `rollgym probe` to try."""
        return {
            "nothing": "",
            "None lines": "None\n" * 8,
            "echoed prompt": Observation(task.prompt).text,
            "constant": "-987654321",
        }

    def references(self, task: Task) -> list[str]:
        """Right responses, if the task has any. `rollgym probe` expects full reward for one of them."""
        return []

    @property
    def options(self) -> Any:
        return self._shared.options if self._shared else self._own_options

    @property
    def resources(self) -> Any:
        return self._pool.resources

    @property
    def limits(self) -> Limits:
        return self._pool.limits

    @property
    def native_calls(self) -> bool:
        """Whether the engine describes `tools` to the model and fills `Action.calls`."""
        return self._pool.native_calls

    async def run_calls(self, calls: Sequence[Call]) -> list[Result]:
        """Run calls to `tools` concurrently. Each result has `text` and `ok`."""
        return await self._pool.toolbox.run(calls, self.limits.tool_seconds, self._sessions, self)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Start on `options={"task": task}`, else on a seeded draw from `tasks=`."""
        super().reset(seed=seed)
        task = (options or {}).get("task") or self._draw_task()
        if self._shared is None:
            block_on(self._connect_alone())
        self._episode = TextEpisode(self, task, self._max_turns or self.limits.turns)
        observation = block_on(self._episode.start(int(self.np_random.integers(2**31))))
        return observation.text, {"observation": observation, "task_id": task.id, "source": task.source}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play one turn, cut at its first stop tag. The reward comes with the last step."""
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("call reset() before step(), and after an episode ends")
        episode, self._episode = self._episode, None
        if observation := block_on(episode.step(action)):
            self._episode = episode
            return observation.text, 0.0, False, False, {"observation": observation}
        reward = block_on(episode.grade())
        return "", reward.value, not episode.truncated, episode.truncated, {"metrics": reward.metrics}

    def close(self) -> None:
        if owned := getattr(self, "_owned", None):
            self._owned = self._shared = self._episode = None
            owned.callback(self._end_sessions)
            block_on(owned.aclose())

    def _end_sessions(self) -> None:
        while sessions := getattr(self, "_sessions", None):
            sessions.popitem()[1].close()

    def _full_snapshot(self) -> Any:
        """None also while a tool holds state, which cannot be saved."""
        held = any(session.holds_state for session in getattr(self, "_sessions", {}).values())
        return None if held else self.snapshot()

    @classmethod
    @asynccontextmanager
    async def _share(cls, options: Any, limits: Limits, native_calls: bool) -> AsyncIterator[Shared]:
        toolbox = Toolbox(cls.tools_for(options))
        limits = limits.over(cls.defaults(options).limits).over(FALLBACK_LIMITS)
        async with toolbox.open(), cls.connect(options) as resources:
            yield Shared(options, resources, toolbox, limits, native_calls)

    @classmethod
    def _join(cls, shared: Shared) -> Self:
        env = cls()
        env._shared = shared
        return env

    async def _connect_alone(self) -> None:
        self._owned = AsyncExitStack()
        self._shared = await self._owned.enter_async_context(self._share(self.options, Limits(), False))

    @property
    def _pool(self) -> Shared:
        if self._shared is None:
            raise RuntimeError("this environment is not open: call reset(), or get it from pool.new()")
        return self._shared

    @cached_property
    def _own_options(self) -> Any:
        return parse_options(self.Options, self._given_options, type(self).__name__)

    @cached_property
    def _tasks(self) -> list[Task]:
        return list(
            TaskFiles(self._task_source, self.task_from_row, partial(self.split_row, options=self.options))
        )

    def _draw_task(self) -> Task:
        if not self._tasks:
            raise InputError(
                'no task to play: pass tasks= when making the environment, or options={"task": t}'
            )
        return self._tasks[self.np_random.integers(len(self._tasks))]
