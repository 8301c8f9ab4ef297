"""An environment in which the policy says how its episode is to go."""

import aiohttp

from rollgym import AgentEnv, Env, Message, Observation, Refused, Reward, Unavailable

OUTAGE = "the judge at 127.0.0.1:9 did not answer"


class Told(Env):
    """A number is the reward. `down`, `refused` and `bug` raise, and `masked` is for `mask_if_told`.

    `1+2+4` pays two turns, and then a grade of 4. `1/3` is a reward of 1 after three sequences.
    """

    metric = "told"
    again = "From the top"

    async def areset(self, task, *, seed=None):
        self.turns = 0
        return Observation(task.prompt)

    async def astep(self, action):
        self.turns += 1
        if action.text == "down":
            raise Unavailable(OUTAGE)
        if action.text == "refused":
            raise Refused("the quota is spent")
        if action.text == "bug":
            raise KeyError("a bug")
        if self.turns < len(paid := action.text.split("+")):
            return Observation(" Again. ", reward=float(paid[self.turns - 1]))
        if self.turns < int(action.text.partition("/")[2] or 1):
            return Observation([Message("user", f"{self.again}, {self.turns}.")], restart=True)
        return None

    async def agrade(self, actions):
        word = actions[-1].text
        reward = 9.0 if word == "masked" else float(word.split("+")[-1].partition("/")[0])
        return Reward(reward, {self.metric: reward})


class Other(Told):
    metric = "other"


class Accurate(Told):
    metric = "acc"


class Restarting(Told):
    @classmethod
    def may_restart(cls, options):
        return True


def mask_if_told(episode):
    return None if episode.text.startswith("masked") else episode.reward


class Agent(AgentEnv):
    """Goes on from its first reply, and then starts afresh, which makes a second sequence."""

    async def solve(self, task, endpoint):
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {endpoint.key}"}) as http:

            async def ask(*messages):
                body = {"model": "policy", "messages": messages}
                async with http.post(f"{endpoint.url}/chat/completions", json=body) as reply:
                    return (await reply.json())["choices"][0]["message"]

            question = {"role": "user", "content": task.prompt[0].content}
            first = await ask(question)
            await ask(question, first, {"role": "user", "content": "Sure?"})
            last = await ask({"role": "user", "content": "Once more."})
        return float(last["content"])
