"""Writes run folders with chosen outcomes, in the byte tokenizer's ids."""

import json
import random
from functools import cache

from msgspec.structs import replace

from rollgym.analysis.report.reading import RunReader
from rollgym.core.records import Action
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.segments import EnvSegment, PolicySegment, checksum
from rollgym.rollout.trajectory import Trajectory, encode, with_turns


@cache
def _bytes():
    return Tokenizer.load("bytes")


def episode(task, reward, *texts, source="qa", sample=0, status=None, metrics=None, **more):
    """`texts` are the policy's and the environment's in turn."""
    prompt, ids, segments, actions = _bytes().encode_text(f"question {task}"), [], [], []
    for number, text in enumerate(texts or [prose(task, sample)]):
        new = _bytes().encode_text(text)
        segment = EnvSegment(ids=tuple(new), text=text, seconds=0.25)
        if number % 2 == 0:
            logprobs = tuple(-(n % 5) / 2 for n in range(len(ids), len(ids + new)))
            how = {"finish": "eos", "temperature": 1.0, "logprob_kind": "tempered", "seconds": 0.25}
            crc = checksum(prompt + ids + new)
            segment = PolicySegment(ids=tuple(new), text=text, logprobs=logprobs, crc=crc, **how)
            actions.append(Action(text))
        segments.append(segment.placed_at(len(ids)))
        ids += new
    made = Trajectory(
        **{"question": f"question {task}", **more},
        task_id=str(task),
        source=source,
        sample=sample,
        status=status or ("failed" if reward is None else "completed"),
        reward=reward,
        metrics={name: float(value) for name, value in (metrics or {}).items()},
        prompt=tuple(prompt),
        segments=tuple(segments),
        actions=tuple(actions),
    )
    return made.masked() if made.left_out else made


def prose(*seed):
    return " ".join(f"w{n}" for n in random.Random(repr(seed)).sample(range(999), 6))


def write_run(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "settings": {}, "tokenizer": "bytes"}))
    with (folder / "trajectories.jsonl").open("wb") as file:
        file.writelines(encode(record) + b"\n" for record in episodes)
    return folder


def load_run(folder):
    return RunReader(folder).read()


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


def as_version_0_1(line, **changes):
    """A stored line without the fields that came later."""
    later = ("actions", "reward_parts", "search_tokens")
    return json.dumps(
        {name: value for name, value in json.loads(line).items() if name not in later} | changes
    )


def timed(task, reward=1, *, calls=None, **phases):
    """An episode with these seconds in its phases, and `calls` in its tools."""
    tools = {f"tools/{name}": seconds for name, seconds in (calls or {}).items()}
    return episode(task, reward, seconds={"total": sum(phases.values()), **phases, **tools})


def with_cache(record, *cached):
    """The episode with these counts of cached tokens on its turns."""
    counts = iter(cached)
    return with_turns(record, lambda turn: replace(turn, cached_tokens=next(counts)))
