import json
import subprocess
import sys

import pytest

from tests.support import CORPUS, QUESTIONS, read_run, write_rows
from tests.support.serving import free_port

TURNS = ["<think>a</think><search>capital</search>", "<think>b</think><answer>Corvane</answer>"]


@pytest.fixture
def run(cli, tmp_path):
    script = write_rows(tmp_path / "script.jsonl", [{"response": TURNS}])

    def run(*more, env="search-r1", tasks=QUESTIONS, policy=f"script:{script}"):
        flags = [
            "--tasks",
            tasks,
            "--policy",
            policy,
            "--out",
            tmp_path / "run",
            "--set",
            f"retriever={CORPUS}",
        ]
        return cli("run", env, *flags, *more)

    return run


@pytest.fixture
def score(cli, tmp_path):
    def score(rows, *more):
        responses = write_rows(tmp_path / "responses.jsonl", rows)
        status, out, err = cli("score", "search-r1", "--tasks", QUESTIONS, "--responses", responses, *more)
        return status, list(map(json.loads, out.splitlines())), err

    return score


def test_run_writes_the_folder_and_prints_a_table(run, cli, tmp_path):
    status, out, err = run("-n", 2, "--limit", 4)
    assert status == 0 and "reward_mean" in out and "0.250" in out and "8/8" in err
    episodes = read_run(tmp_path / "run")
    assert sorted((e["task_id"], e["sample"]) for e in episodes) == [
        (f"demo-{n}", s) for n in range(4) for s in (0, 1)
    ]
    for episode in episodes:
        assert {"source", "status", "reason", "reward", "metrics", "prompt_ids"} <= episode.keys()
        assert len(episode["response_ids"]) == len(episode["loss_mask"]) == len(episode["logprobs"])
        assert all({"origin", "start", "end", "text", "seconds"} <= s.keys() for s in episode["segments"])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["episodes"], summary["failed"], summary["reward_mean"]) == (8, 0, 0.25)
    assert json.loads((tmp_path / "run/run.json").read_text())["format"] == 1
    status, out, _ = cli("audit", tmp_path / "run")
    assert status == 0 and "audit passed: 8 episodes" in out and "unchecked" in out


def test_tasks_are_counted_by_source_and_a_lone_source_is_named(run, tmp_path):
    rows = [{"id": n, "source": source, "question": "?", "answer": "x"} for source, n in ("a1", "a2", "b1")]
    tasks = write_rows(tmp_path / "t.jsonl", rows)
    for _ in range(2):  # the second time, from the stored episodes
        table = [line.split() for line in run("-n", 2, tasks=tasks)[1].splitlines()]
        assert ["a", "b", "all"] in table and ["tasks", "2", "1", "3"] in table
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert [part["tasks"] for part in (summary, *summary["sources"].values())] == [3, 2, 1]
    table = [
        line.split() for line in run("--limit", 2, "--out", tmp_path / "cut", tasks=tasks)[1].splitlines()
    ]
    assert ["a"] in table and ["tasks", "2"] in table


def test_a_local_models_run_is_audited_and_damage_is_located(run, cli, tmp_path, tiny_model):
    folder = tmp_path / "run"
    assert run("--max-turn-tokens", 20, "--temperature", 0.8, "--seed", 0, policy=f"hf:{tiny_model}")[0] == 0
    status, out, _ = cli("audit", folder, "--model", tiny_model)
    episodes = read_run(folder)
    assert (
        status == 0
        and f"{sum(sum(e['loss_mask']) for e in episodes)} recomputed" in out
        and "unchecked" not in out
    )
    episodes[2]["logprobs"][0] -= 0.01
    write_rows(folder / "trajectories.jsonl", episodes)
    status, out, _ = cli("audit", folder, "--model", tiny_model)
    assert status == 1 and f"task {episodes[2]['task_id']}, sample 0 (line 3), position 0" in out


def test_audit_needs_telling_which_weight_version_the_model_is(run, cli, tmp_path, tiny_model):
    run("--max-turn-tokens", 5, "--limit", 2, "--temperature", 0, policy=f"hf:{tiny_model}")
    episodes = read_run(tmp_path / "run")
    for version, episode in enumerate(episodes):
        episode["segments"][0]["weight_versions"] = [{"version": str(version), "start": 0, "end": 5}]
    episodes[0]["logprobs"][0] -= 1
    write_rows(tmp_path / "run/trajectories.jsonl", episodes)
    audit = ["audit", tmp_path / "run", "--model", tiny_model]
    assert "--weight-version" in cli(*audit)[1]
    assert [cli(*audit, "--weight-version", version)[0] for version in "012"] == [1, 0, 2]


def test_audit_fails_on_a_repeated_or_garbled_line(run, cli, tmp_path):
    run("--limit", 1)
    path = tmp_path / "run/trajectories.jsonl"
    line = path.read_text()
    for content, message in [(line * 2, "stored twice"), ("{}\n" + line, "line 1: not a valid trajectory")]:
        path.write_text(content)
        status, out, _ = cli("audit", tmp_path / "run")
        assert status == 1 and message in out


def test_flags_override_the_config_file(run, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text("n: 3\nlimit: 1\nmax-turns: 1\nset: {top_k: 2, examples: 1}\n")
    assert run("--config", config, "-n", 2, "--set", "top_k=5")[0] == 0
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["n"], settings["task_count"], settings["limits"]["turns"]) == (2, 1, 1)
    assert (settings["options"]["top_k"], settings["options"]["examples"]) == (5, 1)
    config.write_text("max_turn: 1")
    status, _, err = run("--config", config)
    assert status == 2 and "no setting 'max_turn'" in err


@pytest.mark.parametrize(
    "more, changes, message",
    [
        ((), {"tasks": "missing.jsonl"}, "missing.jsonl: no such file"),
        ((), {"tasks": CORPUS}, "line 1: no question"),
        ((), {"env": "serch"}, "no environment 'serch'"),
        ((), {"policy": "gpt"}, "a policy is http://"),
        ((), {"policy": f"http://127.0.0.1:{free_port()}"}, "cannot reach the SGLang server"),
        (("--set", "colour=red"), {}, "no option 'colour'"),
        (("--set", "top_k"), {}, "takes KEY=VALUE"),
        (("--temperature", "-1"), {}, "temperature must be 0 or more"),
        (("--tokenizer", "/no/such"), {}, "cannot load the tokenizer"),
        (("--calls", "hermes"), {}, "ignores tools="),
        (("-n", "0"), {}, "Invalid value for '-n'"),
    ],
)
def test_bad_input_exits_with_2_before_any_episode(run, tmp_path, more, changes, message):
    status, out, err = run(*more, **changes)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err
    assert not (tmp_path / "run/run.json").exists()


def test_text_from_files_cannot_drive_the_terminal(run, tmp_path):
    rows = [{"question": "?", "answer": "x", "source": source} for source in ("\x1b[2J[bold]", "b")]
    _, out, _ = run(tasks=write_rows(tmp_path / "t.jsonl", rows))
    assert "\x1b" not in out and "\\x1b[2J[bold]" in out


def test_score_grades_turns_or_text_in_order_with_no_retriever(score):
    logged = "\n\n<information></information><answer>Corvane</answer></information>\n\n"
    responses = [
        (TURNS, 1, 1),
        ("".join(TURNS), 1, 1),
        (logged.join(TURNS), 1, 1),
        (TURNS[0] + logged, 0, 0),
        (["".join(TURNS)], 0, 0),
        ("<answer>no</answer><answer>Corvane</answer>", 0, 0),
        ("", 0, 0),
    ]
    status, results, _ = score([{"task_id": "demo-1", "response": r, "note": 1} for r, _, _ in responses])
    assert status == 0 and all(result.keys() == {"task_id", "reward", "metrics"} for result in results)
    assert [(r["reward"], r["metrics"]["format_valid"]) for r in results] == [case[1:] for case in responses]


def test_score_needs_a_source_where_ids_repeat(score, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [{"id": "demo-1", "question": "?", "answer": "x"}])
    row = {"task_id": "demo-1", "response": "<answer>x</answer>"}
    _, results, _ = score([row | {"source": "other"}, row | {"source": "demo"}], "--tasks", other)
    assert [result["reward"] for result in results] == [1, 0]
    status, results, err = score([row], "--tasks", other)
    assert (status, results) == (2, []) and "is in demo, other" in err


@pytest.mark.parametrize(
    "row, message",
    [
        ({"task_id": "9", "response": ""}, "no task has the id '9'"),
        ({"task_id": "demo-1"}, "`response` must be"),
    ],
)
def test_score_names_a_bad_row_before_printing_any(score, row, message):
    status, results, err = score([{"task_id": "demo-1", "response": ""}, row])
    assert (status, results) == (2, []) and f"line 2: {message}" in err


def test_an_index_made_by_the_command_serves_a_run(run, cli, tmp_path):
    assert cli("index", CORPUS, "--out", tmp_path / "index")[:2] == (
        0,
        f"indexed 16 passages into {tmp_path}/index\n",
    )
    assert cli("index", QUESTIONS, "--out", tmp_path / "index")[0] == 2
    assert run("--limit", 1, "--set", f"retriever={tmp_path}/index")[0] == 0
    assert "Its capital is Corvane" in read_run(tmp_path / "run")[0]["segments"][1]["text"]


def test_help_loads_nothing_heavy():
    program = "import sys, rollgym.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "typer" in loaded and not loaded & {"torch", "transformers", "aiohttp", "pyarrow"}
