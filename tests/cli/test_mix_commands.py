"""One file of routes serves every command."""

import io
import json
import shutil
from pathlib import Path

import pytest
import yaml

from rollgym import AgentEnv, check_env, make_env
from tests.support import ROOT, mixed, read_run, write_rows
from tests.support.games import throws_of


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Without math, whose sandbox is slow to start."""
    monkeypatch.chdir(tmp_path)
    routes = mixed.routes(tmp_path)
    del routes["*gsm8k"]
    routes["words"]["env"] = "reverse.py:Reverse"
    save(routes)
    write_rows(tmp_path / "rows.jsonl", [mixed.ROWS[0], *mixed.ROWS[2:]])
    mixed.script(tmp_path)
    return routes


def save(routes):
    Path("routes.yaml").write_text(yaml.safe_dump(routes))


MIX = ("mix", "--set", "routes=routes.yaml", "--tasks", "rows.jsonl")
RUN = ("run", *MIX, "--policy", "script:script.jsonl", "--out", "run")


def rewards(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return {name: tally["reward_mean"] for name, tally in summary["environments"].items()}


def test_a_run_reports_each_environment_and_resumes_only_under_the_same_routes(cli, project, tmp_path):
    assert cli(*RUN)[0] == 0
    assert rewards(tmp_path / "run") == {"search-r1": 1, "Reverse": 1, "Dice": 300 + sum(throws_of(3))}
    first = read_run(tmp_path / "run")
    assert cli(*RUN, "-n", 2)[0] == 0
    assert read_run(tmp_path / "run")[:3] == first and len(read_run(tmp_path / "run")) == 6
    for command in ("audit", "report", "best-of"):
        assert cli(command, "run")[0] == 0
    sections = cli("signal", "run")[1].split("environment")[1:]
    assert [(part.split()[0], "letters" in part) for part in sections[:2]] == [
        ("Dice", False),
        ("Reverse", True),
    ]

    project["nq"]["options"]["top_k"], project["nq"]["limits"]["turns"] = 2, 4
    save(project | {"more": project["dice"]})
    status, _, err = cli(*RUN, "-n", 2)
    assert status == 2
    assert [line.strip() for line in err.splitlines()[1:]] == [
        "route 'nq': limits.turns was 3 and is now 4",
        "route 'nq': options.top_k was 1 and is now 2",
        "the route 'more' was added",
    ]


def test_a_routes_edited_code_is_noticed_and_regrade_applies_it_to_that_route_alone(cli, project, tmp_path):
    assert cli(*RUN)[0] == 0
    (tmp_path / "reverse.py").write_text(mixed.REVERSE.replace("Reward(right", "Reward(right / 2"))
    assert "the environment code changed" in cli(*RUN)[2]
    assert cli("regrade", "run", "--out", "again", "--set", "routes=routes.yaml")[0] == 0
    assert rewards(tmp_path / "again") == rewards(tmp_path / "run") | {"Reverse": 0.5}

    project["nq"]["options"]["format_reward"] = 0.25
    save(project)
    assert cli("regrade", "again", "--out", "third", "--set", "routes=routes.yaml")[0] == 0
    assert rewards(tmp_path / "third") == rewards(tmp_path / "again") | {"search-r1": 0.75}
    project["nq"]["limits"]["turns"] = 1
    save(project)
    assert "not those that the run" in cli("regrade", "run", "--out", "x", "--set", "routes=routes.yaml")[2]
    assert "must be for the same sources" in cli("regrade", "run", "--out", "x", "--env", "math")[2]


def test_a_row_without_a_route_stops_a_run_before_any_episode(cli, project, tmp_path):
    write_rows(tmp_path / "rows.jsonl", mixed.ROWS)
    status, _, err = cli(*RUN)
    assert status == 2 and "line 2: no route" in err and not (tmp_path / "run").exists()


def test_score_probe_play_and_check_env_go_by_the_same_routes(cli, project, tmp_path, monkeypatch):
    responses = [{"task_id": "0", "source": source, "response": "desserts"} for source in ("words", "nq")]
    (tmp_path / "config.json").write_text(json.dumps({"options": {"routes": project}, "tasks": "rows.jsonl"}))
    out = cli(
        "score", "mix", "--config", "config.json", "--responses", write_rows(tmp_path / "r.jsonl", responses)
    )[1]
    scores = [(line["environment"], line["reward"]) for line in map(json.loads, out.splitlines())]
    assert scores == [("Reverse", 1), ("search-r1", 0)]

    status, out, _ = cli("probe", *MIX, "--json")
    gamed = {source: counts["gamed"] for source, counts in json.loads(out)["sources"].items()}
    assert (status, gamed) == (1, {"dice": 1, "nq": 0, "words": 0})
    assert "is an input" in cli("probe", *MIX, "--clean", "routes.yaml")[2]

    with pytest.raises(AssertionError, match=r"route 'Dice': .*junk") as failed:
        check_env(make_env("mix", routes="routes.yaml"), "rows.jsonl")
    assert "Reverse" not in str(failed.value) and "search-r1" not in str(failed.value)

    monkeypatch.setattr("sys.stdin", io.StringIO("desserts\n"))
    assert "reward 1.0" in cli("play", *MIX, "--task", "words/0")[1]


def test_votes_use_maths_equality_only_on_maths_route(cli, project, tmp_path):
    save({"sums": {"env": "math"}, "nq": project["nq"]})
    write_rows(
        tmp_path / "rows.jsonl", [{"source": s, "question": "Half?", "answer": "0.5"} for s in ("sums", "nq")]
    )
    mixed.script(tmp_path, sums=["\\boxed{0.5}"])
    assert cli(*RUN, "-n", 3)[0] == 0
    answers = ["7", "0.5", "1/2"]
    episodes = [e | {"answer": answers[e["sample"]]} for e in read_run(tmp_path / "run")]
    write_rows(tmp_path / "run/trajectories.jsonl", episodes)
    assert cli("best-of", "run", "--winners", "won.jsonl", "--rule", "majority")[0] == 0
    won = map(json.loads, (tmp_path / "won.jsonl").read_text().splitlines())
    assert {line["source"]: line["sample"] for line in won} == {"nq": 0, "sums": 1}


def test_a_stored_mix_and_a_resumed_recording_still_open(cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/formats/mix", tmp_path / "mix")
    monkeypatch.chdir(tmp_path / "mix")
    assert cli(*RUN, "-n", 2)[0] == 0
    assert rewards(tmp_path / "mix/run") == {"closed-book": 0, "search-r1": 1}
    assert "audit passed: 2 episodes" in cli("audit", "recorded")[1]
    assert [episode["launch"] for episode in read_run(tmp_path / "mix/recorded")] == [1, 2]


class Idle(AgentEnv):
    async def solve(self, task, endpoint):
        return 0


def test_an_agents_route_is_skipped_by_probe_and_check_env(cli, project, tmp_path, caplog):
    save({"words": project["words"], "*": {"env": f"{__name__}:Idle"}})
    write_rows(tmp_path / "rows.jsonl", mixed.ROWS[1:3])
    check_env(make_env("mix", routes="routes.yaml"), "rows.jsonl")
    assert "route 'Idle' has an agent" in caplog.text
    status, out, err = cli("probe", *MIX, "--json")
    probed = {source: counts["probed"] for source, counts in json.loads(out)["sources"].items()}
    assert (status, probed) == (0, {"openai/gsm8k": 0, "words": 1})
    assert "route 'Idle' is not probed" in err
