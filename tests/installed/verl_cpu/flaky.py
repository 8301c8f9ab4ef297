from itertools import count

from rollgym import Observation, SearchR1, Unavailable

_episodes = count(1)


class FlakySearch(SearchR1):
    """Fails every fifth episode of a worker."""

    async def agrade(self, actions):
        if next(_episodes) % 5 == 0:
            raise Unavailable("the retriever did not answer")
        return await super().agrade(actions)


class RestartingSearch(FlakySearch):
    """Begins again from the prompt after its first search, so that an episode may have two sequences."""

    @classmethod
    def may_restart(cls, options):
        return True

    async def areset(self, task, *, seed=None):
        self.prompt, self.restarted = await super().areset(task, seed=seed), False
        return self.prompt

    async def astep(self, action):
        observation = await super().astep(action)
        if observation is None or self.restarted:
            return observation
        self.restarted = True
        return Observation(self.prompt.messages, self.prompt.turn, restart=True)
