import asyncio
from functools import partial

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from rollgym import Engine, Limits, Run, ScriptPolicy, Terminal, make_env
from rollgym.trainers.trl import reward_func, rollout_func
from tests.support.models import random_model
from tests.support.task_folders import write_task

pytestmark = pytest.mark.containers
LIMITS = Limits(turns=1, turn_tokens=40)


class Terse(Terminal):
    def instructions(self):
        return ""


def warm_start(model, env, task):
    """It learns to write 41 as often as 42."""

    async def example(number):
        async with Engine(
            ScriptPolicy([f"<shell>echo {number} >answer</shell>"]), env, limits=LIMITS
        ) as engine:
            return await engine.run(task)

    episodes = [asyncio.run(example(number)) for number in (41, 42)]
    ids = torch.tensor([episode.prompt_ids + episode.response_ids for episode in episodes])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(200):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_two_steps_train_on_the_tests_rewards(tmp_path, tiny_model, cli):
    folder, env, model = write_task(tmp_path / "task"), make_env(Terse), random_model(initializer_range=0.02)
    warm_start(model, env, *env.read_tasks(folder))
    before = model.lm_head.weight.clone()
    trainer = GRPOTrainer(
        model=model,
        processing_class=AutoTokenizer.from_pretrained(tiny_model),
        train_dataset=Dataset.from_list([{"prompt": str(folder)}]),
        rollout_func=partial(rollout_func, env=env, limits=LIMITS, record=tmp_path / "run", record_share=1),
        reward_funcs=reward_func,
        args=GRPOConfig(
            output_dir=str(tmp_path),
            max_steps=2,
            num_generations=6,
            per_device_train_batch_size=6,
            max_completion_length=64,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    episodes = list(Run(tmp_path / "run").trajectories())
    assert len(episodes) == 12 and {episode.reward for episode in episodes} == {0, 1}
    assert all(episode.reward == ("echo 42 >answer" in episode.actions[0].text) for episode in episodes)
    assert not torch.equal(before, model.lm_head.weight) and not cli("audit", tmp_path / "run")[0]
