"""Trains a small transformer to recommend, supervised and then with GRPO, on a CPU.

    python examples/recsys/train.py Beauty.index.json Beauty.inter.json out/recsys

Each user's last item is held out. GRPO's tasks are the items before those, and supervised training
sees the rest. Every seed goes on to four GRPO runs: exact or prefix reward, free or constrained.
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
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast, logging

from rollgym import Engine, TransformersPolicy, add_sid_tokens, make_env

HISTORY, GROUP, PROMPTS = 10, 8, 16
REWARDS = ("exact", "prefix_credit")
# Student's t at 95%, by the number of seeds.
T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}


def recsys(options, **more):
    files = {"catalog": options.catalog, "popularity": options.sequences}
    return make_env("recsys", **files, think=False, template="{history}", history=HISTORY, **more)


def new_tokenizer(options):
    from tokenizers import Tokenizer, decoders, models

    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1}, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")
    add_sid_tokens(tokenizer, options.catalog)
    return tokenizer


def weighted_loss(model, sequences, weights):
    """Each token's negative log-prob times its weight, summed."""
    ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
    weight = pad_sequence([torch.tensor(row, dtype=torch.float) for row in weights], batch_first=True)[:, 1:]
    used = weight != 0
    logits = model.lm_head(model.model(ids[:, :-1], use_cache=False).last_hidden_state[used])
    return torch.nn.functional.cross_entropy(logits, ids[:, 1:][used], reduction="none") @ weight[used]


def descend(optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()


async def histories(options, tokenizer):
    """The environment spells each validation task's history, which is all that may be trained on."""
    files = {"catalog": options.catalog, "split": "validation"}
    spec = make_env("recsys", **files, template="{history}", history=10_000)
    async with spec.open() as pool:
        texts = [(await pool.new().areset(task)).text for task in spec.read_tasks(options.sequences)]
    levels = texts[0].count("<") // texts[0].count("a_")
    return tokenizer(texts).input_ids, levels


def supervise(options, seed):
    torch.manual_seed(seed)
    draws, tokenizer = random.Random(seed), new_tokenizer(options)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, tie_word_embeddings=True, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    whole, levels = asyncio.run(histories(options, tokenizer))
    stride = HISTORY * levels
    windows = [ids[at : at + stride + levels] for ids in whole for at in range(0, len(ids) - levels, stride)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    steps = options.epochs * -(-len(windows) // 64)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps + 1, pct_start=0.1)
    for _ in range(options.epochs):
        windows.sort(key=lambda ids: (len(ids), draws.random()))  # so that little is padding
        batches = [windows[at : at + 64] for at in range(0, len(windows), 64)]
        for batch in draws.sample(batches, len(batches)):
            weights = [[0] * levels + [1e-3] * (len(ids) - levels) for ids in batch]
            descend(optimizer, weighted_loss(model, batch, weights))
            schedule.step()
    for part in (model, tokenizer):
        part.save_pretrained(options.out / f"supervised-{seed}")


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
    beams = await play(recsys(options, beam=10), options.ranked, 1)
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
    folder = options.out / f"supervised-{seed}"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if reward:
        asyncio.run(grpo(options, model, tokenizer, seed, constrained=constrained, reward=reward))
    found = asyncio.run(evaluate(options, model, tokenizer, seed, constrained))
    print(
        json.dumps(result := {"seed": seed, "constrained": constrained, "reward": reward, **found}),
        flush=True,
    )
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


def one_quiet_thread():
    torch.set_num_threads(1)
    logging.disable_progress_bar()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("catalog", "sequences", "out"):
        parser.add_argument(name, type=Path)
    counts = {"seeds": 3, "epochs": 4, "steps": 100, "sampled": 600, "ranked": 2000, "workers": 2}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=3e-4)
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    seeds = range(options.seeds)
    with ProcessPoolExecutor(options.workers, get_context("spawn"), one_quiet_thread) as pool:
        trials = []
        for seed, supervised in enumerate([pool.submit(supervise, options, seed) for seed in seeds]):
            supervised.result()
            trials += [
                pool.submit(trial, options, seed, *kind) for kind in product((False, True), (None, *REWARDS))
            ]
        results = [finished.result() for finished in trials]
    (options.out / "results.json").write_text(json.dumps(results, indent=2))
    print_table(results)


if __name__ == "__main__":
    main()
