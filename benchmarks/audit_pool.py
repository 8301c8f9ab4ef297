"""Samples the episodes that benchmarks/audit.py damages: two turns of chat about an everyday subject."""

import asyncio
import itertools
import random

from rollgym import Engine, Env, Message, Observation, Run, Sampling, Task, TransformersPolicy, Turn

REQUESTS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "List five facts about {}.",
    "Write a Python function that has to do with {}.",
    "Make up a word problem about {}, and solve it.",
)
SUBJECTS = (
    *("tides", "bread", "chess", "volcanoes", "bicycles", "taxes"),
    *("bees", "glass", "railways", "sleep", "maps", "jazz"),
)
TURN = Turn(max_tokens=50)


class Chat(Env):
    async def areset(self, task, *, seed=None):
        self.asked_again = False
        return Observation([Message(role="user", content=task.prompt)], TURN)

    async def astep(self, action):
        if self.asked_again:
            return None
        self.asked_again = True
        return Observation([Message(role="user", content="Now give me an example.")], TURN)

    async def agrade(self, actions):
        return 0.0


def sample_pool(folder, model, *, episodes, temperature, seed, precision, device):
    """Play a run into `folder` with the `hf:` policy. A folder that is already complete is kept."""
    prompts = [request.format(subject) for request, subject in itertools.product(REQUESTS, SUBJECTS)]
    chosen = random.Random(seed).choices(prompts, k=episodes)
    tasks = [Task(id=number, prompt=prompt) for number, prompt in enumerate(chosen)]
    engine = Engine(
        TransformersPolicy(model, dtype=precision, device=device),
        Chat,
        sampling=Sampling(temperature=temperature),
        seed=seed,
    )
    asyncio.run(Run.play(engine, tasks, folder))
