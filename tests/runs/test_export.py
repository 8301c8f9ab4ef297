import json

import datasets
import pytest

from tests.support import CORPUS, QUESTIONS, read_run, write_rows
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
