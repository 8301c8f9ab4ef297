import asyncio
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from rollgym import Engine, Limits, Refused, Run, ScriptPolicy, make_env
from rollgym.sandboxes import local
from rollgym.sandboxes.engines import open_engine
from tests.support import write_rows
from tests.support.task_folders import (
    SOLVE,
    WRITER,
    left_behind,
    podman,
    reward_of,
    turns_of,
    write_task,
)

pytestmark = [pytest.mark.containers, pytest.mark.usefixtures("nothing_is_left")]


def episodes_of(folder):
    return list(Run(folder).trajectories())


def start_run(task, out, *commands):
    script = write_rows(out.with_suffix(".jsonl"), [{"response": [*turns_of(commands), "Done."]}])
    arguments = ["run", "terminal", "--tasks", task, "--policy", f"script:{script}", "--out", out]
    return subprocess.Popen(
        [sys.executable, "-m", "rollgym", *map(str, arguments)],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    )


def new_container(known):
    for _ in range(300):
        if names := set(podman("ps", "--quiet", "--filter", "label=rollgym")) - known:
            return names.pop()
        time.sleep(0.2)
    raise AssertionError("no container started")


def test_three_processes_build_an_image_once_and_say_so(tmp_path):
    task = write_task(tmp_path / "task", docker=f"RUN sleep 3; echo {os.urandom(8).hex()}")
    runs = [start_run(task, tmp_path / f"run{n}", SOLVE) for n in range(3)]
    told = [run.communicate()[1] for run in runs]
    assert [run.returncode for run in runs] == [0] * 3
    assert sum("building" in text for text in told) == 1


async def test_a_changed_folder_is_built_anew(tmp_path):
    for number, expected in ((41, 0), (42, 1)):
        task = write_task(tmp_path, docker="COPY n /app/answer", files={"environment/n": f"{number}\n"})
        assert (await reward_of(task)).value == expected


async def test_a_build_keeps_to_its_time_limit(tmp_path):
    with pytest.raises(Refused, match="took over its 2 s: STEP 3/3: RUN sleep 61"):
        await reward_of(write_task(tmp_path, toml="build_timeout_sec = 2", docker="RUN sleep 61"))
    assert subprocess.run(["pgrep", "-xf", "sleep 61"]).returncode == 1


async def test_the_next_start_removes_what_a_killed_run_left_and_spares_a_live_one(tmp_path):
    task, known = write_task(tmp_path / "task"), set(podman("ps", "--quiet"))
    live = start_run(task, tmp_path / "live", "until [ -e /go ]; do sleep 0.1; done", SOLVE)
    spared = new_container(known)
    killed = start_run(task, tmp_path / "killed", "sleep 99")
    orphan = new_container(known | {spared})
    killed.kill()
    killed.communicate()
    assert orphan in left_behind()
    async with open_engine():
        assert orphan not in left_behind() and spared in left_behind()
    podman("exec", spared, "touch", "/go")
    live.communicate()
    assert [episode.reward for episode in episodes_of(tmp_path / "live")] == [1]


def test_sigterm_leaves_nothing(tmp_path):
    known = set(podman("ps", "--quiet"))
    run = start_run(write_task(tmp_path / "task"), tmp_path / "run", "sleep 99")
    name = new_container(known)
    run.terminate()
    assert "interrupted" in run.communicate()[1] and name not in left_behind()


@pytest.mark.parametrize("limit", ["memory", "count"])
async def test_no_more_start_than_fit_and_the_wait_costs_no_episode_its_time(tmp_path, monkeypatch, limit):
    total_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    monkeypatch.setattr(local, "_MEMORY_SHARE", 600 / total_mb)
    env = make_env("terminal", **({"max_containers": 1} if limit == "count" else {}))
    [task] = env.read_tasks(write_task(tmp_path, toml="[agent]\ntimeout_sec = 4"))
    known, counts = set(podman("ps", "--quiet")), set()
    policy = ScriptPolicy([*turns_of(["sleep 1", SOLVE]), "Done."])
    # Two engines, which share only the machine.
    async with (
        Engine(policy, env, limits=Limits(deadline=4)) as one,
        Engine(policy, env, limits=Limits(deadline=4)) as other,
    ):
        playing = asyncio.gather(*(engine.run(task, sample=n) for engine in (one, other) for n in range(3)))
        while not playing.done():
            counts.add(len(set(await asyncio.to_thread(podman, "ps", "--quiet")) - known))
            await asyncio.sleep(0.3)
    assert max(counts) == (1 if limit == "count" else 2)
    assert [(episode.status, episode.reward) for episode in playing.result()] == [("completed", 1)] * 6


async def test_a_task_that_cannot_fit_is_refused_before_its_build(tmp_path):
    with pytest.raises(Refused, match="does not fit"):
        await reward_of(write_task(tmp_path, toml="cpus = 4096", docker="RUN false"))


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Docker's client, with podman's service in place of the daemon."""
    if not shutil.which("docker"):
        pytest.skip("needs the docker command")
    address = f"unix://{tmp_path}/s"
    monkeypatch.setenv("DOCKER_HOST", address)
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    with subprocess.Popen(["podman", "system", "service", "--time=0", address]) as service:
        while not (tmp_path / "s").exists() and service.poll() is None:
            time.sleep(0.1)
        yield
        service.terminate()


async def test_dockers_command_line_plays_a_task(tmp_path, docker):
    task = write_task(tmp_path / "task", docker="ENV WITH=docker")
    assert (await reward_of(task, SOLVE, engine="docker")).value == 1
    assert (await reward_of(task, WRITER, engine="docker")).value == 0


def test_a_mix_plays_folders_beside_rows_and_the_report_shows_the_tests(tmp_path, cli):
    write_task(tmp_path / "bench" / "one", "echo '<b>checked</b>'; grep -q 42 /app/answer")
    sums = write_rows(tmp_path / "sums.jsonl", [{"question": "6 * 7?", "answer": "42"}])
    script = write_rows(
        tmp_path / "script.jsonl",
        [
            {"data_source": "bench", "response": [*turns_of([SOLVE]), "Done."]},
            {"data_source": "sums", "response": "\\boxed{42}"},
        ],
    )
    routes, out = json.dumps({"bench": {"env": "terminal"}, "sums": {"env": "math"}}), tmp_path / "run"
    run = [
        "run",
        "mix",
        "--set",
        f"routes={routes}",
        "--tasks",
        tmp_path / "bench",
        "--tasks",
        sums,
        "--policy",
        f"script:{script}",
        "--out",
        out,
    ]
    assert not cli(*run)[0]
    assert {(episode.source, episode.reward) for episode in episodes_of(out)} == {("bench", 1), ("sums", 1)}
    assert [each.notes["tests"] for each in episodes_of(out) if each.source == "bench"] == ["<b>checked</b>"]
    assert not cli("audit", out)[0] and not cli("regrade", out, "--out", tmp_path / "again")[0]
    assert {episode.reward for episode in episodes_of(tmp_path / "again")} == {1}
    (tmp_path / "bench/one/tests/test.sh").write_text("changed")
    status, _, err = cli(*run)
    assert status and "tasks" in err
