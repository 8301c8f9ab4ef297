"""Plays a Gymnasium game in words, with the game's own rewards and endings."""

import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from numbers import Real
from typing import Any

from gymnasium.envs.registration import load_env_creator

from rollgym.core.records import Action, End, Observation, Reward, Turn
from rollgym.core.settings import Defaults, Limits
from rollgym.core.task import Message, Task
from rollgym.core.text import closing_body
from rollgym.envs.env import Env
from rollgym.envs.gymnasium import game
from rollgym.envs.gymnasium.actions import NumberedActions
from rollgym.envs.gymnasium.game import Game, Step
from rollgym.envs.gymnasium.manual import (
    GameOptions,
    Manual,
    Penalties,
    default_turns,
    find_game,
    write_manual,
)
from rollgym.errors import InputError, Unavailable
from rollgym.plugins import fingerprint, import_place, users_files

_TURN = Turn(stop=("</action>",))
_ILLEGAL = "That was no legal action, so the game has not moved."


class Gymnasium(Env[GameOptions, Manual]):
    """A task is a seed. Each turn is one step of the game, and is paid that step's reward.

    A turn that is illegal, or that an unfinished game never gets, is paid as the game's worst step.
    """

    observation_role = "user"
    _game: Game | None = None
    _seed: int | None
    _illegal: int
    _penalties: Penalties
    _ended: bool
    _moves: list[int | str]
    #: Of all that the game has shown and paid, to tell whether a replay came out the same.
    _checksum: int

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
        return Defaults(Limits(turns=default_turns(options)))

    @classmethod
    @asynccontextmanager
    async def connect(cls, options: GameOptions) -> AsyncIterator[Manual]:
        yield await write_manual(options)

    def depends_on(self) -> Mapping[str, Any]:
        maker = find_game(self.options).entry_point
        place = self.options.id.rpartition(":")[0]
        parts = [
            load_env_creator(maker) if isinstance(maker, str) else maker,
            *([import_place(place)] if place else []),
        ]
        return {**super().depends_on(), "game_code": fingerprint(users_files(parts))}

    async def areset(self, task: Task, *, seed: int | None = None) -> Observation:
        manual = self.resources
        self._seed, self._illegal = seed, 0
        self._penalties, self._ended = manual.penalties, False
        self._moves, self._checksum = [], 0
        self._game = Game(manual.name, manual.kwargs)
        first = self._noted(await self._game.reset(seed))
        parts = (
            f"You are playing {manual.name}. {manual.rules}".strip(),
            game.EXPLANATION if game.has_colours(first.screen) else "",
            self._shown(first),
            self._request,
        )
        return Observation("\n\n".join(filter(None, parts)), _TURN)

    async def astep(self, action: Action) -> Observation:
        written = closing_body(action.reply, "action")
        move = None if written is None else self.resources.actions.read(written)
        if move is None:
            self._illegal += 1
            reward = self.options.illegal_reward
            reminder = Message("user", self._reminder)
            return Observation((reminder,), _TURN, reward=self._penalties.step if reward is None else reward)
        step = await self._make_move(move)
        return Observation(
            (Message("user", self._shown(step)),), _TURN, reward=step.reward, end=_end_of(step)
        )

    async def agrade(self, actions: Sequence[Action]) -> Reward:
        """The turns have been paid already, so a game that has ended gets nothing more."""
        reward = 0.0 if self._ended else self._unplayed_reward()
        return Reward(reward, {"steps": len(self._moves), "illegal_actions": self._illegal})

    async def aend(self) -> None:
        game, self._game = self._game, None
        if game is not None:
            await game.close()

    def snapshot(self) -> Any:
        """A game cannot be saved as data, so it is restored by making the same moves again."""
        if not self.resources.repeatable:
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
                f"{self.resources.name} went differently for the same seed and moves, so the episode "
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
        actions = self.resources.actions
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
        step = self._noted(await self._game.step(move))
        self._ended = step.terminated or step.truncated
        if isinstance(step.reward, Real):  # the observation refuses any other
            self._penalties = self._penalties.including(float(step.reward), self._ended)
        return step

    def _noted(self, step: Step) -> Step:
        self._checksum = zlib.crc32(ascii((step.screen, str(step.reward))).encode(), self._checksum)
        return step

    def _shown(self, step: Step) -> str:
        screen = game.colours_as_words(step.screen).strip("\n")
        actions = self.resources.actions
        if step.action_mask is None or not isinstance(actions, NumberedActions):
            return screen
        return f"{screen}\n{actions.describe_mask(step.action_mask)}"

    def _unplayed_reward(self) -> float:
        """The least that playing on could have earned. A turn limit below the default is a cut as well."""
        turns = max(self.limits.turns or 0, self.resources.turns)
        left = max(0, turns - len(self._moves) - self._illegal)
        if self.options.unplayed_reward is not None:
            return left * self.options.unplayed_reward
        return left * self._penalties.step + self._penalties.ending


def _end_of(step: Step) -> End | None:
    """A game that is won or lost on its last allowed step has ended by itself."""
    if step.terminated:
        return "completed"
    return "truncated" if step.truncated else None
