"""TRL's own steps over shaped, mixed and restarting episodes."""

import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from trl import GRPOTrainer

from rollgym import InputError, Unavailable
from rollgym.rollout.trajectory import decode
from tests.support import CORPUS, ROOT, read_run
from tests.support.recsys import onerec_row, save_sid_model, write_catalog
from tests.trainers.reports import check_report_agrees
from tests.trainers.scenes import Forking, Scripted, mask_marked, mix_routes, mix_rows
from tests.trainers.test_trl import make_trainer, watch_batches

RESTARTING = {"options": {"restarts": True}, "shape": mask_marked}


@pytest.fixture
def scripted(tiny_model, tmp_path):
    """Takes the fates of each row's group, rollgym's settings, and TRL's."""

    def make(fates, ours=RESTARTING, folder=tmp_path, **changes):
        Scripted.begun.clear()
        rows = [{"prompt": f"Row {n}.", "answer": fate} for n, fate in enumerate(fates)]
        return make_trainer(
            tiny_model, folder, rows, env=Scripted, ours=ours, shuffle_dataset=False, **changes
        )

    return make


def test_an_episode_of_three_sequences_has_one_advantage_and_each_sequence_its_own_context(
    scripted, tmp_path
):
    def first_batch(name, fates):
        # Two iterations make TRL score the batch beforehand, and beta makes it use a reference model.
        trainer = scripted(fates, folder=tmp_path / name, num_iterations=2, beta=0.1)
        batches = watch_batches(trainer)
        trainer.train()
        assert isinstance(trainer, GRPOTrainer)
        return batches[0], trainer.state.log_history[0]

    plain, plain_log = first_batch("one", ["1 0 0.5 0", "0 mask fail 1"])
    batch, log = first_batch("three", ["1* 0 0.5 0", "0* mask* fail 1"])
    assert torch.equal(batch["advantages"], plain["advantages"])
    assert batch["advantages"][4:].tolist() == pytest.approx([-0.707, 0, 0, 0.707], abs=1e-3)
    for name in ("reward", "rollgym/reward", "rollgym/turns", "rollgym/masked"):
        assert log[name] == plain_log[name]
    trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
    assert trained.any(1).tolist() == [True] * 5 + [False, False, True]
    for scored in ("old_per_token_logps", "ref_per_token_logps"):
        assert torch.allclose(batch[scored][trained], batch["sampling_per_token_logps"][trained], atol=1e-3)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_the_gradient_is_that_of_each_sequence_by_itself(scripted, tiny_model, tmp_path, loss_type):
    plain_descent = {
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
    }
    accumulated = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = scripted(
        ["1* 0 0.5* 0"], max_steps=1, scale_rewards="none", loss_type=loss_type, **plain_descent | accumulated
    )
    trainer.train()

    model = type(trainer.model).from_pretrained(tiny_model)
    records = list(map(decode, (tmp_path / "run/trajectories.jsonl").read_bytes().splitlines()))
    sizes = [sum(sum(sequence.loss_mask) for sequence in record.sequences) for record in records]
    assert sorted(len(record.sequences) for record in records) == [1, 1, 3, 3]
    for record, size in zip(records, sizes, strict=True):
        weight = (record.reward - 0.375) / (sum(sizes) if loss_type == "dapo" else 4 * size)
        for sequence in record.sequences:
            ids, start = torch.tensor(sequence.prompt_ids + sequence.response_ids), len(sequence.prompt_ids)
            logits = model(ids[None]).logits[0, start - 1 : -1] / trainer.args.temperature
            logprobs = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
            (weight * (logprobs * torch.tensor(sequence.loss_mask)).sum()).backward()
    for before, after in zip(model.parameters(), trainer.model.parameters(), strict=True):
        assert torch.allclose(after - before, before.grad, atol=1e-4) and before.grad.abs().max() > 1e-3


@pytest.mark.real
def test_a_mix_takes_steps_and_the_report_agrees_with_the_log(tiny_model, tmp_path, cli):
    ours = {"options": {"routes": mix_routes(CORPUS)}, "shape": "overlong_penalty(limit=32, buffer=24)"}
    trainer = make_trainer(
        tiny_model,
        tmp_path,
        list(mix_rows(range(2))),
        env="mix",
        ours=ours,
        held_out=Dataset.from_list(list(mix_rows([7, 8, 9]))),
        per_device_train_batch_size=12,
        max_completion_length=32,
        shuffle_dataset=False,
        # Its batches hold different shares of each source.
        **{
            "eval_strategy": "steps",
            "eval_steps": 2,
            "num_generations_eval": 2,
            "per_device_eval_batch_size": 10,
        },
    )
    eos = trainer.processing_class.eos_token_id
    trainer.model.lm_head.weight.data[eos] *= 3  # so that replies end, at different lengths
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert not torch.equal(before, trainer.model.lm_head.weight)
    played = {(episode["source"], episode["environment"]) for episode in read_run(tmp_path / "run")}
    assert played == {("nq", "search-r1"), ("taco", "code"), ("deepmath", "math")}
    *_, trained, evaluated, _ = trainer.state.log_history
    assert trained["reward"] == pytest.approx(trained["rollgym/reward"]) and trained["reward"] < 0
    check_report_agrees(
        cli, tmp_path / "run", train=("rollgym/", trained), validation=("eval_rollgym/", evaluated)
    )


def test_an_agent_that_sometimes_forks_takes_two_steps(tiny_model, tmp_path):
    Scripted.begun.clear()
    trainer = make_trainer(tiny_model, tmp_path, env=Forking, beta=0.1)
    batches = watch_batches(trainer)
    trainer.train()
    episodes = read_run(tmp_path / "run")
    assert len(episodes) == 16 and all(e.get("later_sequences") for e in episodes if e["reward"])
    assert all(entry["grad_norm"] > 0 for entry in trainer.state.log_history[:2])
    batch = batches[0]
    trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
    assert torch.allclose(
        batch["ref_per_token_logps"][trained], batch["sampling_per_token_logps"][trained], atol=1e-3
    )
    assert batch["advantages"].abs().tolist() == pytest.approx([0.866] * 8, abs=1e-3)


def test_distinct_items_are_one_group(tmp_path):
    catalog = write_catalog(tmp_path)
    rows = [onerec_row() | {"prompt": onerec_row()["messages"]}]
    ours = {"options": {"catalog": catalog, "group": 4, "think_tokens": 5}, "constrained_logprobs": True}
    model = save_sid_model(tmp_path / "model", catalog)
    trainer = make_trainer(model, tmp_path, rows * 2, env="recsys", ours=ours)
    batches = watch_batches(trainer)
    trainer.train()
    thoughts = set()
    for batch in batches:
        assert (batch["completion_mask"] * batch["tool_mask"]).sum(1).tolist() == [3] * 8
        responses = [
            ids[mask.bool()].tolist()
            for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
        ]
        for group in (responses[:4], responses[4:]):
            [thought] = {tuple(ids[:-3]) for ids in group}
            thoughts.add(thought)
            assert len({tuple(ids[-3:]) for ids in group}) == 4
    assert len(thoughts) == 4  # each group of each step has its own
    with pytest.raises(InputError, match="num_generations must be 4, not 8"):
        make_trainer(model, tmp_path, rows, env="recsys", ours=ours, num_generations=8).train()


def test_named_evaluation_sets_stay_apart_in_the_record(scripted, tmp_path):
    sets = {
        name: Dataset.from_list([{"prompt": name, "answer": fate}])
        for name, fate in [("a", "1*"), ("b", "0")]
    }
    scripted(["1"], held_out=sets).evaluate()
    assert {(e["source"], e["split"], e["reward"]) for e in read_run(tmp_path / "run")} == {
        ("a", "validation", 1),
        ("b", "validation", 0),
    }


def test_a_lasting_outage_stops_training_and_names_the_service(scripted):
    with pytest.raises(Unavailable, match="the judge is out"):
        scripted(["fail"] * 2, {"max_failures": 4}).train()


@pytest.mark.real
def test_an_outage_is_the_last_thing_that_a_script_prints(tiny_model, tmp_path):
    script = f"""
from pathlib import Path
from tests.trainers.scenes import Scripted
from tests.trainers.test_trl import make_trainer

rows = [{{"prompt": prompt, "answer": "fail"}} for prompt in "ab"]
make_trainer({tiny_model!r}, Path({str(tmp_path)!r}), rows, env=Scripted, ours={{"max_failures": 4}}).train()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    *_, after = done.stderr.rpartition("rollgym.errors.Unavailable: ")
    assert done.returncode == 1 and "the judge is out" in after.splitlines()[0] and "Traceback" not in after


def test_a_users_reward_function_cannot_put_a_left_out_episode_into_the_baseline(scripted):
    def careless(rollgym, **_):
        return [episode["reward"] or 0.0 for episode in rollgym]

    trainer = scripted(["3 2 fail mask", "2 3 mask fail"], rewards=careless, max_steps=1)
    batches = watch_batches(trainer)
    trainer.train()
    expected = [0.707, -0.707, 0, 0, -0.707, 0.707, 0, 0]
    assert batches[0]["advantages"].tolist() == pytest.approx(expected, abs=1e-3)
    log = trainer.state.log_history[0]
    assert (log["reward"], log["rollgym/reward"]) == (2.5, 4)
    assert (log["rollgym/reward_low"], log["rollgym/reward_high"]) == (3, 4.75)


def accuracy(completions, **columns):
    return [0.0] * len(completions)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"generation_kwargs": {"num_beams": 2}}, "leave `generation_kwargs` unset"),
        ({"cache_implementation": "static"}, "leave `cache_implementation` unset"),
        ({"max_tool_calling_iterations": 3}, "give rollout_func limits"),
        ({"mask_truncated_completions": True, "min_p": 0.1}, "(?s)shape='mask_truncated'.*top_k only"),
        ({"rewards": accuracy}, "pass reward_funcs=rollgym.trainers.trl.reward_func"),
        ({"rewards": accuracy, "ours": {}}, "pass reward_funcs=rollgym.trainers.trl.reward_func"),
        ({"ours": {"constrained_logprobs": True}, "off_policy_mask_threshold": 0.5}, "own log-probs"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(scripted, changes, message):
    with pytest.raises(InputError, match=message):
        scripted(["1", "0"], **changes).train()
