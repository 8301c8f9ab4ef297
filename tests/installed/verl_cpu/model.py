"""Model-written rows for three environments, and a tiny model that has been shown how to play them.

The model has good and bad habits, and thoughts of several lengths, so rewards vary within a group.
"""

import asyncio
import json
import random
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence

from rollgym import Engine, Generation, Policy, make_env
from rollgym.envs.generated import TaskMaker
from rollgym.policies.tokenizer import Tokenizer
from rollgym.trainers.rows import to_task
from tests.support import CORPUS, search_env
from tests.support.models import random_model

CAPITAL, RIVER = "What is the capital of Vessany?", "Which river feeds Lake Orrin?"
SEARCH = "Search with <search> query </search>, and answer in <answer> </answer>. "
THOUGHTS = ["", "<think>Hm.</think>", "<think>Let me see, first this, then that, and so on.</think>"]


def _program(expression):
    return f"```python\nprint({expression})\n```"


def _tests(*pairs):
    return json.dumps({"inputs": [given for given, _ in pairs], "outputs": [result for _, result in pairs]})


#: For each source: a prompt, its answer, and the turns of a right and of a wrong episode.
PROBLEMS = {
    "nq": [
        (
            SEARCH + CAPITAL,
            "Corvane",
            ["<search>Vessany</search>", "<answer>Corvane</answer>"],
            ["<answer>no</answer>"],
        ),
        (
            SEARCH + RIVER,
            "Sable",
            ["<search>Orrin</search>", "<answer>Sable</answer>"],
            ["<answer>no</answer>"],
        ),
    ],
    "taco": [
        (
            "Print twice the input.",
            _tests(("1", "2"), ("4", "8")),
            [_program("2 * int(input())")],
            [_program("0")],
        ),
        (
            "Print the input, negated.",
            _tests(("1", "-1"), ("4", "-4")),
            [_program("-int(input())")],
            [_program("0")],
        ),
    ],
    "gsm8k": [
        ("What is 2 + 2?", "4", ["\\boxed{4}"], ["\\boxed{5}"]),
        ("Seven less one is what?", "6", ["\\boxed{6}"], ["\\boxed{5}"]),
    ],
}


def write_rows(path, sources, copies):
    """A Parquet file in verl's layout."""
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"ground_truth": answer},
            "extra_info": {"id": f"{number}-{copy}"},
        }
        for copy in range(copies)
        for source in sources
        for number, (prompt, answer, _, _) in enumerate(PROBLEMS[source])
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


async def _scripted_episodes(tokenizer, wrong_copies):
    envs = {"nq": search_env(top_k=1), "taco": make_env("code"), "gsm8k": make_env("math")}
    episodes = []
    for source, problems in PROBLEMS.items():
        policy = Turns()
        async with Engine(policy, envs[source], tokenizer=tokenizer) as engine:
            for prompt, answer, right, wrong in problems:
                row = {
                    "prompt": [{"role": "user", "content": prompt}],
                    "reward_model": {"ground_truth": answer},
                }
                task = to_task(TaskMaker(engine.spec.env_class, engine.spec.options), row, source)
                for thought in THOUGHTS:
                    for turns, copies in ((right, 1), (wrong, wrong_copies)):
                        policy.turns = [thought + turns[0], *turns[1:]]
                        episodes += [await engine.run(task)] * copies
    return episodes


class Turns(Policy):
    """Writes the `turns` that it was last given."""

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        ids = [*self.tokenizer.encode_text(self.turns[request.turn]), self.tokenizer.eos_id]
        return Generation(ids, [0.0] * len(ids), "eos", "none")


def save_model(folder, seed=0, wrong_copies=1):
    """`wrong_copies` is how many wrong episodes the model is shown for each right one."""
    source = _train_tokenizer()
    episodes = asyncio.run(_scripted_episodes(Tokenizer(source), wrong_copies))
    sizes = {"vocab_size": len(source), "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    model = random_model(seed=seed, eos_token_id=source.eos_token_id, initializer_range=0.05, **sizes)
    _imitate(model, episodes, random.Random(seed))
    model.save_pretrained(folder)
    source.save_pretrained(folder)
    return folder


def _train_tokenizer():
    """Whole words make the episodes short, and so the run quick."""
    texts = [*THOUGHTS, CORPUS.read_text()[:400], "user assistant <information> </information>"]
    for prompt, _, right, wrong in chain.from_iterable(PROBLEMS.values()):
        texts += [prompt, *right, *wrong]
    source = Tokenizer.load("bytes").source.train_new_from_iterator(texts, 600, show_progress=False)
    source.pad_token = source.eos_token
    return source


def _imitate(model, episodes, draws, steps=250):
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, steps)
    for _ in range(steps):
        ids, labels = [], []
        for episode in draws.sample(episodes, 8):
            ids.append(torch.tensor(episode.prompt_ids + episode.response_ids))
            trained = torch.tensor([0] * len(episode.prompt) + episode.loss_mask)
            labels.append(ids[-1].where(trained == 1, -100))
        padded = pad_sequence(ids, batch_first=True)
        model(padded, labels=pad_sequence(labels, batch_first=True, padding_value=-100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
