"""One episode of one environment, from its reset to its teardown."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

import gymnasium
import msgspec
from msgspec import Struct
from msgspec.structs import replace
from numpy.random import PCG64

from rollgym.concurrency import deadlines
from rollgym.concurrency.cancelling import run_with_cleanup
from rollgym.concurrency.deadlines import Deadline, Overdue
from rollgym.concurrency.stopwatch import Phase, Stopwatch
from rollgym.core.records import Action, BadReward, ContextUse, Finish, Markup, Observation, Reward, Turn
from rollgym.core.secrets.hiding import hide_known
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Message, Task, seed_for
from rollgym.core.thoughts import THINK_TAGS, ThoughtMarkers
from rollgym.envs.episode.forfeits import Forfeits
from rollgym.envs.mistakes import awaitable, check_observation, has_own_snapshot, keeps_own_state
from rollgym.errors import EpisodeFailed, InputError, TooLong, first_line
from rollgym.sandboxes.container import ContainerBroken
from rollgym.tools.episode_tools import EpisodeTools, SavedTools
from rollgym.tools.results import without_known_secrets
from rollgym.tools.tool import ToolEntry

log = logging.getLogger(__name__)
T = TypeVar("T")

#: Nothing cancels `aend`, so it needs a limit of its own.
TEARDOWN_SECONDS = 60.0
_UNKNOWN = ContextUse()
_PHASES: dict[str, Phase] = {"areset": "reset", "arestore": "reset", "astep": "tools", "agrade": "grade"}


class Binding(NamedTuple):
    """What an instance gets from its pool."""

    options: Any
    resources: Any
    limits: Limits
    tools: EpisodeTools
    forfeits: Forfeits
    context_use: ContextUse = _UNKNOWN
    #: Whether the episode's grade is its `forfeit`.
    forfeited: bool = False


class Playable(Protocol):
    """What pools and sessions need of an `Env`, whose own `reset` and `step` are built on them."""

    task: Task
    rollgym_binding: Binding
    forfeit_reward: ClassVar[float | None]

    @classmethod
    def tools_for(cls, options: Any) -> Sequence[ToolEntry]: ...
    @classmethod
    def defaults(cls, options: Any) -> Defaults: ...
    @classmethod
    def connect(cls, options: Any) -> AbstractAsyncContextManager[Any]: ...
    async def areset(self, task: Task, *, seed: int | None = None) -> Observation: ...
    async def arestore(self, task: Task, state: Any) -> None: ...
    async def astep(self, action: Action) -> Observation | None: ...
    async def agrade(self, actions: Sequence[Action]) -> Reward | float: ...
    async def aend(self) -> None: ...
    def snapshot(self) -> Any: ...
    def policy_parts(self, logged: str) -> list[str]: ...
    def answers_in_thought(self) -> bool: ...
    def close(self) -> None: ...


def forfeit(env: Playable, **notes: str) -> Reward:
    """The grade of an episode in which the model left nothing to grade."""
    env.rollgym_binding = env.rollgym_binding._replace(forfeited=True)
    return Reward(env.forfeit_reward or 0.0, notes=notes)


class NextTurn(NamedTuple):
    """The turn that the environment is waiting for."""

    turn: Turn
    #: How many turns came before it.
    number: int
    thinking: bool
    last: bool
    answers_in_thought: bool = False

    def action(self, text: str, finish: Finish, markers: ThoughtMarkers = THINK_TAGS) -> Action:
        return Action(
            text, finish=finish, thinking=self.thinking, last=self.last, markers=markers.unless_plain
        )


class SessionState(Struct, frozen=True, kw_only=True):
    """What a session needs to go on, in this process or in another."""

    #: The environment's snapshot.
    state: Any
    actions: tuple[Action, ...]
    turn: Turn
    thinking: bool
    #: The state of `np_random`, as JSON text, since it holds integers of 128 bits.
    random: str | None = None
    turn_rewards: tuple[float, ...]
    tools: SavedTools | None = None
    #: Those of a built-in, which its snapshot leaves out.
    call_counts: tuple[int, ...] = ()
    seconds: float = 0.0


class Session:
    """Calls an environment's hooks in their order, and checks what they return.

    Begins from `saved`, or else with a reset.

    The instance is seeded, and closed at the end, unless it is `reused`: Gymnasium's caller does both.
    Each hook has a time limit, unless the caller has one for the whole episode and says that it is `timed`.
    """

    def __init__(
        self,
        env: Playable,
        task: Task,
        *,
        seed: int,
        limits: Limits,
        saved: SessionState | None = None,
        reused: bool = False,
        timed: bool = False,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self._env, self._task, self._tools = env, task, env.rollgym_binding.tools
        self._gymnasium_env = cast(gymnasium.Env[str, str], env)
        self._seed = seed_for(task, seed)
        self._limits, self._saved, self._reused = limits, saved, reused
        self._hook_seconds = None if timed else deadlines.HOOK_SECONDS
        #: The turns so far, and what each was paid.
        self.actions: list[Action] = []
        self.turn_rewards: list[float] = []
        self._turn, self._thinking = Turn(), False
        self.stopwatch = stopwatch or Stopwatch()
        self._tools.time_with(self.stopwatch)
        self._started = self.stopwatch.now()
        #: How many tool calls the last step answered.
        self.calls = 0
        #: The environment's method that is running, and the task that runs the episode.
        self._method: str | None = None
        self._is_new_hook = False
        self.asyncio_task: asyncio.Task[Any] | None = None
        env.task = task

    async def run(self, body: Callable[[], Awaitable[T]]) -> T:
        """Await `body`, and then tear the episode down, however the body ended."""

        async def in_own_task() -> T:
            self.asyncio_task = asyncio.current_task()
            # One timer for all hooks, since one for each would cost a fiftieth of a turn's CPU.
            return await deadlines.unless_hung(
                body(), self._hook_seconds, lambda: str(self.activity), is_alive=self._has_moved_on
            )

        return await run_with_cleanup(in_own_task, self._end)

    @property
    def activity(self) -> str | None:
        """What the environment is doing, in words. None between its methods."""
        if self._method is None:
            return None
        tools = f", which runs {', '.join(self._tools.running)}" if self._tools.running else ""
        return f"{type(self._env).__name__}.{self._method}{tools}"

    def runs_in(self, task: asyncio.Task[Any]) -> bool:
        """Whether this task is running the environment's code. Calls made at once each have their own."""
        return self._method is not None and (task is self.asyncio_task or self._tools.runs_in(task))

    async def begin(self) -> Observation | None:
        """The prompt, or None for a saved episode, which has had its prompt."""
        self._seed_instance()
        if self._saved is not None:
            await self._restore(self._saved)
            self._tools.gained()
            return None
        prompt = await self._in("areset", self._env.areset(self._task, seed=self._seed))
        check_observation(self._env, "areset", prompt)
        self._tools.check_described()
        self._tools.gained()
        if prompt.reward or prompt.end:
            raise self._mistake("a prompt answers no turn, so it cannot have a `reward` or an `end`")
        self._turn = prompt.turn
        return prompt

    @property
    def next_turn(self) -> NextTurn:
        number = len(self.actions)
        last = self._limits.turns is not None and number + 1 >= self._limits.turns
        return NextTurn(self._turn, number, self._thinking, last, self._env.answers_in_thought())

    def reached_limit(self, turns: int) -> str | None:
        """The limit that forbids another turn after so many, if one does."""
        if self._limits.turns is not None and turns >= self._limits.turns:
            return "turns"
        if turns and self._limits.deadline is not None and self._seconds >= self._limits.deadline:
            return "deadline"
        return None

    @property
    def _seconds(self) -> float:
        """How long the episode has been played, less any pause, and any wait for a container or a resume."""
        played = self.stopwatch.now() - self._started - self._tools.containers.seconds_waited
        return played + (self._saved.seconds if self._saved else 0.0)

    async def step(self, action: Action, context_use: ContextUse = _UNKNOWN) -> Observation | None:
        """Have the environment answer a turn. None ends the episode."""
        self._env.rollgym_binding = self._env.rollgym_binding._replace(context_use=context_use)
        self.actions.append(action)
        calls_before = self._tools.calls
        try:
            observation = await self._in("astep", self._env.astep(action))
        except TooLong:
            observation = Observation("", end="truncated")
        if observation is not None:
            check_observation(self._env, "astep", observation)
            observation = _without_known_secrets(self._tools.announced_in(observation))
        self.turn_rewards.append(0.0 if observation is None else observation.reward)
        if observation is not None:
            self._turn = observation.turn
            self._thinking = _still_thinking(action, observation)
            self.calls = self._tools.calls - calls_before
            if not (self.calls or self._tools.listed):
                self.calls = _calls_by_hand(action)
        return observation

    async def grade(self, unfinished: Action | None = None) -> Reward:
        """Have the environment grade the episode.

        `unfinished` is a last turn that a limit cut, and which therefore had no step.
        """
        if unfinished:
            self.note_unpaid(unfinished)
        return await self._graded_by("agrade", self._env.agrade(tuple(self.actions)))

    def note_unpaid(self, action: Action) -> None:
        """Count a turn that has no step."""
        self.actions.append(action)
        self.turn_rewards.append(0.0)

    def save(self) -> SessionState | None:
        """The state to go on from. None if a snapshot would lack some of it, such as what a tool holds."""
        env, is_own = self._env, has_own_snapshot(self._env)
        # The library's snapshots know nothing of what a subclass has added.
        if not is_own and (keeps_own_state(env) or not self._tools.restorable):
            return None
        if self._tools.holds_state or (snapshot := env.snapshot()) is None:
            return None
        generator = self._gymnasium_env.np_random.bit_generator
        # An environment that sets another kind of generator must save it itself.
        random = json.dumps(generator.state) if isinstance(generator, PCG64) else None
        return SessionState(
            state=_through_json(snapshot),
            actions=tuple(self.actions),
            turn=self._turn,
            thinking=self._thinking,
            random=random,
            turn_rewards=tuple(self.turn_rewards),
            tools=self._tools.save(),
            seconds=self._seconds,
            call_counts=() if is_own else tuple(getattr(env, "call_counts", ())),
        )

    def _seed_instance(self) -> None:
        if not self._reused:
            gymnasium.Env.reset(self._gymnasium_env, seed=self._seed)

    def _mistake(self, what: str) -> InputError:
        return InputError(f"{type(self._env).__name__}, task {self._task.label}: {what}")

    async def _in(self, method: str, call: Awaitable[T]) -> T:
        self._method, self._is_new_hook = method, True
        if phase := _PHASES.get(method):
            self.stopwatch.begin(phase)
        try:
            return await awaitable(self._env, method, call)
        except BadReward as error:
            raise self._mistake(str(error)) from None
        finally:
            self._method = None
            if phase:
                self.stopwatch.end(phase)

    def _has_moved_on(self) -> bool:
        """Whether the time for a hook starts again. False while the same one runs as when last asked."""
        is_new, self._is_new_hook = self._is_new_hook, False
        return is_new or self._method is None or self._waits_on_others()

    def _waits_on_others(self) -> bool:
        """Whether the hook is waiting for something that has a time limit of its own."""
        return bool(self._tools.running) or self._tools.containers.waiting

    async def _graded_by(self, method: str, call: Awaitable[Reward | float]) -> Reward:
        env = self._env
        env.rollgym_binding = env.rollgym_binding._replace(forfeited=False)
        try:
            graded = await self._in(method, call)
            reward = graded if isinstance(graded, Reward) else Reward(graded)
        except TooLong as error:
            reward = forfeit(env, too_long=first_line(error))
        except ContainerBroken as error:
            reward = forfeit(env, container=first_line(error))
        except BadReward as error:
            raise self._mistake(str(error)) from None
        self._watch_forfeits(reward.value)
        return reward

    def _watch_forfeits(self, grade: float) -> None:
        env, binding = self._env, self._env.rollgym_binding
        if env.forfeit_reward is None:
            binding.forfeits.check(type(env).__name__, grade, forfeited=binding.forfeited)

    async def _restore(self, saved: SessionState) -> None:
        self.actions, self._turn, self._thinking = list(saved.actions), saved.turn, saved.thinking
        self.turn_rewards = list(saved.turn_rewards)
        self._tools.restore(saved.tools)
        if saved.call_counts:
            vars(self._env)["call_counts"] = saved.call_counts
        await self._in("arestore", self._env.arestore(self._task, _through_json(saved.state)))
        self._tools.check_restored(saved.tools)
        # Afterwards, since `arestore` may draw again what `areset` drew.
        if saved.random is not None:
            self._gymnasium_env.np_random.bit_generator.state = json.loads(saved.random)

    async def _end(self, failed: bool) -> None:
        with self.stopwatch.during("teardown"):
            await self._tear_down(failed)

    async def _tear_down(self, failed: bool) -> None:
        try:
            try:
                async with Deadline(TEARDOWN_SECONDS):
                    await self._in("aend", self._env.aend())
            finally:
                await self._tools.aclose()
                if not self._reused:
                    self._env.close()
        except Exception as error:
            # The first error is the cause. And an outage that comes after the grade takes nothing from it.
            if not (failed or isinstance(error, EpisodeFailed | Overdue)):
                raise
            log.warning("%s did not end task %s: %r", type(self._env).__name__, self._task.label, error)


def _without_known_secrets(observation: Observation) -> Observation:
    """An environment may call a service by hand, and quote its error."""
    text = observation.text
    if hide_known(text) is text:
        return observation
    return replace(observation, content=_hidden(observation.content))


def _hidden(content: Any) -> Any:
    match content:
        case str():
            return without_known_secrets(content)
        case tuple():
            return tuple(map(_hidden, content))
        case Message():
            return replace(content, content=_hidden(content.content))
    return replace(content, text=hide_known(content.text))


def _still_thinking(action: Action, observation: Observation) -> bool:
    """Messages end the turn, and an open thought with it. A tool's output between markup closes nothing."""
    markers = action.markers or THINK_TAGS
    if observation.messages or observation.restart or not markers.ends_inside(action.text, action.thinking):
        return False
    markup = [span.text for span in observation.spans if isinstance(span, Markup)]
    return not any(map(markers.closes, markup or [observation.text]))


def _calls_by_hand(action: Action) -> int:
    """An environment that lists no tools may still answer tags of its own. Each such turn is a call."""
    return int(action.finish == "tag" and not action.text.endswith(THINK_TAGS.closing))


def _through_json(state: Any) -> Any:
    """A private copy, just as another process would see it."""
    return msgspec.json.decode(msgspec.json.encode(state))
