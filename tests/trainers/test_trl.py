import gc
import threading
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from rollgym import Env, InputError, Observation, Turn, Unavailable
from rollgym.runs.description import read_description
from rollgym.trainers.trl import reward_func, rollout_func
from tests.support import read_run
from tests.support.games import Dice, throws_of

ROWS = [{"prompt": "Say something.", "answer": "a"}, {"prompt": "Say more.", "answer": "b"}]


class Chatter(Env):
    """Two short turns, graded by their characters. One episode in four meets an outage."""

    episodes = count()

    async def areset(self, task, *, seed=None):
        self.out, self.turns = next(self.episodes) % 4 == 0, 0
        return Observation(task.prompt, Turn(max_tokens=4))

    async def astep(self, action):
        if self.out:
            raise Unavailable("the judge is out")
        self.turns += 1
        return Observation(" [go on] ", Turn(max_tokens=4)) if self.turns == 1 else None

    async def agrade(self, actions):
        return 5 + sum(action.text.encode()[0] for action in actions if action.text) / 100


def make_trainer(
    tiny_model, tmp_path, rows=ROWS, rewards=reward_func, env=Chatter, ours=None, held_out=None, **changes
):
    settings = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 8, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    return GRPOTrainer(
        model=tiny_model,
        processing_class=AutoTokenizer.from_pretrained(tiny_model),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=held_out,
        rollout_func=partial(
            rollout_func, env=env, retries=0, record=tmp_path / "run", record_share=1, **ours or {}
        ),
        reward_funcs=rewards,
        args=GRPOConfig(output_dir=str(tmp_path), temperature=0.8, **settings | quiet | changes),
    )


def watch_batches(trainer):
    """A list that gets each batch, as TRL has scored it."""
    batches, score = [], trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda inputs: batches.append(score(inputs)) or batches[-1]
    return batches


def test_grpo_trains_on_sampled_tokens_only_and_leaves_failures_out(tiny_model, tmp_path, cli, caplog):
    trainer = make_trainer(tiny_model, tmp_path)
    batches = watch_batches(trainer)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert not torch.equal(before, trainer.model.lm_head.weight)

    episodes = read_run(tmp_path / "run")
    first = [episode for episode in episodes if episode["step"] == 0]
    graded = [episode for episode in first if episode["status"] != "failed"]
    mask, advantages = batches[0]["tool_mask"] * batches[0]["completion_mask"], batches[0]["advantages"]
    assert 0 < len(graded) < len(first) == 8 and len(episodes) == 16
    assert (
        mask.sum()
        == sum(sum(episode["loss_mask"]) for episode in graded)
        < batches[0]["completion_mask"].sum()
    )
    assert not advantages[mask.sum(1) == 0].any() and abs(advantages.sum()) < 1e-3 < advantages.abs().sum()
    logged = trainer.state.log_history[0]
    assert logged["rollgym/failed"] == 1 - len(graded) / 8 and logged["reward"] > 5
    assert logged["rollgym/seconds/slowest"] == max(episode["seconds"]["total"] for episode in first)
    assert "This step is bound by" in caplog.text
    # A group shares a game, and a row gets a new one at the next step.
    assert len({(e["group"], e["env_seed"]) for e in episodes}) == len({e["env_seed"] for e in episodes}) == 4

    assert read_description(tmp_path / "run").precision == "float32"
    # The folder holds the first weights, so only the first step's tokens fit them.
    audit = ["audit", tmp_path / "run", "--model", tiny_model, "--weight-version"]
    assert [cli(*audit, version)[0] for version in "01"] == [0, 1]


class LoadedDice(Dice):
    async def agrade(self, actions):
        return sum("".join(action.text for action in actions).encode()) / 1000


def test_a_generated_environment_trains_on_rows_that_hold_only_a_seed(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model, tmp_path, [{"prompt": str(seed)} for seed in range(4)], env=LoadedDice)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert trainer.state.global_step == 2 and not torch.equal(before, trainer.model.lm_head.weight)
    episodes = read_run(tmp_path / "run")
    assert sorted(episode["env_seed"] for episode in episodes) == sorted([*range(4)] * 4)
    for episode in episodes:
        assert episode["turn_rewards"] == throws_of(int(episode["task_id"]))
        assert episode["reward"] > sum(episode["turn_rewards"])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"mask_truncated_completions": True}, "leave `mask_truncated_completions` unset"),
        ({"rows": [ROWS[0], ROWS[0] | {"answer": "c"}]}, "two rows differ"),
        ({"rows": [ROWS[0] | {"board": n} for n in range(2)]}, "two rows differ"),
        ({"rows": [{"prompt": "Play.", "seed": n} for n in range(2)], "env": Dice}, "two rows differ"),
    ],
)
def test_what_would_go_silently_wrong_is_refused(tiny_model, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        make_trainer(tiny_model, tmp_path, **changes).train()


def test_the_engine_closes_when_its_trainer_is_dropped(tiny_model, tmp_path):
    closed = threading.Event()

    class Connected(Chatter):
        @classmethod
        @asynccontextmanager
        async def connect(cls, options):
            yield
            closed.set()

    trainer = make_trainer(tiny_model, tmp_path)
    rollout_func([ROWS[0]["prompt"]] * 4, trainer, env=Connected)
    assert not closed.is_set()
    del trainer
    gc.collect()
    assert closed.wait(20)


def test_steps_that_a_resumed_trainer_replays_are_recorded_once(tiny_model, tmp_path):
    first = make_trainer(tiny_model, tmp_path, save_strategy="steps", save_steps=1)
    first.train()
    make_trainer(tiny_model, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    kept = [(episode["step"], episode["launch"]) for episode in read_run(tmp_path / "run")]
    assert kept == [(0, 1)] * 8 + [(1, 2)] * 8
    assert len((tmp_path / "run/superseded.jsonl").read_text().splitlines()) == 8
