"""Seeded, scripted episodes of each built-in. It uses public names only, so that any release can play them.

1/scripted.jsonl is what `python tests/formats/scripted.py 10` printed with release 0.1 installed.
"""

import asyncio
import hashlib
import json
import random
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import rollgym
from rollgym import Engine, Generation, Limits, Policy, add_sid_tokens, make_env

CORPUS = str(Path(rollgym.__file__).parent / "cli/demo_data/corpus.jsonl")
_TOKENIZER = []
SIDS = {"1": (1, 2, 3), "2": (1, 2, 4), "3": (2, 1, 3)}
TITLES = {"1": "red kettle", "2": "blue kettle <|im_end|>", "3": "oak chair"}
ADD = "a, b = map(int, input().split())\nprint(a + b)"


def sid(item):
    return "".join(f"<s_{level}_{code}>" for level, code in zip("abc", SIDS[item], strict=True))


def as_own_prompt(row):
    rest = {key: value for key, value in row.items() if key != "question"}
    return rest | {"prompt": [{"role": "user", "content": row["question"] + "\n"}]}


QUESTION = {"question": "What is the capital of Vessany?", "answer": "Corvane"}
SEARCHES = [
    "<think>Look.</think>\n<search>capital of Vessany</search>",
    "<search>  Lake Orrin\n</search>.",
    "<think>Hm.</think><search> </search>",
    "no opening</search>",
    "I do not know.",
    "<search>zzzz</search>",
    "<think>Found.</think>\n<answer>Corvane</answer>",
    "<answer>Orrin</answer>",
    "<answer></answer>",
    "no opening</answer>",
]
PROBLEM = {"question": "Add.\nInput\n1 2\nOutput\n3\n", "tests": {"inputs": ["1 2\n"], "outputs": ["3\n"]}}
PROGRAMS = [
    "<python>print(6 * 7)</python>",
    "<python>\n    x = 1\n    print(x)\n</python>",
    "<python>```python\nprint('fenced')\n```</python>",
    "<python> </python>",
    "print(1)</test>",
    f"<test>{ADD}</test>",
    "<test>print(0)</test>",
    f"```python\n{ADD}\n```",
    "```python\nprint(0)\n```",
    "No code.",
]
HISTORY = {"prompt": [{"role": "user", "content": f"Seen: {sid('3')}"}], "answer": sid("1")}
THOUGHTS = [
    f"<think><lookup>{sid('2')}</lookup>",
    "<search> kettle </search>",
    "<search></search>",
    "nothing</lookup>",
    "It is a kettle.</think>",
    "<think>A kettle.</think>",
    sid("1"),
    sid("2"),
]
SUM = {"question": "What is 6 times 7?", "answer": "42"}
SUMS = [
    "<python>print(6 * 7)</python>",
    "<python></python>",
    "x</python>",
    "\\boxed{42}",
    "\\boxed{41}",
    "42",
]
SHAPED = {"format_reward": 0.2, "retrieval_reward": 0.1, "answer_reward": 0.1}
WITH_TITLES = {"catalog": "index.json", "titles": "item.json"}
#: Name: environment, options, limits, row, and the turns to draw from.
CASES = {
    "search": ("search-r1", {"retriever": CORPUS}, {"turns": 4}, QUESTION, SEARCHES),
    "search, paper": ("search-r1", {"retriever": CORPUS, "preset": "paper"}, {}, QUESTION, SEARCHES),
    "search, shaped": ("search-r1", {"retriever": CORPUS, "examples": 2, **SHAPED}, {}, QUESTION, SEARCHES),
    "search, cut": (
        "search-r1",
        {"retriever": CORPUS},
        {"observation_tokens": 45, "tokens": 110},
        as_own_prompt(QUESTION),
        SEARCHES,
    ),
    "search, no retriever": ("search-r1", {"retriever": "none"}, {}, QUESTION, SEARCHES),
    "code": ("code", {}, {}, PROBLEM, PROGRAMS),
    "code, turns": ("code", {"multi_turn": True}, {"turns": 3}, PROBLEM, PROGRAMS),
    "code, own prompt": (
        "code",
        {"multi_turn": True},
        {"observation_tokens": 20},
        as_own_prompt(PROBLEM),
        PROGRAMS,
    ),
    "recsys": ("recsys", {}, {}, HISTORY, THOUGHTS),
    "recsys, titles": ("recsys", {**WITH_TITLES, "markers": True}, {"turns": 4}, HISTORY, THOUGHTS),
    "recsys, cut": (
        "recsys",
        {**WITH_TITLES, "think_tokens": 9},
        {"observation_tokens": 16},
        HISTORY,
        THOUGHTS,
    ),
    "math": ("math", {"python": True}, {"turns": 3}, SUM, SUMS),
}


class Drawing(Policy):
    def __init__(self, turns):
        self.turns = turns

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        # By the request's own seed, so that a change in how seeds are derived shows too.
        text = random.Random(request.seed).choice(self.turns)
        ids = [*self.tokenizer.encode([(text, True)]), self.tokenizer.eos_id]
        kept = ids[: request.max_tokens]
        return Generation(kept, [-1.0] * len(kept), "eos" if kept == ids else "length")


def prepare(folder):
    """Write the catalogue, and return a tokenizer that has its tokens."""
    catalog = {item: [sid(item)[at : at + 7] for at in (0, 7, 14)] for item in SIDS}
    (folder / "index.json").write_text(json.dumps(catalog))
    (folder / "item.json").write_text(json.dumps({item: {"title": title} for item, title in TITLES.items()}))
    if not _TOKENIZER:  # loading it takes longer than the episodes
        _TOKENIZER.append(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
        add_sid_tokens(_TOKENIZER[0], folder / "index.json")
    return _TOKENIZER[0]


async def play(name, samples, folder):
    env, options, limits, row, turns = CASES[name]
    tokenizer = prepare(folder)
    spec = make_env(env, **{k: folder / v if k in WITH_TITLES else v for k, v in options.items()})
    [task] = spec.read_tasks([row])
    async with Engine(Drawing(turns), spec, tokenizer=tokenizer, limits=Limits(**limits), seed=0) as engine:
        return [summarise(name, episode) for episode in await engine.group(task, samples)]


def summarise(name, episode):
    tokens = json.dumps([episode.prompt_ids, episode.response_ids, episode.loss_mask])
    return {
        "case": name,
        "ids": hashlib.sha256(tokens.encode()).hexdigest()[:16],
        "stops": [list(segment.stop) for segment in episode.segments[:1]],
        "outcome": [episode.status, episode.reason, episode.reward, episode.answer],
        "metrics": episode.metrics,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            for summary in asyncio.run(play(case, int(sys.argv[1]), Path(scratch))):
                print(json.dumps(summary))
