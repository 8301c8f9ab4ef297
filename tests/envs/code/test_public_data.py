"""A sample of the public data. docs/code.md has the figures for all of it."""

import json
from itertools import islice

import pytest

from rollgym import make_env
from rollgym.data.rows import read_rows
from tests.support import shared, write_rows


@pytest.mark.parametrize(
    "tasks, responses, step",
    [("HumanEval", "humaneval", 41), ("tasks_lcb", "lcb_o1mini", 97), ("tasks_codescope", "codescope", 59)],
)
def test_verdicts_match_the_reference_graders(cli, tmp_path, tasks, responses, step):
    rows = [row.fields for row in read_rows(shared(f"data/code/responses_{responses}.jsonl.gz"))][::step]
    files = shared(f"data/code/{tasks}.jsonl.gz"), write_rows(tmp_path / "responses.jsonl", rows)
    status, out, _ = cli("score", "code", "--tasks", files[0], "--responses", files[1])
    assert status == 0
    assert [json.loads(line)["reward"] for line in out.splitlines()] == [row["reference"] for row in rows]


@pytest.mark.parametrize(
    "name, start",
    [
        ("HumanEval.jsonl.gz", 31),
        ("mbpp.jsonl.gz", 125),
        ("leetcode_test.json", 0),
        ("apps_with_solutions.jsonl", 3),
        ("primeintellect_verify.json", 8),
    ],
)
def test_reference_solutions_pass(open_env, name, start):
    env, rewards = open_env(), []
    for task in islice(make_env("code").read_tasks(shared(f"data/code/{name}")), start, start + 2):
        env.reset(options={"task": task})
        rewards.append(env.step(env.references(task)[0])[1])
    assert rewards == [1, 1]


def test_verls_parquet_gives_the_same_suites_as_the_plain_rows():
    files = shared("data/code/test_livecodebench.parquet"), shared("data/code/tasks_lcb.jsonl.gz")
    packed, plain = ([task.answer for task in make_env("code").read_tasks(path)] for path in files)
    assert len(packed) == 879 and packed == plain
