"""Writes run folders with chosen outcomes, in the byte tokenizer's ids."""

import json
import random
from functools import cache

import msgspec

from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, SegmentRecord
from rollgym.rollout.segments import checksum


@cache
def _bytes():
    return Tokenizer.load("bytes")


def episode(task, reward, *texts, source="qa", sample=0, status=None, metrics=None, **more):
    """`texts` are the policy's and the environment's in turn."""
    prompt, ids, mask, segments = _bytes().encode_text(f"question {task}"), [], [], []
    for number, text in enumerate(texts or [prose(task, sample)]):
        new, sampled = _bytes().encode_text(text), number % 2 == 0
        crc = checksum(prompt + ids + new)
        how = {"finish": "eos", "temperature": 1.0, "logprob_kind": "tempered", "crc": crc} if sampled else {}
        segments.append(
            SegmentRecord("policy" if sampled else "env", len(ids), len(ids + new), text, 0.25, **how)
        )
        ids, mask = ids + new, mask + [int(sampled and not more.get("left_out"))] * len(new)
        if sampled and more.get("left_out"):
            segments[-1].masked_logprobs = (0.0,) * len(new)
    return Record(
        **{"reason": None, "question": f"question {task}", **more},
        task_id=str(task),
        source=source,
        sample=sample,
        status=status or ("failed" if reward is None else "completed"),
        reward=reward,
        metrics={name: float(value) for name, value in (metrics or {}).items()},
        prompt_ids=prompt,
        response_ids=ids,
        loss_mask=mask,
        logprobs=[-m * (n % 5) / 2 for n, m in enumerate(mask)],
        segments=segments,
    )


def prose(*seed):
    return " ".join(f"w{n}" for n in random.Random(repr(seed)).sample(range(999), 6))


def write_run(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": {}, "tokenizer": "bytes"}))
    with (folder / "trajectories.jsonl").open("wb") as file:
        file.writelines(msgspec.json.encode(record) + b"\n" for record in episodes)
    return folder


def training(chance, *, steps=12, prompts=16, n=4, split="train", source="qa", seed=0, each=None):
    """`chance(progress)` is that of a reward. `each(progress, draws)` gives an episode's other fields."""
    draws = random.Random(repr((seed, split, source)))
    for step in range(steps):
        for prompt in range(prompts):
            for sample in range(n):
                progress, task = step / (steps - 1), prompt + (split == "train") * step * prompts
                fields = {
                    "reward": float(draws.random() < chance(progress)),
                    **(each(progress, draws) if each else {}),
                }
                texts = fields.pop("texts", ())
                place = {
                    "source": source,
                    "sample": sample,
                    "step": step,
                    "group": str(prompt),
                    "split": split,
                }
                yield episode(task, fields.pop("reward"), *texts, **place, **fields)
