"""Trains a small recommender with GRPO on beams of 32 distinct items, on a CPU.

    python examples/recsys/train.py Beauty.index.json Beauty.inter.json out/recsys

Each seed's supervised model is trained further on users' last item but one: by GRPO with each reward in
`--rewards`, and as a control by supervised learning on the same tasks. Every model then ranks users' last
items. Some users are set aside for choosing settings, and `--validate` ranks theirs.
"""

import argparse
import asyncio
import json
import random
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import compress
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from batched import Ranker, item_logprobs
from supervised import T, descend, load_supervised, one_quiet_thread, recsys, supervise

from rollgym import Engine, Task, TransformersPolicy

GROUP, PROMPTS, VALIDATION_USERS = 32, 128, 8000
START, CONTROL = "start", "supervised"
METRICS = ("recall@10", "ndcg@10")
# Under these rewards, a group without a target is flat.
HIT_REWARDS = ("exact", "rank_aware")


class Example(NamedTuple):
    task: Task
    prompt: list[int]
    target: list[int]


async def examples_of(spec, tasks, tokenizer):
    """The tasks with their prompts and targets, as the environment spells them."""
    prompts, targets = [], []
    async with spec.open() as pool:
        env = pool.new()
        for task in tasks:
            prompts.append((await env.areset(task)).text)
            targets.append(env.references(task)[0].partition("</think>")[2])
    return list(map(Example, tasks, tokenizer(prompts).input_ids, tokenizer(targets).input_ids))


async def new_ranker(options, model, tokenizer):
    async with recsys(options, constrained=True).open() as pool:
        [(markers, table)] = pool.new().choices().values()
    return Ranker(model, np.array(tokenizer.convert_tokens_to_ids(markers))[table].tolist())


def ranks_of(ranker, examples, width):
    return ranker.ranks([one.prompt for one in examples], [one.target for one in examples], width)


async def steps(options, model, tokenizer, seed, rate):
    """Yields each step's examples, and the optimizer. The rate falls linearly to 0."""
    spec = recsys(options, split="validation")
    tasks = random.Random(seed).sample(list(spec.read_tasks(options.sequences)), options.steps * PROMPTS)
    examples = await examples_of(spec, tasks, tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    for step in range(options.steps):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / options.steps)
        yield examples[step * PROMPTS : (step + 1) * PROMPTS], optimizer


async def grpo(options, model, tokenizer, seed, reward, ranker):
    """One update for each step, so there is no ratio to clip. Returns the share of flat groups."""
    spec, useful = recsys(options, group=GROUP, reward=reward), 0
    async with Engine(TransformersPolicy(model), spec, tokenizer=tokenizer, seed=seed) as engine:
        async for batch, optimizer in steps(options, model, tokenizer, seed, options.rate):
            if reward in HIT_REWARDS:  # only to save time: the update is the same without it
                batch = list(compress(batch, ranks_of(ranker, batch, GROUP).isfinite()))
            played = await asyncio.gather(*(engine.group(example.task, GROUP) for example in batch))
            groups = [group for group in played if len({episode.reward for episode in group}) > 1]
            if not groups:
                continue
            useful += len(groups)
            rewards = torch.tensor([[episode.reward for episode in group] for group in groups])
            advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
            items = torch.tensor([[episode.response_ids for episode in group] for group in groups])
            logprobs = item_logprobs(model, [group[0].prompt_ids for group in groups], items)
            descend(optimizer, -(advantages * logprobs).sum() / (GROUP * PROMPTS))
    return 1 - useful / (options.steps * PROMPTS)


async def control(options, model, tokenizer, seed):
    """Supervised learning on GRPO's tasks, in the same steps."""
    async for batch, optimizer in steps(options, model, tokenizer, seed, options.control_rate):
        targets = torch.tensor([[example.target] for example in batch])
        descend(optimizer, -item_logprobs(model, [example.prompt for example in batch], targets).mean())


async def evaluate(options, ranker, tokenizer):
    """Each metric for each user, in an order that is the same for every model."""
    spec = recsys(options)
    tasks = list(spec.read_tasks(options.sequences))
    random.Random(0).shuffle(tasks)
    tasks = tasks[:VALIDATION_USERS] if options.validate else tasks[VALIDATION_USERS:]
    ranks = ranks_of(ranker, await examples_of(spec, tasks[: options.ranked], tokenizer), 10)
    return {"recall@10": ranks.isfinite().int().tolist(), "ndcg@10": (1 / (ranks + 1).log2()).tolist()}


async def train_and_evaluate(options, seed, training):
    model, tokenizer = load_supervised(options, seed)
    ranker, flat = await new_ranker(options, model, tokenizer), None
    if training == CONTROL:
        await control(options, model, tokenizer, seed)
    elif training != START:
        flat = await grpo(options, model, tokenizer, seed, training, ranker)
    return flat, await evaluate(options, ranker, tokenizer)


def trial(options, seed, training):
    started = time.process_time()
    flat, by_user = asyncio.run(train_and_evaluate(options, seed, training))
    seconds = round(time.process_time() - started)
    result = {"seed": seed, "training": training, "flat": flat, "cpu_seconds": seconds}
    print(json.dumps(result | {name: np.mean(by_user[name]) for name in METRICS}), flush=True)
    return result | by_user


def print_tables(results):
    """In percent. A difference has two 95% intervals: over the paired users, and over the seeds."""

    def scores(training, name):
        return 100 * np.array([result[name] for result in results if result["training"] == training])

    def difference(training, baseline, name):
        gains = scores(training, name) - scores(baseline, name)
        seeds, users = gains.shape
        over_users = 1.96 * gains.mean(0).std(ddof=1) / users**0.5
        over_seeds = T.get(seeds, 2) * gains.mean(1).std(ddof=1) / seeds**0.5 if seeds > 1 else np.nan
        return f"{gains.mean():+.2f} ± {over_users:.2f} (± {over_seeds:.2f})"

    trainings = list(dict.fromkeys(result["training"] for result in results))
    print("| Training |", " | ".join(METRICS), "|")
    for training in trainings:
        print(f"| {training} |", " | ".join(f"{scores(training, name).mean():.2f}" for name in METRICS), "|")
    print("\n| Difference |", " | ".join(METRICS), "|")
    for at, training in enumerate(trainings):
        for baseline in trainings[:at]:
            cells = (difference(training, baseline, name) for name in METRICS)
            print(f"| {training} - {baseline} |", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("catalog", "sequences", "out"):
        parser.add_argument(name, type=Path)
    for name, default in {"seeds": 3, "epochs": 4, "steps": 64, "ranked": 6000, "workers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=2e-4)
    parser.add_argument("--control-rate", type=float, default=8e-4)
    parser.add_argument("--rewards", nargs="+", default=["rank_aware"])
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.workers, get_context("spawn"), one_quiet_thread) as pool:
        starts = [pool.submit(supervise, options, seed) for seed in range(options.seeds)]
        trials = []
        for seed, start in enumerate(starts):
            start.result()
            trials += [pool.submit(trial, options, seed, name) for name in (START, CONTROL, *options.rewards)]
        results = []
        for finished in trials:
            results.append(finished.result())
            (options.out / "results.json").write_text(json.dumps(results))
    print_tables(results)


if __name__ == "__main__":
    main()
