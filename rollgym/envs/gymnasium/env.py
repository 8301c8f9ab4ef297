"""Plays a Gymnasium game in words, with the game's own rewards and endings."""

import logging
import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rollgym.core.records import Action, Defaults, End, Limits, Observation, Reward, Turn
from rollgym.core.tags import closing_body
from rollgym.core.task import Message, Task
from rollgym.envs.env import Env
from rollgym.envs.gymnasium import colours
from rollgym.envs.gymnasium.actions import NumberedActions
from rollgym.envs.gymnasium.game import Game, Step
from rollgym.envs.gymnasium.manual import GameOptions, Manual, find_game, write_manual
from rollgym.errors import InputError, Unavailable

log = logging.getLogger(__name__)
_TURN = Turn(stop=("</action>",))
_ILLEGAL = "That was no legal action, so the game has not moved."
_STEPS_IF_UNLIMITED = 100


@dataclass
class Shared:
    manual: Manual
    warned_of_penalties: bool = False


class Gymnasium(Env[GameOptions, Shared]):
    """A task is a seed. Each turn is one step of the game, and is paid that step's reward."""

    observation_role = "user"
    _game: Game | None = None

    @classmethod
    def generate_task(cls, seed: int, options: GameOptions) -> Task:
        name = find_game(options).id
        return Task(id=str(seed), source=name, prompt=f"Play {name}.")

    @classmethod
    def task_from_row(cls, row: Mapping[str, Any], index: int) -> Task:
        raise InputError(
            f"a game's row needs a `seed`; this one has {', '.join(map(str, row)) or 'no fields'}"
        )

    @classmethod
    def defaults(cls, options: GameOptions) -> Defaults:
        """Twice the game's own limit, since an illegal action takes a turn and no step."""
        steps = options.kwargs.get("max_episode_steps") or find_game(options).max_episode_steps
        if not (isinstance(steps, int) and steps > 0):
            steps = _STEPS_IF_UNLIMITED
        return Defaults(Limits(turns=2 * steps))

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: GameOptions) -> AsyncIterator[Shared]:
        yield Shared(await write_manual(options))

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        manual = self.resources.manual
        self._seed, self._illegal = seed, 0
        self._moves: list[int | str] = []
        #: Of all that the game has shown and paid, to tell whether a replay came out the same.
        self._checksum = 0
        self._game = Game(manual.name, manual.kwargs)
        first = self._noted(await self._game.reset(seed))
        parts = (
            f"You are playing {manual.name}. {manual.rules}".strip(),
            colours.EXPLANATION if colours.has_colours(first.screen) else "",
            self._shown(first),
            self._request,
        )
        return Observation("\n\n".join(filter(None, parts)), _TURN)

    async def astep(self, action: Action) -> Observation:
        written = closing_body(action.reply, "action")
        move = None if written is None else self.resources.manual.actions.read(written)
        if move is None:
            self._illegal += 1
            reminder = Message("user", self._reminder)
            return Observation((reminder,), _TURN, reward=self.options.illegal_reward or 0.0)
        step = await self._make_move(move)
        observation = Observation(
            (Message("user", self._shown(step)),), _TURN, reward=step.reward, end=_end_of(step)
        )
        if observation.reward < 0 and self.options.illegal_reward is None:
            self._warn_of_penalties()
        return observation

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        """The turns have been paid already."""
        return Reward(0.0, {"steps": len(self._moves), "illegal_actions": self._illegal})

    async def aend(self) -> None:
        game, self._game = self._game, None
        if game is not None:
            await game.close()

    def snapshot(self) -> Any:
        """A game cannot be saved as data, so it is restored by making the same moves again."""
        if not self.resources.manual.repeatable:
            return None
        return {
            "seed": self._seed,
            "moves": self._moves,
            "illegal": self._illegal,
            "checksum": self._checksum,
        }

    async def arestore(self, task: Task, state: Any) -> None:
        await self.areset(task, seed=state["seed"])
        for move in state["moves"]:
            if _end_of(await self._make_move(move)):
                break
        if self._checksum != state["checksum"]:
            raise Unavailable(
                f"{self.resources.manual.name} went differently for the same seed and moves, so the episode "
                "cannot go on. Register it with nondeterministic=True, and such episodes start over"
            )
        self._illegal = state["illegal"]

    def policy_parts(self, logged: str) -> list[str]:
        """The reminder's example must not be taken for a move."""
        return [logged.replace(self._reminder, "")]

    def junk(self, task: Task) -> dict[str, str | list[str]]:
        """Turns that hold no action. Whether a poor move deserves a reward is for the game to say."""
        return {"nothing": "", "no tag": ["0"], "an unclosed tag": ["<action>0"]}

    @property
    def _request(self) -> str:
        actions = self.resources.manual.actions
        example = f"<action>{actions.example}</action>"
        return (
            f"{actions.describe()}\n\nChoose one action, and end your reply with it in this form: {example}"
        )

    @property
    def _reminder(self) -> str:
        return f"{_ILLEGAL} {self._request}"

    async def _make_move(self, move: int | str) -> Step:
        assert self._game is not None
        self._moves.append(move)
        return self._noted(await self._game.step(move))

    def _noted(self, step: Step) -> Step:
        self._checksum = zlib.crc32(ascii((step.screen, str(step.reward))).encode(), self._checksum)
        return step

    def _shown(self, step: Step) -> str:
        screen = colours.colours_as_words(step.screen).strip("\n")
        actions = self.resources.manual.actions
        if step.action_mask is None or not isinstance(actions, NumberedActions):
            return screen
        return f"{screen}\n{actions.describe_mask(step.action_mask)}"

    def _warn_of_penalties(self) -> None:
        if not self.resources.warned_of_penalties:
            self.resources.warned_of_penalties = True
            log.warning(
                "%s charges for some steps, while an illegal action costs nothing. "
                "For training, set illegal_reward, or the model may learn not to play",
                self.resources.manual.name,
            )


def _end_of(step: Step) -> End | None:
    """A game that is won or lost on its last allowed step has ended by itself."""
    if step.terminated:
        return "completed"
    return "truncated" if step.truncated else None
