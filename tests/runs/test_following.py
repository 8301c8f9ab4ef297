"""A run that is going on can be followed, in summary.json and on the progress bar."""

import errno
import json
import random
import time
from importlib import import_module
from statistics import fmean

import pytest

from benchmarks.cache_loads import Load, environment, tasks_of
from rollgym import Engine, Run, ScriptPolicy, Task, ToolEnv, Unavailable
from rollgym.cli import terminal
from rollgym.core.ranges import mean_range
from rollgym.runs import summary_file
from rollgym.runs.episodes import EpisodeFile
from rollgym.runs.summary import Summary
from tests.support import write_rows
from tests.support.runs import episode
from tests.support.serving import until
from tests.support.simulation import SimulatedPolicy, SimulatedServer, Speed, simulate

# `rollgym.cli.run` is also the name of the command's function.
run_command = import_module("rollgym.cli.run")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(summary_file, "_REFRESH_SECONDS", 0.005)
    monkeypatch.setattr(run_command, "_REDRAW_SECONDS", 0.005)


class Paid(ToolEnv):
    """Pays what the task's answer says."""

    async def grade(self, answer):
        if self.task.answer == "fail":
            raise Unavailable("the grader is out")
        return float(self.task.answer)


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def play(folder, env, answers):
    tasks = [Task(id=str(n), prompt="Go.", answer=answer) for n, answer in enumerate(answers)]
    return Run.play(Engine(ScriptPolicy(["<answer>a</answer>"]), env, concurrency=1), tasks, folder)


def command(tmp_path, answers, env=f"{__file__}:Paid"):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "?", "answer": one} for one in answers])
    script = write_rows(tmp_path / "script.jsonl", [{"response": "<answer>a</answer>"}])
    return "run", env, "--tasks", tasks, "--policy", f"script:{script}", "--out", tmp_path / "run"


async def test_the_summary_catches_up_while_a_straggler_blocks_the_event_loop(tmp_path):
    seen = {}

    class Straggling(Paid):
        async def grade(self, answer):
            give_up = time.monotonic() + 30
            while self.task.id == "3" and seen.get("episodes") != 3 and time.monotonic() < give_up:
                seen.update(summary_in(tmp_path))
            return await super().grade(answer)

    run = await play(tmp_path, Straggling, ["1", "0", "fail", "1"])
    assert [seen[name] for name in ("episodes", "failed", "reward_mean", "finished")] == [3, 1, 0.5, False]
    assert run.summary["finished"] and run.summary["wall_seconds"] >= seen["wall_seconds"] > 0


async def test_a_summary_is_written_only_after_its_episodes_are_on_the_disk(tmp_path, monkeypatch):
    synced, sync, write, ahead = [0], EpisodeFile.sync, summary_file.write_json, []

    def counting(self):
        synced.append((tmp_path / "trajectories.jsonl").read_bytes().count(b"\n"))
        sync(self)

    def checking(path, content):
        ahead.append(content["episodes"] > synced[-1])
        write(path, content)

    monkeypatch.setattr(EpisodeFile, "sync", counting)
    monkeypatch.setattr(summary_file, "write_json", checking)
    await play(tmp_path, Paid, ["1"] * 20)
    assert ahead and not any(ahead)


async def test_a_refresh_that_fails_is_reported_once_and_tried_again(tmp_path, monkeypatch, caplog):
    write, failures = summary_file.write_json, [OSError(errno.EIO, "Input/output error")] * 2

    def flaky(path, content):
        if content["episodes"] == 1 and failures:
            raise failures.pop()
        write(path, content)

    class Waiting(Paid):
        async def grade(self, answer):
            await until(lambda: summary_in(tmp_path)["episodes"] == int(self.task.id))
            return 1.0

    monkeypatch.setattr(summary_file, "write_json", flaky)
    assert (await play(tmp_path, Waiting, ["1", "1"])).summary["completed"] == 2
    assert caplog.text.count("is out of date: Input/output error") == 1


@pytest.mark.parametrize("earlier", [3600, None])
def test_a_resume_goes_on_from_the_earlier_reward_and_wall_time(cli, tmp_path, earlier):
    assert "episodes: 3/3 reward 0.500 (1 failed)" in cli(*command(tmp_path, ["1", "0", "fail"]))[2]
    stored = summary_in(tmp_path / "run") | {"wall_seconds": earlier}
    (tmp_path / "run/summary.json").write_text(json.dumps(stored))
    _, out, err = cli(*command(tmp_path, ["1", "0", "fail", "1"]))
    assert "episodes: 3/4 reward 0.500 (1 failed)" in err and "episodes: 4/4 reward 0.667 (1 failed)" in err
    summary = summary_in(tmp_path / "run")
    assert summary["reward_mean"] == 2 / 3
    if earlier:
        assert summary["wall_seconds"] > earlier and "wall time: 1:0" in out
    else:
        assert summary["wall_seconds"] is None and "wall time" not in out


def test_a_log_gets_the_latest_figures_although_no_episode_ends(monkeypatch, tmp_path):
    lines = []

    class Straggling(Paid):
        async def grade(self, answer):
            if self.task.id == "1":
                await until(lambda: summary_in(tmp_path)["episodes"])
                monkeypatch.setattr(terminal, "_LOG_SECONDS", 0)
                await until(lambda: len(lines) == 2)
            return await super().grade(answer)

    monkeypatch.setattr(terminal, "complain", lines.append)
    engine = Engine(ScriptPolicy(["<answer>a</answer>"]), Straggling, concurrency=1)
    run_command.play(engine, [Task(id=str(n), prompt="Go.", answer=str(n)) for n in range(2)], 1, tmp_path)
    assert lines == ["episodes: 0/2", "episodes: 1/2 reward 0.000", "episodes: 2/2 reward 0.500"]


def test_a_terminal_shows_the_reward_beside_the_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "120")
    with terminal.progress_bar("episodes") as update:
        update(5, 9, 2, reward=0.25, paused=3)
    err = capsys.readouterr().err
    assert "━" in err and "reward 0.250 (2 failed, 3 paused)" in err


def test_the_runner_counts_the_episodes_that_wait_for_room(smol):
    load = Load(turns=(8,) * 20, prompt_words=10, reply_tokens=2, result_words=22)
    policy = SimulatedPolicy([SimulatedServer(1100, Speed(0.003, 0.07, 0.004))])

    async def counts():
        async with Engine(policy, environment(load), tokenizer=smol, seed=1) as engine:
            return [engine.runner.paused async for _ in engine.stream(tasks_of(load, 0))]

    paused = simulate(counts())
    assert 0 < paused[0] < 20 and paused[-1] == 0


def test_the_running_figures_are_those_of_the_episodes_that_remain():
    draws, summary = random.Random(0), Summary()
    rewards = [draws.choice([None, draws.random(), -draws.random()]) for _ in range(50)]
    summary.add(episode("gone", 1e18))
    for task, reward in enumerate(rewards):
        summary.add(episode(task, reward))
    summary.forget(episode("gone", 1e18))
    assert summary.reward_mean == fmean(reward for reward in rewards if reward is not None)
    assert summary.to_dict()["reward_range"] == mean_range(rewards)._asdict()
