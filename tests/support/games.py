"""Environments whose problem comes from a seed, and which show that seed in their metrics."""

import numpy as np

from rollgym import Env, Observation, Reward, Task, Turn


class Secret(Env):
    async def areset(self, task, *, seed=None):
        self.seed, self.secret = seed, int(self.np_random.integers(10**9))
        return Observation("Guess.", Turn(max_tokens=2))

    async def astep(self, action):
        return None

    async def agrade(self, actions):
        return Reward(0, {"seed": self.seed, "secret": self.secret})


def game_of(metrics):
    return metrics["seed"], metrics["secret"]


class Dice(Env):
    """A generated task of three turns. Each is paid a throw of `np_random`. The grade is the answer."""

    @classmethod
    def generate_task(cls, seed, options):
        return Task(id=seed, prompt=f"Table {seed}.", answer=100 * seed)

    async def areset(self, task, *, seed=None):
        self.seed, self.throws = seed, 0
        return Observation(task.prompt, Turn(stop="</go>", max_tokens=12))

    async def astep(self, action):
        self.throws += 1
        return Observation(
            " Again. ",
            Turn(stop="</go>", max_tokens=12),
            reward=self.np_random.integers(1, 7),
            end="completed" if self.throws == 3 else None,
        )

    async def agrade(self, actions):
        return Reward(self.task.answer, {"seed": self.seed})

    def snapshot(self):
        return [self.seed, self.throws]

    async def arestore(self, task, state):
        self.seed, self.throws = state


def throws_of(seed):
    random = np.random.default_rng(seed)
    return [float(random.integers(1, 7)) for _ in range(3)]
