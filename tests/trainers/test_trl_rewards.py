"""What TRL trains on under roles, group shapes and reward functions of the user's own."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
import torch

from rollgym import InputError, Run
from rollgym.trainers.trl import reward_func
from tests.support import ROOT, read_run
from tests.trainers.scenes import RANKED_ADVANTAGES, Duel, Scripted, Walkover, by_rank
from tests.trainers.test_trl import make_trainer, watch_batches

#: torchrun's store listens on every address that it finds.
LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ONE_GROUP = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
PLAIN_DESCENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


@pytest.fixture
def trainer(tiny_model, tmp_path):
    def make(env, fates="-", **changes):
        Scripted.begun.clear()
        return make_trainer(
            tiny_model, tmp_path, [{"prompt": "Play.", "answer": fates}], env=env, **ONE_GROUP | changes
        )

    return make


@pytest.mark.parametrize("scale", ["group", "none"])
def test_the_gradient_is_that_of_each_roles_own_advantage(trainer, tiny_model, tmp_path, scale):
    duel = trainer(Duel, scale_rewards=scale, loss_type="dapo", **PLAIN_DESCENT)
    duel.train()
    model, episodes = type(duel.model).from_pretrained(tiny_model), list(Run(tmp_path / "run").trajectories())
    tokens = sum(episode.sampled_tokens for episode in episodes)
    for episode in episodes:
        for sequence in episode.trained_sequences:
            role, reward = sequence.role, episode.role_rewards[sequence.role]
            advantage = (
                Duel.ADVANTAGES[role, reward]
                if scale == "group"
                else reward - {"white": 0.5, "black": 1}[role]
            )
            ids, start = torch.tensor(sequence.prompt_ids + sequence.response_ids), len(sequence.prompt_ids)
            logits = model(ids[None]).logits[0, start - 1 : -1] / duel.args.temperature
            (advantage / tokens * logits.log_softmax(-1).gather(1, ids[start:, None]).sum()).backward()
    for before, after in zip(model.parameters(), duel.model.parameters(), strict=True):
        assert (
            torch.allclose(after - before, before.grad, atol=2e-4, rtol=1e-3)
            and before.grad.abs().max() > 1e-3
        )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"loss_type": "vespo"}, "vespo"),
        ({"rewards": lambda rollgym, **_: [7] * len(rollgym)}, "roles each have"),
    ],
)
def test_what_cannot_tell_roles_apart_is_refused(trainer, changes, words):
    with pytest.raises(InputError, match=words):
        trainer(Duel, **changes).train()


def test_a_role_that_took_no_turn_is_in_no_baseline(trainer):
    walkover = trainer(Walkover)
    walkover.train()
    log = walkover.state.log_history[0]
    assert (log["rollgym/reward"], log["grad_norm"]) == (0.25, 0)


def test_a_ranked_group(trainer, tmp_path):
    ranked = trainer(Scripted, "9 1 2 2", ours={"group_shape": by_rank})
    batches = watch_batches(ranked)
    ranked.train()
    assert batches[0]["advantages"].tolist() == pytest.approx(RANKED_ADVANTAGES, abs=1e-3)
    assert [each["reward"] for each in read_run(tmp_path / "run")] == [1, 0, 0.5, 0.5]


def halved(rollgym, **_):
    return [None if each["reward"] in (None, 4) else each["reward"] / 2 for each in rollgym]


def bonus(prompts, **_):
    return [1.0] * len(prompts)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rewards": halved}, [(0, False), (0.5, False), (None, False), (4, True)]),
        (
            {"rewards": [reward_func, bonus], "reward_weights": [2, 0.5]},
            [(0.5, False), (2.5, False), (None, False), (8.5, False)],
        ),
    ],
)
def test_the_log_and_the_record_hold_what_the_reward_functions_gave(
    trainer, tmp_path, cli, changes, expected
):
    own = trainer(Scripted, "0 1 fail 4", **changes)
    own.train()
    episodes, log = read_run(tmp_path / "run"), own.state.log_history[0]
    assert [(each["reward"], each["left_out"]) for each in episodes] == expected
    assert log["reward"] == pytest.approx(
        fmean(reward for reward, out in expected if reward is not None and not out)
    )
    assert log["rollgym/reward"] == pytest.approx(
        fmean(reward for reward, _ in expected if reward is not None)
    )
    assert log["rollgym/env_reward"] == pytest.approx(5 / 3)
    assert json.loads(cli("report", tmp_path / "run", "--json")[1])["runs"]


@pytest.mark.real
def test_a_group_that_spans_two_processes_is_shaped_whole_and_by_role(tiny_model, tmp_path):
    """Each process plays the group's first two games, and the shape pays black by the sample's number."""
    script = f"""
import json, os
from pathlib import Path
from tests.trainers.scenes import Duel
from tests.trainers.test_trl import make_trainer

def by_number(episodes):
    return [(0, 0, 1, 3)[one.sample] if one.role == "black" else one.reward for one in episodes]

trainer = make_trainer(
    {tiny_model!r}, Path({str(tmp_path)!r}), [{{"prompt": "Play.", "answer": "-"}}], env=Duel,
    ours={{"group_shape": by_number}}, max_steps=1, per_device_train_batch_size=2, ddp_backend="gloo",
)
compute = trainer._compute_loss
def noting(model, inputs):
    trained = (inputs["tool_mask"] * inputs["completion_mask"]).bool()
    values = sorted(set(inputs["advantages"][trained].tolist()))
    Path({str(tmp_path)!r}, os.environ["RANK"]).write_text(json.dumps(values))
    return compute(model, inputs)
trainer._compute_loss = noting
trainer.train()
"""
    (tmp_path / "train.py").write_text(script)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*LOOPBACK, sys.executable, *launch, tmp_path / "train.py"],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert not done.returncode, done.stderr[-3000:]
    advantages = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    assert advantages == [pytest.approx([-0.7071, 0], abs=1e-3), pytest.approx([0, 1.4142], abs=1e-3)]
    assert sorted(each["role_rewards"]["black"] for each in read_run(tmp_path / "run")) == [0, 0, 1, 3]
