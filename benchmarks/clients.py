"""The clients that the engine benchmark compares. Each runs in a process of its own and prints its cost.

The clock starts once a client has loaded its tokenizer and is about to send its first request.
"""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.stand_in import TURNS, load_tokenizer
from rollgym.envs.search_r1.prompt import INSTRUCTIONS

GROUP = 8
SAMPLING = {"max_new_tokens": 512, "stop": ["</search>", "</answer>"], "no_stop_trim": True}
QUERY = {"queries": ["it"], "topk": 3, "return_scores": True}


def question(episode):
    return f"What does section {episode // GROUP} of the manual say?"


def information(found):
    parts = (hit["document"]["contents"].partition("\n") for hit in found["result"][0])
    listing = "\n".join(f"Doc {n}(Title: {title}) {text}" for n, (title, _, text) in enumerate(parts, 1))
    return f"\n\n<information>{listing}</information>\n\n"


async def play_all(episode, options, start):
    numbers = iter(range(options.episodes))

    async def worker():
        for number in numbers:
            await episode(f"{INSTRUCTIONS}\n\nQuestion: {question(number)}")

    start()
    await asyncio.gather(*(worker() for _ in range(options.concurrency)))


async def plain_httpx(options, start):
    """The usual way: resend the text each turn, and tokenise the pieces for the trainer."""
    import httpx

    tokenizer = load_tokenizer()
    limits = httpx.Limits(max_connections=options.concurrency)
    async with httpx.AsyncClient(
        base_url=options.url, limits=limits, timeout=None, trust_env=False
    ) as client:

        async def episode(text):
            ids = tokenizer.encode(text).ids
            for turn in range(options.turns):
                body = {"text": text, "sampling_params": SAMPLING, "return_logprob": True}
                reply = (await client.post("/generate", json=body)).json()
                text += reply["text"]
                ids += reply["output_ids"]
                if turn < options.turns - 1:
                    seen = information((await client.post("/retrieve", json=QUERY)).json())
                    text += seen
                    ids += tokenizer.encode(seen).ids

        await play_all(episode, options, start)


async def bare_aiohttp(options, start):
    """The floor: post ids and tokenise observations, with no checks, reward or record."""
    import aiohttp

    tokenizer = load_tokenizer()
    async with aiohttp.ClientSession(options.url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def post(path, body):
            async with session.post(path, json=body) as response:
                return await response.json()

        async def episode(text):
            ids = tokenizer.encode(text).ids
            for turn in range(options.turns):
                body = {"input_ids": ids, "sampling_params": SAMPLING, "return_logprob": True}
                ids += (await post("/generate", body))["output_ids"]
                if turn < options.turns - 1:
                    ids += tokenizer.encode(information(await post("/retrieve", QUERY))).ids

        await play_all(episode, options, start)


async def rollgym(options, start):
    """What `rollgym run` does, from reading the task file to writing the run folder."""
    from rollgym import Engine, Limits, make_env
    from rollgym.runs.runner import run_to_folder

    def progress(summary, total):
        if not summary.episodes:
            start()

    spec = make_env("search-r1", retriever=options.url)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "tasks.jsonl")
        with path.open("w") as file:
            for number in range(0, options.episodes, GROUP):
                print(json.dumps({"question": question(number), "answer": "a tuple"}), file=file)
        # Search-R1's own limits suit the short episodes.
        limits = Limits(turns=options.turns, observation_tokens=1000) if options.turns > TURNS else None
        engine = Engine(options.url, spec, limits=limits, concurrency=options.concurrency)
        summary = await run_to_folder(engine, spec.read_tasks(path), GROUP, Path(scratch, "run"), progress)
    result = summary.to_dict()
    assert result["completed"] == options.episodes and result["per_episode"]["turns"] == options.turns, result
    return result["per_episode"]["observation_tokens"] / (options.turns - 1)


def main():
    clients = {client.__name__: client for client in (plain_httpx, bare_aiohttp, rollgym)}
    parser = argparse.ArgumentParser()
    parser.add_argument("client", choices=clients)
    parser.add_argument("url")
    parser.add_argument("episodes", type=int)
    parser.add_argument("concurrency", type=int)
    parser.add_argument("turns", type=int, nargs="?", default=TURNS)
    options = parser.parse_args()
    began = []

    def start():
        began[:] = time.process_time(), time.perf_counter()

    run = asyncio.run
    if options.client == "rollgym":
        from rollgym.runs.runner import run_on_fast_loop as run
    observation_tokens = run(clients[options.client](options, start))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cost = {
        "cpu_ms": 1e3 * (time.process_time() - began[0]) / (options.episodes * options.turns),
        "seconds": time.perf_counter() - began[1],
        "peak_mb": peak / (2**20 if sys.platform == "darwin" else 2**10),
        "observation_tokens": observation_tokens,
    }
    print(json.dumps(cost))


if __name__ == "__main__":
    main()
