"""Environments and rows with which a test decides what each episode of a group comes to."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from rollgym import AgentEnv, Env, Observation, Reward, Turn, Unavailable
from tests.support.agents import post

_TURN = Turn(max_tokens=4)


class Scripted(Env):
    """Three turns. The task's answer lists what becomes of a group's episodes, in the order they begin.

    An entry is a reward, `fail` or `mask`. With a `*` after it, each turn has a sequence of its own.
    """

    #: How many episodes have begun, for each seed. A group shares its seed.
    begun: ClassVar = Counter()

    @dataclass
    class Options:
        restarts: bool = False

    @classmethod
    def may_restart(cls, options):
        return options.restarts

    async def areset(self, task, *, seed=None):
        fates = task.answer.split()
        self.fate, self.turns = fates[self.begun[seed] % len(fates)], 0
        self.begun[seed] += 1
        return Observation(task.prompt, _TURN)

    async def astep(self, action):
        if self.fate == "fail":
            raise Unavailable("the judge is out")
        self.turns += 1
        if self.turns == 3:
            return None
        if self.fate.endswith("*"):
            return Observation(f"Part {self.turns + 1}.", _TURN, restart=True)
        return Observation(" [go on] ", _TURN)

    async def agrade(self, actions):
        fate = self.fate.rstrip("*")
        return Reward(7, {"to_mask": 1}) if fate == "mask" else Reward(float(fate), {"to_mask": 0})

    def snapshot(self):
        return [self.fate, self.turns]

    async def arestore(self, task, state):
        self.fate, self.turns = state


class Forking(AgentEnv):
    """Makes two requests. Half of a group's agents start afresh for the second, and they earn 1."""

    async def solve(self, task, endpoint):
        game = self.np_random.integers(2**62)  # the same for a group
        Scripted.begun[game] += 1
        forks = Scripted.begun[game] % 2

        async def reply_to(*messages):
            reply = await post(endpoint, {"messages": messages, "max_tokens": 4})
            return reply["choices"][0]["message"]

        first, second = (
            {"role": "user", "content": text} for text in (Observation(task.prompt).text, "Go on.")
        )
        answer = await reply_to(first)
        await (reply_to(second) if forks else reply_to(first, answer, second))
        return forks


class Duel(AgentEnv):
    """A group's four games pay white 1, 1, 0 and 0, and black 0, 0, 1 and 3.

    A greeting comes first. In the last game black begins, and has two sequences.
    """

    RESULTS = ((1, 0), (1, 0), (0, 1), (0, 3))
    #: By role and reward. White's mean is 0.5 and its deviation 0.57735; black's are 1 and 1.41421.
    ADVANTAGES: ClassVar = {
        ("white", 1): 0.86603,
        ("white", 0): -0.86603,
        ("black", 0): -0.70711,
        ("black", 1): 0,
        ("black", 3): 1.41421,
    }

    async def solve(self, task, endpoint):
        game = self.np_random.integers(2**62)
        white, black = self.RESULTS[Scripted.begun[game] % 4]
        Scripted.begun[game] += 1
        for role in ("greeter", *(("black", "white", "black") if black == 3 else ("white", "black"))):
            messages = [{"role": "user", "content": f"{role} moves"}]
            await post(
                endpoint.role(role, trained=role != "greeter"), {"messages": messages, "max_tokens": 4}
            )
        return {"white": white, "black": black}


class Walkover(AgentEnv):
    """In one game of four the opponent loses before the policy has moved. It wins the others."""

    async def solve(self, task, endpoint):
        game = self.np_random.integers(2**62)
        Scripted.begun[game] += 1
        is_walkover = Scripted.begun[game] % 4 == 1
        for one in (endpoint.role("opponent", trained=False), endpoint)[: 2 - is_walkover]:
            await post(one, {"messages": [{"role": "user", "content": "Move."}], "max_tokens": 4})
        return {"policy": int(is_walkover)}


#: Of the rewards 9, 1, 2 and 2 under `by_rank`, whose mean is 0.5 and whose deviation is 0.40825.
RANKED_ADVANTAGES = [1.22474, -1.22474, 0, 0]


async def by_rank(episodes):
    """The share of the others that each beats, with half for a tie."""
    rewards = [episode.reward for episode in episodes]
    beaten = [sum((own > other) + (own == other) / 2 for other in rewards) - 0.5 for own in rewards]
    return [count / max(1, len(rewards) - 1) for count in beaten]


def mask_marked(episode):
    return None if episode.metrics["to_mask"] else episode.reward


def mix_routes(retriever):
    search = {
        "env": "search-r1",
        "options": {"retriever": str(retriever), "top_k": 1},
        "limits": {"turns": 2},
    }
    return {"nq": search, "taco": {"env": "code"}, "*math*": {"env": "math"}}


def mix_rows(numbers):
    """A row of each source for each number, in verl's format."""

    def row(source, question, truth):
        prompt = [{"role": "user", "content": question}]
        return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": truth}}

    for n in numbers:
        tests = json.dumps({"inputs": [""], "outputs": [f"{n}\n"]})
        yield row("nq", f"Which town is number {n}?", "Corvane")
        yield row("taco", f"Write a program that prints {n}.", tests)
        yield row("deepmath", f"What is {n} + 0?", str(n))
