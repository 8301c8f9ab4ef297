"""A run finishes, or says that it did not."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, read_run, write_rows
from tests.support.misbehaving import TURNS

ENV = "tests.support.misbehaving:Misbehaving"


@pytest.fixture
def command(tmp_path):
    script = write_rows(tmp_path / "script.jsonl", [{"response": TURNS}])

    def command(questions, *more, env=ENV):
        rows = [{"id": question, "question": question.rstrip("0123456789")} for question in questions]
        tasks = write_rows(tmp_path / "tasks.jsonl", rows)
        places = ["--tasks", tasks, "--policy", f"script:{script}", "--out", tmp_path / "run"]
        return list(map(str, ["run", env, *places, *more]))

    return command


def start(arguments, **settings):
    command = [sys.executable, "-m", "rollgym", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=ROOT, **settings
    )


def stored(folder, name):
    return json.loads((folder / "run" / f"{name}.json").read_text())


def keys(folder):
    return sorted((episode["task_id"], episode["sample"]) for episode in read_run(folder / "run"))


def test_a_stopped_run_is_marked_unfinished_and_skipping_finishes_it(cli, command, tmp_path):
    questions = ["fine1", "exit in astep", "fine2"]
    with pytest.raises(RuntimeError, match=r"sys\.exit\(0\)"):
        cli(*command(questions, "--concurrency", 1))
    assert (stored(tmp_path, "summary")["finished"], stored(tmp_path, "summary")["planned"]) == (False, 3)
    assert "is unfinished: it has 1 of 3" in cli("report", tmp_path / "run", "--html", tmp_path / "a.html")[1]
    assert "is unfinished" in (tmp_path / "a.html").read_text()
    status, _, err = cli(*command(questions, "--on-error", "skip"))
    assert status == 1 and "1 of 3 episodes failed" in err and stored(tmp_path, "summary")["finished"]
    assert json.loads(cli("report", tmp_path / "run", "--json")[1])["runs"][0]["finished"] is True


def test_a_traceback_that_quotes_the_model_prints_no_escape_code(command, tmp_path):
    (tmp_path / "env.py").write_text(
        "import rollgym\n"
        "class Quoting(rollgym.ToolEnv):\n"
        "    async def grade(self, answer): raise ValueError(chr(27) + '[2J')\n"
    )
    with start(command(["fine"], env=f"{tmp_path}/env.py:Quoting")) as process:
        err = process.stderr.read()
    assert process.returncode == 1 and "Traceback" in err and "\\x1b[2J" in err and "\x1b" not in err


def test_a_hung_thread_holds_up_neither_the_run_nor_its_exit(command, tmp_path):
    questions = [*(f"hang a thread in grade{n}" for n in range(40)), "fine"]
    with start(command(questions, "--max-episode-seconds", 1, "--max-failures", 99)) as process:
        err = process.stderr.read()
    assert process.returncode == 1 and "40 of 41 episodes failed" in err


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.real)])
@pytest.mark.real
def test_a_signal_ends_a_run_whose_loop_is_blocked(command, tmp_path, number):
    arguments = command(["fine", "block in grade"], "--concurrency", 1)
    with start(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.stderr.readline().strip() != "blocking":
            assert process.poll() is None
        process.send_signal(number)
        err = process.stderr.read()
    summary = stored(tmp_path, "summary")
    assert process.returncode == 1 and "the same command resumes" in err
    assert (summary["finished"], summary["episodes"]) == (False, 1)


def test_a_failure_stays_recorded_until_it_is_played_again_and_new_tasks_go_first(cli, command, tmp_path):
    bad = [f"outage in astep{n}" for n in range(4)]
    for _ in range(3):
        assert cli(*command([*bad, "fine"], "--max-failures", 3, "--concurrency", 1))[0] == 1
    assert keys(tmp_path) == sorted((question, 0) for question in [*bad, "fine"])
    assert (stored(tmp_path, "summary")["failed"], stored(tmp_path, "summary")["finished"]) == (4, True)
    assert not any(line.startswith(" ") for line in (tmp_path / "run/trajectories.jsonl").open())


def test_a_resume_needs_no_room_for_a_second_copy(cli, command, tmp_path, monkeypatch):
    arguments = command(["outage in astep", *(f"fine{n}" for n in range(20))], "--concurrency", 1)
    cli(*arguments)
    path = tmp_path / "run/trajectories.jsonl"
    before = path.stat()
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10_000}))
    assert cli(*arguments)[0] == 1
    assert path.stat().st_ino == before.st_ino and len(keys(tmp_path)) == len(set(keys(tmp_path))) == 21
    assert cli("audit", tmp_path / "run")[0] == cli("report", tmp_path / "run")[0] == 0


def test_a_kill_between_a_replay_and_the_erasing_of_its_failure_leaves_one(cli, command, tmp_path):
    cli(*command(["fine"]))
    [good] = read_run(tmp_path / "run")
    write_rows(tmp_path / "run/trajectories.jsonl", [good | {"status": "failed", "reward": None}, good, good])
    assert cli(*command(["fine"]))[0] == 0 and read_run(tmp_path / "run") == [good]


@pytest.mark.parametrize("released", [False, True])
def test_a_run_grows_by_samples_and_tasks_but_does_not_shrink_or_change(cli, command, tmp_path, released):
    cli(*command(["fine1", "fine2"]))
    first = read_run(tmp_path / "run")
    if released:
        (tmp_path / "run/.tasks.npy").unlink()
    grown = ["fine1", "fine2", "fine0"] if released else ["fine0", "fine1", "fine2"]
    assert cli(*command(grown, "-n", 2, "--top-p", 0.5))[0] == 2
    assert cli(*command(["fine1", "fine3", "fine4"]))[0] == 2
    assert cli(*command(grown, "-n", 2))[0] == 0
    assert read_run(tmp_path / "run")[:2] == first and len(set(keys(tmp_path))) == len(keys(tmp_path)) == 6
    [entry] = stored(tmp_path, "run")["history"]
    assert entry["after_episodes"] == 2 and "n was 1 and is now 2" in entry["changes"]
    assert cli(*command(grown))[0] == cli(*command(grown[:2], "-n", 2))[0] == 2


def test_mended_code_resumes_only_when_the_user_says_so(cli, command, tmp_path):
    code = (
        "import rollgym\n"
        "class Mine(rollgym.ToolEnv):\n"
        "    async def grade(self, answer): return 1 / (self.task.id != 'fine2')\n"
    )
    (tmp_path / "mine.py").write_text(code)
    arguments = command(
        ["fine1", "fine2"], "--concurrency", 1, "--max-turns", 1, env=f"{tmp_path}/mine.py:Mine"
    )
    with pytest.raises(ZeroDivisionError):
        cli(*arguments)
    (tmp_path / "mine.py").write_text(code.replace("!= 'fine2'", "!= ''"))
    status, _, err = cli(*arguments)
    assert status == 2 and "--code-changed" in err
    assert cli(*arguments, "--code-changed", "--top-p", 0.5)[0] == 2
    assert cli(*arguments, "--code-changed")[0] == cli(*arguments)[0] == 0
    assert stored(tmp_path, "run")["history"] == [
        {"after_episodes": 1, "changes": ["the environment code changed"]}
    ]


def test_a_folder_with_no_episode_takes_new_settings(cli, command, tmp_path):
    with pytest.raises(KeyError):
        cli(*command(["raise in areset"]))
    assert cli(*command(["fine"], "--top-p", 0.5))[0] == 0
    assert stored(tmp_path, "run")["settings"]["sampling"]["top_p"] == 0.5
