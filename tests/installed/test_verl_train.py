"""The example scripts, through verl's real main_ppo on a CPU. Run by `make test-verl-train`."""

import json
from statistics import fmean

import pytest

from tests.installed.verl_cpu.launch import ROLLOUT, assert_exact_while_the_weights_move, example_loop, launch
from tests.installed.verl_cpu.model import write_rows
from tests.support import CORPUS, read_run
from tests.support.network import loopback_only
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve

pytestmark = pytest.mark.skipif(not loopback_only(), reason="run make test-verl-train")
ENVIRONMENTS = {"nq": "search-r1", "taco": "code", "gsm8k": "math"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mixed")


@pytest.fixture(scope="module")
def steps(folder, taught_model):
    """Three steps of the mixed script, each on two new tasks of each source, with two loop workers."""
    write_rows(folder / "train.parquet", ENVIRONMENTS, copies=3)
    write_rows(folder / "test.parquet", ENVIRONMENTS, copies=1)
    loop = example_loop("mixed.yaml")
    loop |= {"shape": "overlong_penalty(limit=64, buffer=56)", "record_share": 1, "retries": 0}
    loop["options"]["routes"]["nq"] |= {
        "name": "search-r1",
        "env": "tests.installed.verl_cpu.flaky:FlakySearch",
        "options": {"retriever": str(CORPUS), "top_k": 1},
    }
    overrides = f"{ROLLOUT}.agent.num_workers=2", "data.shuffle=False", "trainer.rollout_data_dir=dump"
    run = launch("mixed.sh", folder, taught_model, loop, *overrides, "trainer.val_before_train=False")
    assert run.status == 0, run.output[-5000:]
    return [run.steps[step] for step in (1, 2, 3)]


def report(cli, folder):
    [run] = json.loads(cli("report", folder, "--json")[1])["runs"]
    return run["sections"]


def test_the_samplers_log_probs_are_the_trainers_while_the_weights_move(steps):
    assert_exact_while_the_weights_move(steps)


def test_the_shaped_reward_is_the_one_that_verl_trains_on(steps):
    for step in steps:
        assert step["rollgym/reward"] < step["rollgym/env_reward"]
        assert step["critic/score/mean"] == pytest.approx(step["rollgym/reward"])


def test_the_record_holds_what_was_logged_for_each_environment_and_step(steps, folder):
    episodes = [each for each in read_run(folder / "out/verl-mixed-episodes") if each["split"] == "train"]
    for number, step in enumerate(steps, 1):
        for source, name in ENVIRONMENTS.items():
            rewards = [
                each["reward"] for each in episodes if (each["step"], each["source"]) == (number, source)
            ]
            graded = [reward for reward in rewards if reward is not None]
            assert len(rewards) == 8
            assert step[f"rollgym/{name}/failed"] == 1 - len(graded) / 8
            assert step[f"rollgym/{name}/reward"] == pytest.approx(fmean(graded))


@pytest.mark.parametrize("written", ["out/verl-mixed-episodes", "dump"])
def test_the_report_agrees_with_what_was_logged(steps, folder, cli, written):
    sections = report(cli, folder / written)
    failed = sum(8 * step["rollgym/search-r1/failed"] for step in steps)
    assert sections["train: nq"]["counts"]["failed"] == failed > 0
    # The report weighs tasks alike and a step's log weighs episodes alike, which differs only with failures.
    for source in ("taco", "gsm8k"):
        logged = fmean(step[f"rollgym/{ENVIRONMENTS[source]}/reward"] for step in steps)
        assert sections[f"train: {source}"]["means"]["reward"]["mean"] == pytest.approx(logged)


def test_each_source_is_validated_with_its_own_metrics(steps, folder, cli):
    sections = report(cli, folder / "out/verl-mixed-episodes")
    for source, metric in (("nq", "exact_match"), ("taco", "accepted"), ("gsm8k", "env_reward")):
        means = sections[f"validation: {source}"]["means"]
        assert steps[-1][f"val-aux/{source}/score/mean@1"] == pytest.approx(means["reward"]["mean"])
        assert steps[-1][f"val-aux/{source}/{metric}/mean@1"] == pytest.approx(means[metric]["mean"])
    assert "val-aux/gsm8k/exact_match/mean@1" not in steps[-1]


def test_the_checkpoint_is_the_model_that_played_the_last_validation(steps, folder, cli):
    model = folder / "out/verl-mixed-checkpoints/global_step_3/actor/huggingface"
    audit = "audit", folder / "out/verl-mixed-episodes", "--model", model
    status, output, _ = cli(*audit, "--weight-version", "3")
    assert status == 0, output
    assert cli(*audit, "--weight-version", "0")[0] == 1


def test_without_a_retriever_the_last_line_is_ours_and_names_it(taught_model, tmp_path):
    for name in ("train", "test"):
        write_rows(tmp_path / f"{name}.parquet", ["nq"], copies=3)
    loop = example_loop("agent_loops.yaml")
    with serve(FakeRetriever()) as retriever:
        retriever.die()
        loop["options"]["retriever"] = f"{retriever.url}/retrieve"
        run = launch("train.sh", tmp_path, taught_model, loop)
    last_line = run.output.strip().splitlines()[-1]
    assert run.status != 0
    assert last_line.startswith("rollgym.errors.") and retriever.url in last_line, run.output[-5000:]
