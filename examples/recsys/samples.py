"""Shows what GRPO learns from ordinary groups of 8 independent samples, on a CPU.

    python examples/recsys/samples.py Beauty.index.json Beauty.inter.json out/recsys

Every seed's supervised model goes on to four GRPO runs: exact or prefix reward, free or constrained.
"""

import argparse
import asyncio
import json
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from supervised import T, descend, load_supervised, one_quiet_thread, recsys, supervise, weighted_loss

from rollgym import Engine, TransformersPolicy

GROUP, PROMPTS = 8, 16
REWARDS = ("exact", "prefix_credit")


def engine_for(model, tokenizer, spec, seed):
    return Engine(TransformersPolicy(model, batch_size=GROUP * PROMPTS), spec, tokenizer=tokenizer, seed=seed)


async def grpo(options, model, tokenizer, seed, **settings):
    """On policy, one update for each step, so there is no ratio to clip."""
    spec = recsys(options, split="validation", **settings)
    tasks = list(spec.read_tasks(options.sequences))
    draws = random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.rate, weight_decay=0, fused=True)
    async with engine_for(model, tokenizer, spec, seed) as engine:
        for _ in range(options.steps):
            groups = await asyncio.gather(*(engine.group(t, GROUP) for t in draws.sample(tasks, PROMPTS)))
            sequences, weights = [], []
            for group in groups:
                rewards = np.array([episode.reward for episode in group])
                if rewards.min() < rewards.max():
                    for episode, advantage in zip(
                        group, (rewards - rewards.mean()) / rewards.std(), strict=True
                    ):
                        sequences.append(episode.prompt_ids + episode.response_ids)
                        weights.append([0] * len(episode.prompt) + [advantage * m for m in episode.loss_mask])
            if sequences:
                descend(optimizer, weighted_loss(model, sequences, weights) / (GROUP * PROMPTS))


async def evaluate(options, model, tokenizer, seed, constrained):
    held_out = list(recsys(options).read_tasks(options.sequences))
    random.Random(0).shuffle(held_out)

    async def play(spec, count, n):
        async with engine_for(model, tokenizer, spec, seed) as engine:
            return [e async for e in engine.stream(held_out[:count], n)]

    samples = await play(recsys(options, constrained=constrained), options.sampled, GROUP)
    beams = await play(recsys(options, beam=10, popularity=options.sequences), options.ranked, 1)
    found = {name: np.mean([e.metrics[name] for e in samples]) for name in (*REWARDS, "valid", "copied")}
    for name in REWARDS:
        groups = defaultdict(set)
        for episode in samples:
            groups[episode.task_id].add(episode.metrics[name])
        found[f"flat/{name}"] = np.mean([len(values) == 1 for values in groups.values()])
    recalls = [f"{system}item_recall@10" for system in ("", "popular/", "repeat/")]
    return found | {name: np.mean([e.metrics[name] for e in beams]) for name in recalls}


def trial(options, seed, constrained, reward):
    """With no reward, the supervised model as it is."""
    model, tokenizer = load_supervised(options, seed)
    if reward:
        asyncio.run(grpo(options, model, tokenizer, seed, constrained=constrained, reward=reward))
    found = asyncio.run(evaluate(options, model, tokenizer, seed, constrained))
    result = {"seed": seed, "constrained": constrained, "reward": reward, **found}
    print(json.dumps(result), flush=True)
    return result


def print_table(results):
    def cell(rows, name):
        values = [100 * row[name] for row in rows]
        spread = T.get(len(values), 2) * np.std(values, ddof=1) / len(values) ** 0.5 if len(values) > 1 else 0
        return f"{np.mean(values):.2f} ± {spread:.2f}"

    names = ["flat/exact", "flat/prefix_credit", *REWARDS, "valid", "copied", "item_recall@10"]
    print("| Decoding | GRPO reward |", " | ".join(names), "|")
    for constrained, reward in product((False, True), (None, *REWARDS)):
        rows = [row for row in results if (row["constrained"], row["reward"]) == (constrained, reward)]
        cells = (cell(rows, name) for name in names)
        print(
            f"| {'constrained' if constrained else 'free'} | {reward or 'before'} |", " | ".join(cells), "|"
        )
    for system in ("popular", "repeat"):
        print(f"{system}: item_recall@10 {100 * results[0][f'{system}/item_recall@10']:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("catalog", "sequences", "out"):
        parser.add_argument(name, type=Path)
    counts = {"seeds": 3, "epochs": 4, "steps": 100, "sampled": 600, "ranked": 2000, "workers": 2}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=3e-4)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    seeds = range(options.seeds)
    with ProcessPoolExecutor(options.workers, get_context("spawn"), one_quiet_thread) as pool:
        trials = []
        for seed, supervised in enumerate([pool.submit(supervise, options, seed) for seed in seeds]):
            supervised.result()
            trials += [
                pool.submit(trial, options, seed, *kind) for kind in product((False, True), (None, *REWARDS))
            ]
        results = [finished.result() for finished in trials]
    (options.out / "samples.json").write_text(json.dumps(results, indent=2))
    print_table(results)


if __name__ == "__main__":
    main()
