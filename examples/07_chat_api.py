"""Evaluates a model behind any OpenAI-compatible chat API. The key comes from ROLLGYM_API_KEY.

    python examples/07_chat_api.py http://127.0.0.1:30000/v1 [MODEL]

Such episodes hold text and no token ids, so they serve for evaluation and not for training.
"""

import asyncio
import sys
from importlib.resources import files

import rollgym
from rollgym import ChatModel, Engine, Limits, Sampling, make_env

DATA = files(rollgym) / "cli/demo_data"


async def main(url: str, model: str | None = None) -> None:
    env = make_env("search-r1", retriever=DATA / "corpus.jsonl", examples=3)
    [task] = env.read_tasks(DATA / "questions.jsonl", limit=1)
    limits = Limits(turns=3, turn_tokens=64)
    async with Engine(ChatModel(url, model), env, limits=limits, sampling=Sampling(temperature=0)) as engine:
        episode = await engine.run(task)
    for segment in episode.segments:
        print(segment.text, end=" ")
    print("\nreward:", episode.reward)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
