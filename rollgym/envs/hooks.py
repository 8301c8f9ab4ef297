"""The optional members of `Env`, grouped by job. Each has a default."""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Generic, cast

from msgspec import Struct
from typing_extensions import TypeVar

from rollgym.core.choices import Choices, DistinctGroup
from rollgym.core.records import Observation
from rollgym.core.settings import Defaults
from rollgym.core.task import Task
from rollgym.data.columns import plain_name, scope, to_users_task
from rollgym.envs.mistakes import has_tools, texts_in
from rollgym.tools.tool import ToolEntry

OptionsT = TypeVar("OptionsT", default=Any)
ResourcesT = TypeVar("ResourcesT", default=Any)


class NoOptions(Struct, frozen=True):
    """The options of an environment that declares none."""


class SetupHooks(Generic[OptionsT, ResourcesT]):
    """Options, tools, and the resources that episodes share."""

    #: A dataclass or msgspec.Struct whose fields are the options. An instance is `self.options`.
    Options: ClassVar[type[Any]] = NoOptions
    #: On the class, the tools and MCP servers to open. On an instance, the tools that its episode offers:
    #: all of those, unless `areset` sets others.
    tools: Sequence[Any] = ()
    #: The role of the messages that `astep` returns, so that the chat template is checked at start-up.
    observation_role: ClassVar[str | None] = None
    #: The grade if the model leaves nothing to grade, as by giving no answer. Unset, it is 0, and the
    #: environment is refused once another episode's grade is lower.
    forfeit_reward: ClassVar[float | None] = None

    @classmethod
    def tools_for(cls, options: OptionsT) -> Sequence[ToolEntry]:
        """The tools to offer under these options. By default, `tools`."""
        return cls.tools

    @classmethod
    def defaults(cls, options: OptionsT) -> Defaults:
        """The limits and temperature to use where the user sets none."""
        return Defaults()

    @classmethod
    def may_restart(cls, options: OptionsT) -> bool:
        """Whether an episode may restart its context. A trainer that cannot take that refuses to start."""
        return False

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: OptionsT) -> AsyncIterator[ResourcesT]:
        """Open the clients and indexes that episodes share. What this yields is `self.resources`.

        It runs once for an engine, before any episode. The code after `yield` runs when the engine closes.
        """
        yield cast(ResourcesT, None)


class RowHooks(Generic[OptionsT]):
    """Making tasks, from the rows of a data set or from seeds."""

    @classmethod
    def generate_task(cls, seed: int, options: OptionsT) -> Task:
        """Make `Task(id=seed, ...)` from the seed and the options alone. With this, no task file is needed.

        Every episode of the task gets this seed in `areset`. A row with a `seed` stands for that task.
        """
        raise NotImplementedError(f"{cls.__name__} generates no tasks")

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        """Make a task of a row. Raises `InputError` for one that this environment cannot play."""
        with scope.within(left_alone=map(plain_name, cls.own_columns())):
            return to_users_task(row, index, searches=has_tools(cls))

    @classmethod
    def check_task(cls, task: Task, options: OptionsT) -> None:
        """Raise `InputError` for a row's task that these options cannot play, before any episode begins."""

    @classmethod
    def own_columns(cls) -> Collection[str]:
        """The columns that this environment reads itself, such as an `image` or a `context`.

        They stay in `task.extra`, and are neither refused nor added to the prompt.
        By default, these are the names that stand in the class's code, as in `task.extra["image"]`.
        """
        return texts_in(cast(type, cls))

    @classmethod
    def split_row(cls, row: Mapping[str, Any], options: OptionsT) -> Iterable[Mapping[str, Any]]:
        """The rows that a file's row stands for, where it holds several tasks."""
        return (row,)


class ResumeHooks:
    """Saving an episode, so that it can go on after an abort or branch in a step search."""

    def snapshot(self) -> Any:
        """The episode's state as JSON data, for `arestore`. With None, a resumed episode starts over.

        `np_random` and the turn rewards are saved for you.
        """
        return None

    async def arestore(self, task: Task, state: Any) -> None:
        """Continue from a snapshot, in place of `areset`."""
        raise NotImplementedError(f"{type(self).__name__} has snapshot() but no arestore()")


class ScoreHooks(Generic[OptionsT]):
    """Grading and comparing responses that were written earlier."""

    @classmethod
    def scoring_options(cls, options: OptionsT) -> OptionsT:
        """The options for `rollgym score` and `probe`, which may need fewer services than live episodes."""
        return options

    def policy_parts(self, logged: str) -> list[str]:
        """The parts that the policy wrote of a response logged with its observations, for `rollgym score`."""
        return [logged]

    async def same_answer(self, first: str, second: str) -> bool:
        """Whether two rewards' `answer`s count as one in a vote. By default, equal text does."""
        return first == second


class DecodingHooks(Generic[OptionsT]):
    """Constraining a turn to a closed set of outputs."""

    def choices(self) -> Mapping[str, Choices]:
        """The sets of outputs that a `Turn` may name. Asked once, when an engine opens."""
        return {}

    @classmethod
    def distinct_group(cls, options: OptionsT) -> DistinctGroup | None:
        """A `DistinctGroup` if a task's episodes should each take a different choice, and else None.

        The episodes share their start, so this needs `snapshot`.
        """
        return None

    def answers_in_thought(self) -> bool:
        """Whether `</answer>` ends a turn even inside a reasoning model's open thought."""
        return False

    def markers(self, task: Task | None) -> Sequence[str]:
        """Text that the tokenizer must have as single tokens.

        It is asked for at start-up, with None, and then for each task.
        """
        return ()


class ProbeHooks:
    """Responses with a known reward, which `rollgym probe` and `check_env` try."""

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        """Responses that deserve no reward, each under a name that says what it tries.

        Each is one text or a list of turns, and must not be the right answer to any task.
        """
        return {
            "nothing": "",
            "None lines": "None\n" * 8,
            "echoed prompt": Observation(task.prompt).text,
            "constant": "-987654321",
        }

    def references(self, task: Task) -> list[str]:
        """Responses that are known to be right, if any are. One of them must earn the full reward."""
        return []

    def respellings(self, task: Task) -> dict[str, str]:
        """Responses that write the right answer in other ways, by name. Each must earn the full reward."""
        return {}
