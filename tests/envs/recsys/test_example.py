"""The experiment's batched search and loss give what the engine gives."""

import runpy

import pytest
import torch

from rollgym import Engine, TransformersPolicy, make_env
from rollgym.envs.recsys.env import RecSys
from tests.support import ROOT
from tests.support.models import random_model
from tests.support.recsys import CODES, onerec_row, sid


async def test_batched_beams_and_log_probs_equal_the_groups_of_the_engine(catalog, tokenizer):
    batched = runpy.run_path(str(ROOT / "examples/recsys/batched.py"))
    model = random_model(vocab_size=tokenizer.size)
    tasks = [RecSys.task_from_row(onerec_row(history=CODES[:length]), 0) for length in (4, 1, 2)]
    spec = make_env("recsys", catalog=catalog, group=3, think=False)
    async with Engine(TransformersPolicy(model), spec, tokenizer=tokenizer) as engine:
        groups = [await engine.group(task, 3) for task in tasks]
    prompts = [group[0].prompt_ids for group in groups]
    items = [[episode.response_ids for episode in group] for group in groups]

    every_item = [tokenizer.encode([(sid(*codes), True)]) for codes in CODES]
    ranker = batched["Ranker"](model, every_item)
    assert ranker.search(prompts, 3).tolist() == items
    missed = next(item for item in every_item if item not in items[2])
    assert ranker.ranks(prompts, [items[0][2], items[1][0], missed], 3).tolist() == [3, 1, torch.inf]

    logprobs = batched["item_logprobs"](model, prompts, torch.tensor(items))
    sampled = [sum(episode.logprobs) for group in groups for episode in group]
    assert logprobs.flatten().tolist() == pytest.approx(sampled, abs=1e-4)
