"""Trains SmolLM2-135M-Instruct on search-r1 with TRL's GRPO, on a CPU.

    python examples/trl/train.py out/grpo

A short supervised start shows two habits equally often: looking the town up, and guessing. GRPO's only
reward is exact match, from which it has to find out that looking up pays.
"""

import argparse
import asyncio
import json
import os
import random
from functools import partial
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer
from world import towns

from rollgym import Engine, Limits, TransformersPolicy, make_env
from rollgym.trainers.trl import reward_func, rollout_func

LIMITS = Limits(turns=2, turn_tokens=24)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def to_row(town):
    prompt = [
        {"role": "system", "content": "Search, then answer."},
        {"role": "user", "content": town["question"]},
    ]
    return {"id": town["title"], "prompt": prompt, "answer": town["answer"]}


async def play(policy, env, tokenizer, path):
    async with Engine(policy, env, tokenizer=tokenizer, limits=LIMITS, seed=0) as engine:
        episodes = [episode async for episode in engine.stream(env.read_tasks(path))]
    return sorted(episodes, key=lambda episode: episode.task_id)


def warm_start(model, tokenizer, env, some, out):
    """Scripted turns go through the engine too, so the examples have a real episode's tokens and mask."""
    script = []
    for count, town in enumerate(some):
        guess = random.choice([other["answer"] for other in some if other["kind"] == town["kind"]])
        turns = [f"<search>{town['title']}</search>", f"<answer>{town['answer']}</answer>"]
        turns = turns if count % 2 else [f"<answer>{guess}</answer>"]
        script.append({"task_id": town["title"], "response": turns})
    policy = f"script:{write_rows(out / 'script.jsonl', script)}"
    episodes = asyncio.run(play(policy, env, tokenizer, write_rows(out / "warm.jsonl", map(to_row, some))))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    random.shuffle(episodes)
    for count, episode in enumerate(episodes, 1):
        ids = torch.tensor([episode.prompt_ids + episode.response_ids])
        mask = torch.tensor([[0] * len(episode.prompt_ids) + episode.loss_mask])
        model(ids, labels=ids.where(mask == 1, -100)).loss.backward()
        if count % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 1e-4 * (1 - count / len(episodes))


def compare(before, after):
    """The mean change in reward, with a 95% bootstrap interval over the questions."""
    changes = np.subtract(after, before)
    low, high = np.percentile(
        np.random.default_rng(0).choice(changes, (10_000, len(changes))).mean(1), [2.5, 97.5]
    )
    return {
        "before": np.mean(before),
        "after": np.mean(after),
        "change": changes.mean(),
        "interval": [low, high],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--warm", type=int, default=96)
    parser.add_argument("--held-out", type=int, default=100)
    options = parser.parse_args()
    out = options.out
    out.mkdir(parents=True)
    set_seed(0)

    world = list(towns(1000))
    held_out, warm, training = world[: options.held_out], world[400 : 400 + options.warm], world[600:]
    corpus = write_rows(out / "corpus.jsonl", ({"title": t["title"], "text": t["text"]} for t in world))
    questions = write_rows(out / "held_out.jsonl", map(to_row, held_out))
    env = make_env("search-r1", retriever=corpus, top_k=1)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def evaluate():
        policy = TransformersPolicy(model.eval(), batch_size=32)
        episodes = asyncio.run(play(policy, env, tokenizer, questions))
        rewards, searches = zip(*((e.reward, e.metrics["searches"] > 0) for e in episodes), strict=True)
        print(f"held out: exact match {np.mean(rewards):.2f}, searched {np.mean(searches):.2f}", flush=True)
        return rewards

    warm_start(model, tokenizer, env, warm, out)
    before = evaluate()
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(list(map(to_row, training))),
        rollout_func=partial(
            rollout_func, env=env, limits=LIMITS, record=out / "episodes", record_share=0.25
        ),
        reward_funcs=reward_func,
        args=GRPOConfig(
            output_dir=str(out),
            max_steps=options.steps,
            num_generations=4,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            max_completion_length=128,
            learning_rate=1e-5,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    curve = [entry["rollgym/reward"] for entry in trainer.state.log_history if "rollgym/reward" in entry]
    result = compare(before, evaluate()) | {"training_reward": curve}
    (out / "result.json").write_text(json.dumps(result, indent=2))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
