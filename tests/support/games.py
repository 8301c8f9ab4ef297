"""An environment whose problem comes from its seed, and which shows that problem in its metrics."""

from rollgym import Env, Observation, Reward, Turn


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
