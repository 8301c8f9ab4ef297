"""The loads of the scheduling benchmark, and a client that plays one and prints what it cost.

python benchmarks/cache_loads.py URL LOAD [CONCURRENCY]

It uses only documented names, so PYTHONPATH may name the checkout of an earlier release.
"""

import asyncio
import json
import random
import sys
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from rollgym import Engine, Env, Limits, Observation, Sampling, SGLangPolicy, Task, Turn

#: Each is one token after a space.
WORDS = "time year way day man thing life world hand part child eye place work week case point fact".split()  # noqa: SIM905


@dataclass(frozen=True)
class Load:
    #: How many turns each task takes. Each client has tasks of its own.
    turns: tuple[int, ...]
    group: int = 1
    clients: int = 1
    prompt_words: int = 60
    reply_tokens: int = 8
    result_words: int = 84
    #: The shortest and the longest time of a tool call. It is drawn evenly on a log scale.
    tool_seconds: tuple[float, float] | None = None
    max_turns: int | None = None


TIGHT = Load(turns=(8,) * 20)
VARIED = Load(turns=(6, 16, 2, 11, 3, 8, 14, 4), group=4, prompt_words=25, tool_seconds=(0.25, 4))
LOADS = {
    "tight": TIGHT,
    "varied": VARIED,
    "slower": replace(VARIED, tool_seconds=(0.5, 8)),
    "shared": replace(TIGHT, clients=2),
    "halves": replace(TIGHT, turns=(8,) * 10, clients=2),
    "fits": TIGHT,
}


def words(count, draws):
    return "".join(f" {word}" for word in draws.choices(WORDS, k=count))


def environment(load):
    begun = Counter()

    class Growing(Env):
        async def areset(self, task, *, seed=None):
            begun[task.id] += 1
            self.draws, self.left = random.Random(f"{task.id} {begun[task.id]}"), task.extra["turns"]
            return Observation(task.prompt, turn=Turn(max_tokens=load.reply_tokens))

        async def astep(self, action):
            self.left -= 1
            if not self.left:
                return None
            if load.tool_seconds:
                shortest, longest = load.tool_seconds
                await asyncio.sleep(shortest * (longest / shortest) ** self.draws.random())
            return Observation(words(load.result_words, self.draws), turn=Turn(max_tokens=load.reply_tokens))

        async def agrade(self, actions):
            return 1.0

    return Growing


def tasks_of(load, client):
    for number, turns in enumerate(load.turns):
        name = f"{client}-{number}"
        yield Task(id=name, prompt=words(load.prompt_words, random.Random(name)), extra={"turns": turns})


async def play(load, new_policy, **settings):
    """Returns the seconds that the load took, and its episodes."""
    settings = {"limits": Limits(turns=load.max_turns or max(load.turns))} | settings
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(Engine(new_policy(), environment(load), **settings))
            for _ in range(load.clients)
        ]

        async def client(number):
            return [episode async for episode in engines[number].stream(tasks_of(load, number), load.group)]

        now = asyncio.get_running_loop().time
        started = now()
        played = await asyncio.gather(*map(client, range(load.clients)))
        seconds = now() - started
    episodes = [episode for own in played for episode in own]
    assert [episode.status for episode in episodes] == ["completed"] * len(episodes)
    return seconds, episodes


async def main(url, name, concurrency=None):
    sampling = Sampling(extra={"ignore_eos": True})
    settings = {"sampling": sampling, "concurrency": concurrency and int(concurrency)}
    seconds, episodes = await play(LOADS[name], lambda: SGLangPolicy(url), **settings)
    replies = [part.meta for episode in episodes for part in episode.segments if part.origin == "policy"]
    prefilled = sum(reply["prompt_tokens"] - reply["cached_tokens"] for reply in replies)
    lengths = [len(episode.prompt_ids) + len(episode.response_ids) for episode in episodes]
    print(json.dumps({"seconds": seconds, "prefilled": prefilled, "lengths": [min(lengths), max(lengths)]}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
