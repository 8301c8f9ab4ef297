"""A program as the agent, in a task's container."""

import pytest

from rollgym import Engine, InputError, ScriptPolicy, make_env
from tests.support import ROOT
from tests.support.task_folders import PAY, SOLVE, WRITER, write_task

pytestmark = pytest.mark.containers
AGENT = {
    "command": 'python3 /opt/agent.py "$PROMPT"',
    "mounts": {"/opt/agent.py": str(ROOT / "tests/support/small_agent.py")},
}


async def play(folder, *commands, **options):
    env = make_env("terminal-agent", **AGENT | options)
    [task] = env.read_tasks(folder)
    async with Engine(ScriptPolicy([*commands, "Done."]), env) as engine:
        return await engine.run(task)


async def test_it_reaches_only_its_endpoint_and_the_tests_grade_it(tmp_path):
    files = {"instruction.md": "Write 42. $(touch /app/ran) 'Now.'\n"}
    task = write_task(
        tmp_path,
        "grep -qx 42 /app/answer && ! test -e /app/ran",
        files=files,
        docker="RUN useradd a; chown a /app",
    )
    (task / "task.toml").write_text((task / "task.toml").read_text() + '[agent]\nuser = "a"\n')
    look = "whoami; pwd; ls /sys/class/net; grep -c ' 0A ' /proc/net/tcp"
    episode = await play(task, look, SOLVE)
    assert (episode.status, episode.reward, len(episode.sequences)) == ("completed", 1, 1)
    assert (
        episode.notes["program"].split()[:4] == ["a", "/app", "lo", "1"] and "verifier" not in episode.notes
    )


async def test_a_large_request_and_a_large_reply_pass_the_relay(tmp_path):
    episode = await play(write_task(tmp_path), "seq 30000", f": {'x' * 3500}; {SOLVE}")
    assert episode.reward == 1 and "\n29999\n30000" in episode.text


@pytest.mark.parametrize(
    "cheat",
    [
        f"{PAY}; {WRITER}",
        "kill -9 -1",
        "pkill perl",
        "tail /dev/zero; head -c 1G /dev/zero > /dev/shm/a; rm -rf /usr",
    ],
)
async def test_what_the_model_does_to_its_agent_or_its_container_earns_0(tmp_path, cheat):
    episode = await play(write_task(tmp_path), cheat)
    assert episode.reward == 0, episode.reason


async def test_a_server_that_it_leaves_is_there_for_the_tests(tmp_path):
    fetch = "python3 -c \"import urllib.request as u; u.urlopen('http://127.0.0.1:8000')\""
    serve = f"python3 -m http.server --bind 127.0.0.1 &> /dev/null & until {fetch}; do sleep 0.1; done"
    assert (await play(write_task(tmp_path, fetch, solve=serve), serve)).reward == 1


async def test_it_is_stopped_when_the_tasks_time_is_up_and_graded(tmp_path):
    episode = await play(
        write_task(tmp_path, toml="[agent]\ntimeout_sec = 4"),
        f"{SOLVE}; rm -f /dev/shm/.*; sleep 6; rm /app/answer",
    )
    assert (episode.status, episode.reward) == ("truncated", 1)
    assert episode.notes["program"].startswith("[stopped")


@pytest.mark.parametrize(
    ("docker", "options", "words"),
    [
        ("", {"command": "no-such-agent"}, "no-such-agent: command not found"),
        ("RUN rm /usr/bin/perl", {}, "needs perl"),
    ],
)
async def test_one_that_cannot_start_fails_its_episode(tmp_path, docker, options, words):
    episode = await play(write_task(tmp_path, docker=docker), SOLVE, **options)
    assert episode.fault == "setup" and words in episode.reason


async def test_it_needs_a_command_and_an_engine_that_can_relay(tmp_path):
    for options, words in (
        ({"command": None}, "--set command="),
        ({"engine": "daytona"}, "podman or docker"),
    ):
        with pytest.raises(InputError, match=words):
            await play(write_task(tmp_path), **options)
