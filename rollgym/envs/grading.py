"""Takes a reward from an environment, and lets no NaN through."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rollgym.core.records import Action, NotANumber, Reward
from rollgym.errors import InputError

if TYPE_CHECKING:
    from rollgym.envs.env import Env


async def grade(env: "Env", actions: Sequence[Action]) -> Reward:
    try:
        reward = await env.agrade(tuple(actions))
        return reward if isinstance(reward, Reward) else Reward(reward)
    except NotANumber as error:
        raise InputError(f"{type(env).__name__}, task {env.task.label}: {error}") from None
