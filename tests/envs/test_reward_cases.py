"""Small inputs that graders get wrong, each through `rollgym score`. The cases are model-written."""

import json

import pytest

from tests.support import shared, write_rows


@pytest.mark.parametrize("env", ["math", "search-r1", "recsys", "code"])
def test_each_case_earns_the_right_reward(cli, tmp_path, env):
    lines = [
        line
        for name in ("rewards", "more_rewards")
        for line in shared(f"cases/{name}.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    cases = {str(n): case for n, case in enumerate(map(json.loads, lines)) if case["env"] == env}
    rewards = {}
    for options in {tuple(case["options"]) for case in cases.values()}:
        chosen = {name: case for name, case in cases.items() if tuple(case["options"]) == options}
        tasks = [case["task"] | {"id": name} for name, case in chosen.items()]
        responses = [{"task_id": name, "response": case["response"]} for name, case in chosen.items()]
        status, out, err = cli(
            "score",
            env,
            *("--tasks", write_rows(tmp_path / "tasks.jsonl", tasks)),
            *("--responses", write_rows(tmp_path / "responses.jsonl", responses)),
            *options,
        )
        assert status == 0, err
        rewards |= {line["task_id"]: line["reward"] for line in map(json.loads, out.splitlines())}
    assert cases and [case["kind"] for name, case in cases.items() if rewards[name] != case["want"]] == []
