"""Finds what a game charges, so that a turn which is not played can be charged no less."""

import time
from itertools import count
from typing import Any, NamedTuple

import gymnasium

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
