"""verl's other trainers, through the real main_ppo on a CPU. Run by `make test-verl-modes`."""

from collections import Counter

import pytest

from tests.installed.verl_cpu.launch import (
    MODES,
    ROLLOUT,
    assert_exact_while_the_weights_move,
    example_loop,
    launch,
)
from tests.installed.verl_cpu.model import write_rows
from tests.support import CORPUS, read_run
from tests.support.network import loopback_only
from tests.support.retriever import FakeRetriever
from tests.support.serving import reset, serve

pytestmark = pytest.mark.skipif(not loopback_only(), reason="run make test-verl-modes")
FLAKY = "tests.installed.verl_cpu.flaky"
NO_VALIDATION = "trainer.val_before_train=False", "trainer.test_freq=-1"
PASSAGES = ['"Vessany"\nVessany is an island country. Its capital is Corvane.']


@pytest.fixture
def loop(tmp_path):
    write_rows(tmp_path / "train.parquet", ["nq"], copies=12)
    write_rows(tmp_path / "test.parquet", ["nq"], copies=1)
    settings = {"options": {"retriever": str(CORPUS), "top_k": 1}, "record_share": 1, "retries": 0}
    return example_loop("agent_loops.yaml") | settings | {"env": f"{FLAKY}:FlakySearch"}


def places(folder):
    episodes = read_run(folder / "out/verl-episodes")
    return Counter((each["step"], each["sample"]) for each in episodes if each["split"] == "train")


def test_the_legacy_trainer_trains_and_records_each_episodes_place(taught_model, tmp_path, loop):
    run = launch("train.sh", tmp_path, taught_model, loop, *MODES["legacy"], f"{ROLLOUT}.agent.num_workers=2")
    assert run.status == 0, run.output[-5000:]
    assert_exact_while_the_weights_move([run.steps[step] for step in (1, 2, 3)])
    assert run.steps[1]["rollgym/failed"] > 0 and "val-aux/nq/exact_match/mean@1" in run.steps[3]
    assert places(tmp_path) == {(step, sample): 6 for step in (1, 2, 3) for sample in range(4)}


def test_several_sequences_train_and_a_resumed_run_records_each_step_once(taught_model, tmp_path, loop):
    loop["env"] = f"{FLAKY}:RestartingSearch"
    settings = *NO_VALIDATION, "trainer.save_freq=2"
    first = launch("train.sh", tmp_path, taught_model, loop, *settings)
    assert first.status == 0, first.output[-5000:]
    assert_exact_while_the_weights_move(list(first.steps.values()))
    assert any(each.get("later_sequences") for each in read_run(tmp_path / "out/verl-episodes"))
    # As if the trainer had died before its last checkpoint.
    (tmp_path / "out/verl-checkpoints/latest_checkpointed_iteration.txt").write_text("2")
    second = launch("train.sh", tmp_path, taught_model, loop, *settings)
    assert second.status == 0, second.output[-5000:]
    assert list(second.steps) == [3]
    assert_exact_while_the_weights_move([second.steps[3]])
    assert places(tmp_path) == {(step, sample): 6 for step in (1, 2, 3) for sample in range(4)}


def test_the_asynchronous_trainer_trains_until_the_retriever_dies(taught_model, tmp_path, loop):
    metrics = tmp_path / "metrics.jsonl"

    def die_after_two_steps(request, number):
        if len(metrics.read_text().splitlines()) >= 2:
            return reset(request)
        return None

    with serve(FakeRetriever(*PASSAGES, fault=die_after_two_steps)) as retriever:
        loop |= {"env": "search-r1", "options": {"retriever": f"{retriever.url}/retrieve"}, "retries": 2}
        settings = *MODES["async"], *NO_VALIDATION, "trainer.total_training_steps=100"
        run = launch("train.sh", tmp_path, taught_model, loop, *settings)
    assert run.steps[2]["actor/grad_norm"] > 0 and run.steps[2]["rollgym/failed"] == 0
    assert run.steps[2]["training/off_policy/trajectory_staleness/min"] >= 0
    # The driver's own error has no prefix. Ray may pass on the workers' lines after it.
    errors = [line for line in run.output.splitlines() if line.startswith("rollgym.errors.Unavailable")]
    assert run.status != 0 and errors and retriever.url in errors[-1], run.output[-3000:]
