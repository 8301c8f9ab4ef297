import asyncio
import json
from itertools import compress

import datasets
import pytest

from rollgym import Engine, Run, Scorer, make_env
from tests.support import CORPUS, QUESTIONS, read_run, write_rows
from tests.support.replay import Replay
from tests.support.runs import episode, write_run


@pytest.fixture
def run(cli, tmp_path):
    script = [
        {"task_id": "demo-1", "response": ["<search>Vessany</search>", "<answer>Corvane</answer>"]},
        {"task_id": "demo-2", "response": "<answer>no</answer>"},
        {"response": "<search>a</search>" * 2},
    ]
    policy = f"script:{write_rows(tmp_path / 's.jsonl', script)}"
    flags = ["--set", f"retriever={CORPUS}", "--limit", 3, "--max-turns", 2]
    assert (
        cli("run", "search-r1", "--tasks", QUESTIONS, "--policy", policy, "--out", tmp_path / "run", *flags)[
            0
        ]
        == 0
    )
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.jsonl.gz"])
def test_datasets_loads_the_ids_and_the_messages(cli, run, tmp_path, name):
    assert (
        cli("export", run, "--out", tmp_path / name, "--as", "ids", "--as", "messages", "--min-reward", 1)[0]
        == 0
    )
    load = datasets.Dataset.from_parquet if "parquet" in name else datasets.Dataset.from_json
    [row] = load(str(tmp_path / name), cache_dir=str(tmp_path / "cache"))
    [stored] = (episode for episode in read_run(run) if episode["task_id"] == "demo-1")
    start = row["prompt_length"]
    assert row["input_ids"] == stored["prompt_ids"] + stored["response_ids"]
    assert (row["loss_mask"][start:], sum(row["loss_mask"][:start])) == (stored["loss_mask"], 0)
    user, assistant = row["messages"]
    assert (user["role"], "<|im_" in user["content"] + assistant["content"]) == ("user", False)
    assert assistant["content"].endswith("</information>\n\n<answer>Corvane</answer>")


def test_filters_choose_the_episodes_and_nothing_is_overwritten_in_vain(cli, run, tmp_path):
    out = tmp_path / "out.jsonl"
    for flags, count in [
        ((), 3),
        (("--status", "truncated"), 1),
        (("--max-reward", 0, "--status", "completed"), 1),
    ]:
        assert f"wrote {count} episodes" in cli("export", run, "--out", out, *flags)[1]
    assert "nothing was written" in cli("export", run, "--out", out, "--min-reward", 2)[2]
    assert "part of the run" in cli("export", run, "--out", run / "trajectories.jsonl")[2]
    assert (len(out.read_text().splitlines()), len(read_run(run))) == (1, 3)


@pytest.mark.parametrize(("flags", "task"), [((), "train"), (("--split", "validation"), "validation")])
def test_validation_is_kept_apart_from_training(cli, tmp_path, flags, task):
    run = write_run(
        tmp_path / "run", [episode(name, 1, split=name, step=1) for name in ("train", "validation")]
    )
    assert cli("export", run, "--out", out := tmp_path / "out.jsonl", *flags)[0] == 0
    assert [json.loads(line)["task_id"] for line in out.read_text().splitlines()] == [task]


@pytest.mark.parametrize(("name", "forms"), [("a.parquet", ["ids"]), ("a.jsonl", ["ids", "messages"])])
def test_trls_sft_trainer_trains_on_the_policys_tokens_alone(cli, run, tiny_model, tmp_path, name, forms):
    from trl import SFTConfig, SFTTrainer

    assert cli("export", run, "--out", tmp_path / name, *(f"--as={form}" for form in forms))[0] == 0
    load = datasets.Dataset.from_parquet if "parquet" in name else datasets.Dataset.from_json
    rows = load(str(tmp_path / name), cache_dir=str(tmp_path / "cache"))
    trained = []

    class Counting(SFTTrainer):
        def compute_loss(self, model, inputs, *more, **settings):
            trained.extend(labels[labels != -100].tolist() for labels in inputs["labels"])
            return super().compute_loss(model, inputs, *more, **settings)

    plain = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    settings = SFTConfig(str(tmp_path / "sft"), num_train_epochs=1, max_length=None, **plain)
    assert Counting(str(tiny_model), settings, train_dataset=rows).train().training_loss > 0
    stored = read_run(run)
    sampled = [list(compress(episode["response_ids"], episode["loss_mask"])) for episode in stored]
    assert sorted(trained) == sorted(sampled)
    assert sum(map(len, trained)) < sum(len(episode["response_ids"]) for episode in stored) / 2


def test_an_id_that_changed_after_it_was_sampled_is_neither_exported_nor_graded(cli, run, tmp_path):
    lines = read_run(run)
    lines[1]["response_ids"][0] += 1
    write_rows(run / "trajectories.jsonl", lines)
    status, _, err = cli("export", run, "--out", tmp_path / "out.jsonl")
    assert status == 2 and "not those that the model had" in err and not (tmp_path / "out.jsonl").exists()
    assert "not those that the model had" in cli("regrade", run, "--out", tmp_path / "again")[2]


@pytest.mark.parametrize(
    ("scorer", "flags", "samples"),
    [
        (None, "--min-reward 1", [0, 2]),
        (None, "--max-reward 0", [1]),
        (None, "--max-per-task 1", [2]),
        (None, "--max-per-task 2", [0, 2]),
        (None, "--min-reward 1 --metric reward", [2]),
        (None, "--max-per-task 2 --metric reward", [1, 2]),
        (None, "--min-reward 1 --metric exact_match", [0, 2]),
        (lambda transcript: float("think" in transcript.turns[0].content), "--min-reward 1", [0]),
    ],
)
def test_a_penalty_for_length_does_not_make_an_answer_wrong(cli, tmp_path, scorer, flags, samples):
    right = "<answer>Corvane</answer>"
    engine = Engine(
        Replay(f"<think>{'hm ' * 30}</think>{right}", "<answer>no</answer>", right),
        make_env("search-r1", retriever="none"),
        tokenizer="bytes",
        concurrency=1,
        shape="overlong_penalty(limit=100, buffer=50, penalty=2)",
        **({"scorer": Scorer(scorer), "scorer_weight": 0.5} if scorer else {}),
    )
    asyncio.run(Run.play(engine, [{"question": "Capital?", "answer": "Corvane"}], tmp_path / "run", n=3))
    assert cli("export", tmp_path / "run", "--out", out := tmp_path / "out.jsonl", *flags.split())[0] == 0
    assert sorted(json.loads(line)["sample"] for line in out.read_text().splitlines()) == samples


def test_a_metric_that_is_unknown_or_unused_is_refused(cli, run, tmp_path):
    command = ["export", run, "--out", tmp_path / "out.jsonl", "--metric"]
    assert "has no metric 'em'; it has exact_match" in cli(*command, "em", "--min-reward", 1)[2]
    assert "give one of them" in cli(*command, "f1")[2]
