"""Whatever stops a run, the same command ends with each episode once."""

import json
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
from aiohttp import web

from rollgym.runs.folder import RunFolder
from tests.support import QUESTIONS, read_run, write_rows
from tests.support.serving import reset


@pytest.fixture
def command(servers, tmp_path):
    model, retriever = servers

    def command(*more, out="run", tasks=QUESTIONS):
        places = [
            "--tasks",
            tasks,
            "--out",
            tmp_path / out,
            "--policy",
            model.url,
            "--set",
            f"retriever={retriever.url}",
        ]
        return list(map(str, ["run", "search-r1", *places, "--seed", 0, "--concurrency", 16, *more]))

    return command


def timeless(folder):
    episodes = read_run(folder)
    for timed in (one for episode in episodes for one in (episode, *episode["segments"])):
        del timed["seconds"]
    return sorted(episodes, key=lambda episode: (episode["task_id"], episode["sample"]))


def start(arguments, **settings):
    return subprocess.Popen(
        [sys.executable, "-m", "rollgym", *arguments], stderr=subprocess.PIPE, text=True, **settings
    )


def wait_for_lines(process, folder, count):
    path = folder / "trajectories.jsonl"
    while not (path.exists() and path.read_bytes().count(b"\n") >= count):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_faults_and_a_kill_give_the_same_trajectories_as_a_clean_run(cli, servers, command, tmp_path):
    assert cli(*command("-n", 16, out="clean"))[0] == 0
    model, retriever = servers
    dice, struck = random.Random(0), []
    faults = [
        lambda request, reply: reset(request),
        lambda request, reply: web.json_response({"error": "slow down"}, status=429),
        lambda request, reply: web.json_response({"error": {"message": "out of memory"}}, status=500),
        lambda request, reply: web.Response(status=502, text="<html>Bad Gateway</html>"),
        lambda request, reply: web.json_response({"object": "error", "message": "full"}, status=503),
        lambda request, reply: web.Response(body=b'{"result": [[{"document": {"con'),
    ]
    model_faults = [
        *faults,
        lambda request, reply: reply["meta_info"].update(
            finish_reason={"type": "stop", "matched": "NaN happened"}
        ),
        lambda request, reply: reply["meta_info"].update(
            finish_reason={"type": "abort"}, output_token_logprobs=[]
        ),
    ]

    def one_in_five(kinds):
        def fault(request, reply):
            struck.append(dice.choice(kinds) if dice.random() < 0.2 else None)
            return struck[-1] and struck[-1](request, reply)

        return fault

    model.fault, retriever.fault = one_in_five(model_faults), one_in_five(faults)
    with start(command("-n", 16)) as process:
        wait_for_lines(process, tmp_path / "run", 40)
        process.kill()
    assert (tmp_path / "run/trajectories.jsonl").read_bytes().count(b"\n") < 128
    assert cli(*command("-n", 16))[0] == 0
    assert set(struck) == {None, *model_faults}
    assert len(timeless(tmp_path / "run")) == 128 and timeless(tmp_path / "run") == timeless(
        tmp_path / "clean"
    )


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.real
def test_an_interrupt_aborts_running_requests_and_resumes(cli, servers, command, tmp_path, interrupt):
    model, _ = servers
    model.fault = lambda request, reply: setattr(model, "stall_after", 1) if len(model.bodies) > 60 else None
    # A shell starts its background jobs with SIGINT ignored.
    on_sigint = signal.SIG_DFL if interrupt == signal.SIGINT else signal.SIG_IGN
    with start(command("-n", 8), preexec_fn=lambda: signal.signal(signal.SIGINT, on_sigint)) as process:
        wait_for_lines(process, tmp_path / "run", 1)
        while len(model.running) < 16:
            time.sleep(0.01)
        process.send_signal(interrupt)
        err = process.stderr.read()
    assert process.returncode == 1 and "the same command resumes" in err and "Traceback" not in err
    assert len(model.aborted) == 16
    model.fault, model.stall_after = lambda request, reply: None, None
    assert cli(*command("-n", 8))[0] == 0
    assert (
        len({(e["task_id"], e["sample"]) for e in read_run(tmp_path / "run")})
        == len(read_run(tmp_path / "run"))
        == 64
    )


def test_a_full_disk_stops_the_run_with_a_message_and_loses_nothing(cli, command, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with start(command("-n", 4), preexec_fn=small_disk) as process:
        err = process.stderr.read()
    assert process.returncode == 1 and "the same command resumes" in err and "Traceback" not in err
    whole_lines, _, torn = (tmp_path / "run/trajectories.jsonl").read_bytes().rpartition(b"\n")
    assert whole_lines and torn
    assert cli(*command("-n", 4))[0] == 0
    assert (tmp_path / "run/trajectories.jsonl").read_bytes().startswith(whole_lines)
    assert len(read_run(tmp_path / "run")) == 32


def test_a_low_open_file_limit_slows_a_run_but_fails_nothing(servers, command, tmp_path):
    servers[1].delay = 0.05

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    with start(command("-n", 40, "--concurrency", 320), preexec_fn=few_files) as process:
        err = process.stderr.read()
    assert process.returncode == 0 and "trying again" not in err and len(read_run(tmp_path / "run")) == 320


@pytest.mark.parametrize("cut, played", [(0, 0), (1, 0), (2, 1), (500, 1)])
@pytest.mark.real
def test_only_a_torn_line_is_played_again(cli, servers, command, tmp_path, cut, played):
    cli(*command())
    before, path = timeless(tmp_path / "run"), tmp_path / "run/trajectories.jsonl"
    path.write_bytes(path.read_bytes()[: -cut or None])
    servers[0].headers.clear()
    assert cli(*command())[0] == 0
    assert len({headers["X-SMG-Routing-Key"] for headers in servers[0].headers}) == played
    assert timeless(tmp_path / "run") == before and path.read_bytes().endswith(b"\n")


def test_failed_episodes_stay_out_of_the_mean_and_are_played_again(cli, servers, command, tmp_path):
    servers[1].fault = lambda request, number: web.Response(status=404) if number in (2, 3, 4) else None
    status, _, err = cli(*command())
    assert status == 1 and "3 of 8 episodes failed" in err
    good = [episode for episode in read_run(tmp_path / "run") if episode["status"] != "failed"]
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["failed"], summary["per_episode"]["turns"] >= 2) == (3, True)
    assert summary["reward_mean"] == sum(episode["reward"] for episode in good) / 5
    assert cli(*command())[0] == 0
    assert read_run(tmp_path / "run")[:5] == good and len(read_run(tmp_path / "run")) == 8
    assert json.loads((tmp_path / "run/summary.json").read_text())["failed"] == 0


def test_a_lasting_outage_stops_the_run(cli, servers, command, tmp_path):
    servers[0].fault = lambda request, reply: web.json_response({"error": "no workers"}, status=503)
    status, _, err = cli(*command("-n", 100, "--patience", 0, "--max-failures", 5))
    assert status == 1 and "5 failed episodes in a row" in err and "no workers" in err
    assert len(read_run(tmp_path / "run")) == 5


def test_a_changed_run_is_refused_with_what_changed(cli, command, tmp_path):
    rows = [{"question": "?", "answer": "x"}]
    tasks = write_rows(tmp_path / "t.jsonl", rows)
    cli(*command(tasks=tasks))
    before = {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    write_rows(tasks, [rows[0] | {"answer": "y"}])
    status, _, err = cli(*command("--temperature", 0.5, "--set", "top_k=1", tasks=tasks))
    assert status == 2 and "the tasks changed" in err and "options.top_k was 3 and is now 1" in err
    assert "sampling.temperature was 1.0 and is now 0.5" in err
    assert {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before


def test_changed_code_is_refused_and_no_secret_is_stored(cli, servers, tmp_path, monkeypatch):
    model, _ = servers
    monkeypatch.setenv("ROLLGYM_API_KEY", "s3cret")
    model.api_key = "s3cret"
    code = (
        "import msgspec, rollgym, my_grader\n"
        "class Mine(rollgym.ToolEnv):\n"
        "    class Options(msgspec.Struct): api_key: str; url: str; answer_key: str = 'a'\n"
        "    async def grade(self, answer): return 1\n"
    )
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "my_grader.py").write_text("STRICT = True")
    secrets = ["--set", "api_key=s3cret", "--set", "url=https://me:s3cret@example.com/a?key=s3cret"]
    places = ["--tasks", QUESTIONS, "--policy", model.url, "--out", tmp_path / "run"]
    command = ["run", f"{tmp_path}/mine.py:Mine", *places, *secrets]
    assert cli(*command)[0] == cli(*command)[0] == 0
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "run").iterdir())
    assert "options.answer_key was" in cli(*command, "--set", "answer_key=b")[2]
    for path in (tmp_path / "mine.py", tmp_path / "my_grader.py"):
        before = path.read_text()
        path.write_text(f"{before}\nCHANGED = 1")
        status, _, err = cli(*command)
        assert status == 2 and "the environment code changed" in err
        path.write_text(before)


def test_a_second_writer_and_a_strangers_folder_are_refused(cli, command, tmp_path):
    with RunFolder(tmp_path / "run"), start(command()) as process:
        assert "another process is writing" in process.stderr.read()
    assert process.returncode == 2
    (tmp_path / "run/notes.txt").write_text("mine")
    status, _, err = cli(*command())
    assert status == 2 and "neither empty nor a run folder" in err
