"""Finds out at start-up how a game is shown and played, or refuses it."""

import inspect
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import EnumType
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from msgspec import Struct

from rollgym.envs.gymnasium.actions import NumberedActions, TextActions
from rollgym.envs.gymnasium.game import Game
from rollgym.errors import InputError, first_line
from rollgym.plugins import import_place

log = logging.getLogger(__name__)
AnyEnv = gymnasium.Env[Any, Any]
_ACTIONS_HEADING = "## Action Space"
_STEPS_IF_UNLIMITED = 100
_STEPS = 1000
#: A slow game gets fewer steps.
_SECONDS = 3.0


class Penalties(NamedTuple):
    """The lowest reward of a step that did not end the game, and of one that did. Each is at most 0."""

    step: float = 0.0
    ending: float = 0.0

    def including(self, reward: float, ended: bool) -> "Penalties":
        if ended:
            return self._replace(ending=min(self.ending, reward))
        return self._replace(step=min(self.step, reward))


def find_penalties(game_steps: int, env: gymnasium.Env[Any, Any]) -> Penalties:
    """Play seeded random games of up to `game_steps` steps. Gymnasium's games declare no range of rewards."""
    penalties, deadline = Penalties(), time.monotonic() + _SECONDS
    env.action_space.seed(0)
    seeds, left = count(), 0
    for _ in range(_STEPS):
        if not left:
            env.reset(seed=next(seeds))
            left = game_steps
        try:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            penalties = penalties.including(float(reward), terminated or truncated)
            left = 0 if terminated or truncated else left - 1
        except Exception:  # a model may never make this move, and if it does, its episode reports the error
            left = 0
        if time.monotonic() > deadline:
            break
    return penalties


class GameOptions(Struct, frozen=True):
    """The options of the `gymnasium` environment."""

    #: A registered id. `package.module:ID` or `file.py:ID` first imports the code that registers it, which on
    #: Ray must be on every node.
    id: str = ""
    #: The arguments of `gymnasium.make`, such as `max_episode_steps`.
    kwargs: dict[str, Any] = {}
    #: What the model is told about the game. By default it is the first paragraph of the game's docstring, if
    #: that has an `## Action Space` section as Gymnasium's own games do. No other docstring is shown.
    rules: str | None = None
    #: Names for the discrete actions, in order. By default they come from the game's `get_action_meanings()`,
    #: its enum `actions`, or its docstring's `## Action Space` section.
    actions: tuple[str, ...] = ()
    #: What a turn with no legal action is paid. By default it is the game's worst step, or 0 if no step is
    #: charged.
    illegal_reward: float | None = None
    #: What an unfinished game is paid for each turn left. By default it is the game's worst step, and its
    #: worst ending is added once.
    unplayed_reward: float | None = None


@dataclass(frozen=True)
class Manual:
    name: str
    #: With the `render_mode` that shows the game as text, if its observation is not text.
    kwargs: dict[str, Any]
    rules: str
    actions: NumberedActions | TextActions
    #: Whether the seed and the actions decide an episode, so that it can be replayed.
    repeatable: bool
    #: The default limit on turns.
    turns: int
    penalties: Penalties


def find_game(options: GameOptions) -> EnvSpec:
    place, _, name = options.id.rpartition(":")
    if not name:
        raise InputError("name the game to play, as in --set id=FrozenLake-v1")
    if place:
        import_place(place)
    try:
        return gymnasium.spec(name)
    except gymnasium.error.Error as error:
        hint = "" if place else " If a module registers it, write id=package.module:ID or id=file.py:ID"
        raise InputError(f"Gymnasium has no game {name!r}: {error}{hint}") from None


def default_turns(options: GameOptions) -> int:
    """Twice the game's own limit, since an illegal action takes a turn and no step."""
    steps = options.kwargs.get("max_episode_steps") or find_game(options).max_episode_steps
    return 2 * (steps if isinstance(steps, int) and steps > 0 else _STEPS_IF_UNLIMITED)


async def write_manual(options: GameOptions) -> Manual:
    """Make the game and reset it, so that whatever is wrong shows before any episode."""
    spec = find_game(options)
    if options.kwargs.get("render_mode") not in (None, "ansi"):
        raise InputError('a model reads text, so `render_mode` is "ansi" or unset')
    turns = default_turns(options)
    game = Game(spec.id, options.kwargs)
    try:
        try:
            rules = await game.inspect(_own_rules)
        except (TypeError, ValueError, KeyError, ImportError, gymnasium.error.Error) as error:
            raise InputError(f"{spec.id} cannot be made with these kwargs: {first_line(error)}") from error
        actions = await game.inspect(partial(_actions_of, spec.id, options.actions))
        rendered = await game.inspect(partial(_needs_rendering, spec.id))
        penalties = Penalties()
        if options.illegal_reward is None or options.unplayed_reward is None:
            penalties = await game.inspect(partial(find_penalties, turns))
    finally:
        await game.close()
    kwargs = options.kwargs | {"render_mode": "ansi"} if rendered else options.kwargs
    repeatable = await _first_screen(spec.id, kwargs) == await _first_screen(spec.id, kwargs)
    if not repeatable:
        log.warning("%s starts differently for the same seed, so a group will not play one game", spec.id)
    rules = rules if options.rules is None else options.rules
    return Manual(spec.id, kwargs, rules, actions, repeatable and not spec.nondeterministic, turns, penalties)


async def _first_screen(name: str, kwargs: dict[str, Any]) -> str:
    game = Game(name, kwargs)
    try:
        return (await game.reset(0)).screen
    finally:
        await game.close()


def _needs_rendering(name: str, env: AnyEnv) -> bool:
    observation, _ = env.reset(seed=0)
    if isinstance(observation, str):
        return False
    if "ansi" in env.metadata.get("render_modes", ()):
        return True
    raise InputError(
        f"{name} cannot be shown as text: its observation is a {type(env.observation_space).__name__}, "
        'and it has no "ansi" rendering. Register it with a wrapper that describes the observation in words'
    )


def _actions_of(name: str, given: Sequence[str], env: AnyEnv) -> NumberedActions | TextActions:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        return NumberedActions(space, given or _own_names(env, space))
    if not (isinstance(space, spaces.Text) or isinstance(space.sample(), str)):
        raise InputError(
            f"{name} cannot be played in words: its action is a {type(space).__name__}, "
            "and only Discrete and text actions will do"
        )
    if given:
        raise InputError(f"`actions` names discrete actions, but {name} takes text")
    return TextActions(space)


def _own_names(env: AnyEnv, space: "spaces.Discrete[Any]") -> list[str]:
    """Gymnasium has no standard for them. These are the habits of Atari, of MiniGrid and of its own games."""
    game: Any = env.unwrapped
    if game.action_space != space:  # a wrapper has changed what the numbers mean
        return []
    if hasattr(game, "get_action_meanings"):
        named = list(enumerate(map(str, game.get_action_meanings()), int(space.start)))
    elif isinstance(getattr(game, "actions", None), EnumType):
        named = [(action.value, action.name) for action in game.actions]
    else:
        section = _documentation(env).partition(_ACTIONS_HEADING)[2].partition("\n#")[0]
        named = [(int(n), name) for n, name in re.findall(r"^\s*- (\d+): (.*\S)", section, re.M)]
    complete = [number for number, _ in named] == list(range(space.start, space.start + space.n))
    return [name for _, name in named] if complete else []


def _own_rules(env: AnyEnv) -> str:
    return " ".join(_documentation(env).partition("\n\n")[0].partition("##")[0].split())


def _documentation(env: AnyEnv) -> str:
    """A docstring in Gymnasium's layout. Any other is written for programmers, and may give secrets away."""
    text = inspect.cleandoc(type(env.unwrapped).__doc__ or "")
    return text if _ACTIONS_HEADING in text else ""
