"""`schedule` is refused for a policy that is never scheduled."""

import pytest

from rollgym import Engine, InputError, ScriptPolicy
from tests.support import write_rows


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "tasks.jsonl", [{"question": "2 + 2?", "answer": "4"}])
    write_rows(tmp_path / "script.jsonl", [{"response": "<answer>4</answer>"}])
    return lambda *more: cli("run", "math", "--tasks", "tasks.jsonl", "--out", "run", *more)


@pytest.mark.parametrize("policy", ["script:script.jsonl", "hf:.", "openai:http://127.0.0.1:1/v1"])
def test_the_flag_is_refused_before_the_policy_starts(run, tmp_path, policy):
    status, _, err = run("--policy", policy, "--schedule", "none")
    assert status == 2 and "`schedule` has no effect here" in err and not (tmp_path / "run").exists()


def test_a_trainers_file_that_holds_it_can_still_be_evaluated(run, tmp_path):
    (tmp_path / "slime.yaml").write_text("rollgym: {env: math, schedule: none}")
    status, _, err = run("--policy", "script:script.jsonl", "--config", "slime.yaml")
    assert status == 0 and "no use for the file's schedule" in err


async def test_an_engine_refuses_the_keyword():
    with pytest.raises(InputError, match="`schedule` has no effect here"):
        await Engine(ScriptPolicy(["4"]), "math", schedule="none").__aenter__()
