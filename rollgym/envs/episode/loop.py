"""The episode loop. The engine, Gymnasium's `step`, `score`, `probe` and `check_env` all run this one."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

from rollgym.core.records import Action, ContextUse, End, Observation, Reward
from rollgym.envs.episode.session import NextTurn, Session, SessionState


class Ending(NamedTuple):
    """No further turn will come. `unfinished` is the part of one that a limit cut."""

    status: End
    reason: str | None = None
    unfinished: Action | None = None


class Interruption(Enum):
    """The episode stops for now, and may go on later."""

    ABORT = auto()
    PAUSE = auto()


class Graded(NamedTuple):
    ending: Ending
    #: What `agrade` gave.
    grade: Reward
    #: The turns, and what each was paid.
    actions: tuple[Action, ...]
    turn_rewards: tuple[float, ...]

    @classmethod
    def of(cls, session: Session, ending: Ending, grade: Reward) -> "Graded":
        return cls(ending, grade, tuple(session.actions), tuple(session.turn_rewards))

    @property
    def reward(self) -> Reward:
        """The grade, with the turns' rewards added."""
        if not any(self.turn_rewards):
            return self.grade
        total = sum(self.turn_rewards) + self.grade.value
        return Reward(total, self.grade.metrics, self.grade.answer, self.grade.notes)


class Interrupted(NamedTuple):
    cause: Interruption
    #: None if the episode would have to start over.
    state: SessionState | None


class Context(Protocol):
    """The conversation as one kind of player sees it: exact tokens, or written text."""

    def append(self, observation: Observation, calls: int = 0) -> None:
        """Add the prompt, or what answers the last turn and its `calls` tool calls."""

    def use(self) -> ContextUse:
        """How full it is."""

    async def generate(self, wanted: NextTurn) -> Action | Ending | Interruption:
        """The next turn, cut at its first stop tag."""


async def play(
    session: Session, context: Context, before_grade: Callable[[], None] | None = None
) -> Graded | Interrupted:
    """Play one episode, and tear it down however it ends. An outage raises `Unavailable`."""

    async def episode() -> Graded | Interrupted:
        if prompt := await session.begin():
            context.append(prompt)
        stop = await take_turns()
        if isinstance(stop, Interruption):
            return Interrupted(stop, session.save())
        if before_grade:
            before_grade()
        grade = await session.grade(stop.unfinished)
        return Graded.of(session, stop, grade)

    async def take_turns() -> Ending | Interruption:
        while True:
            action = await context.generate(session.next_turn)
            if not isinstance(action, Action):
                return action
            observation = await session.step(action, context.use())
            if observation is None or observation.end == "completed":
                return Ending("completed")
            if observation.end == "truncated":
                return Ending("truncated", "environment")
            if limit := session.reached_limit(len(session.actions)):
                return Ending("truncated", limit)
            context.append(observation, session.calls)

    return await session.run(episode)
