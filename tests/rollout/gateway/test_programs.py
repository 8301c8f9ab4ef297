"""A program as the agent, on this machine."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rollgym import AgentEnv, Engine, Faults, Limits, Reward, ScriptPolicy
from rollgym.envs.agent import programs
from tests.support import ROOT
from tests.support.agents import QUESTION, Refused, post
from tests.support.serving import until

AGENT = [sys.executable, "-I", "-S", ROOT / "tests/support/small_agent.py", "Work."]
#: Leaves a process in a session of its own, as agents' shells do, and says which.
ESCAPE = "setsid sleep 600 &> /dev/null & echo $! > {file}; echo begun"


def program_env(command=AGENT, **given):
    class Program(AgentEnv):
        async def solve(self, task, endpoint):
            done = await self.run_program(command, endpoint, **given)
            return Reward(float(done.status == 0), {"stopped": done.status is None})

    return Program


async def play(replies, env=None, should_abort=None, **settings):
    async with Engine(ScriptPolicy(replies), env or program_env(), **settings) as engine:
        return await engine.run(QUESTION, should_abort=should_abort)


def is_running(file):
    return Path("/proc", file.read_text().strip()).exists()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(programs, "_POLL_SECONDS", 0.02)


async def test_it_gets_the_endpoint_and_none_of_our_variables_and_its_output_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("PRIVATE_THING", "ours")
    shown = 'echo "[$PRIVATE_THING] $GIVEN $PWD $ANTHROPIC_API_KEY"; ls -A ~'
    episode = await play([shown, "Done."], program_env(env={"GIVEN": "a $b"}, cwd=tmp_path))
    assert (episode.reward, len(episode.sequences)) == (1, 1)
    assert (
        episode.notes["program"] == f"[] a $b {tmp_path} [hidden]\n[exit status 0]"
        and "rg-" not in episode.to_json()
    )


@pytest.mark.parametrize("ending", ["done", "seconds", "idle", "abort", "hung"])
async def test_nothing_that_it_started_outlives_the_episode(ending, tmp_path, monkeypatch):
    file, waiting = tmp_path / "pid", tmp_path / "waiting"
    replies = [ESCAPE.format(file=file), "Done." if ending == "done" else f"touch {waiting}; sleep 600"]
    if ending == "idle":
        monkeypatch.setattr(programs, "IDLE_SECONDS", 2)
    episode = await play(
        replies,
        program_env(seconds=2 if ending == "seconds" else None),
        waiting.exists if ending == "abort" else None,
        faults=Faults(episode_seconds=2 if ending == "hung" else None),
    )
    statuses = {"done": "completed", "abort": "aborted", "hung": "failed"}
    assert episode.status == statuses.get(ending, "truncated") and episode.notes["program"].startswith(
        "begun\n["
    )
    assert not is_running(file)


async def test_nothing_outlives_a_run_that_is_killed(tmp_path):
    file = tmp_path / "pid"
    script = (
        "import asyncio, sys; from rollgym.sandboxes.programs.program import HostProgram; "
        "asyncio.run(HostProgram(['bash', '-c', sys.argv[1]], {}, None).run())"
    )
    with subprocess.Popen([sys.executable, "-c", script, ESCAPE.format(file=file) + "; sleep 600"]) as run:
        await until(lambda: file.exists() and file.read_text())
        run.send_signal(signal.SIGKILL)
    await until(lambda: not is_running(file))
    assert not is_running(file)


async def test_one_that_goes_on_after_a_limit_is_stopped(monkeypatch):
    monkeypatch.setattr(programs, "GRACE_SECONDS", 0.2)
    stubborn = ["bash", "-c", '"$@"; sleep 600', "-", *AGENT]
    episode = await play(["true", "true"], program_env(stubborn), limits=Limits(turns=1))
    assert (episode.status, episode.reason, episode.metrics["stopped"]) == ("truncated", "turns", 1)


@pytest.mark.parametrize(
    ("command", "words"),
    [(["no-such-agent"], "No such file"), ("echo no login >&2; exit 3", "no login\n[exit status 3]")],
)
async def test_one_that_never_asks_fails_its_episode_with_what_it_said(command, words):
    episode = await play(["Done."], program_env(command))
    assert episode.fault == "setup" and words in episode.reason


@pytest.mark.parametrize(
    ("quoted", "goes_on", "status"),
    [(None, False, "completed"), (1, False, "completed"), (0, True, "completed"), (0, False, "failed")],
)
async def test_only_a_refusal_that_stops_the_programs_own_conversation_fails_its_episode(
    quoted, goes_on, status
):
    class Program(AgentEnv):
        async def solve(self, task, endpoint):
            await self.run_program("true", endpoint)
            # The program's own request, and one from the model's shell.
            ids = [(await post(endpoint, {"input": text}, "responses"))["id"] for text in ("Hi", "Mine")]
            with pytest.raises(Refused):
                earlier = None if quoted is None else ids[quoted]
                await post(endpoint, {"input": "Bad", "background": True, "user": earlier}, "responses")
            if goes_on:
                await post(endpoint, {"input": "On", "previous_response_id": ids[0]}, "responses")
            return 0

    episode = await play(["Yes."], Program)
    assert episode.status == status and "`background`" in episode.notes.get("refused", episode.reason)


async def test_a_first_turn_that_outlasts_the_time_is_graded():
    class Slow(ScriptPolicy):
        async def generate(self, request):
            await asyncio.sleep(600)

    async with Engine(Slow([]), program_env(seconds=1.5)) as engine:
        episode = await engine.run(QUESTION)
    assert (episode.status, episode.reward) == ("truncated", 0)


async def test_the_time_of_one_program_is_not_that_of_the_next(monkeypatch):
    class Two(AgentEnv):
        async def solve(self, task, endpoint):
            await post(endpoint, {"input": "Hi"}, "responses")
            await self.run_program("sleep 600", endpoint, seconds=0.1)
            return (await self.run_program("sleep 0.6; exit 3", endpoint)).status

    monkeypatch.setattr(programs, "GRACE_SECONDS", 0.2)
    episode = await play(["Yes."], Two)
    assert (episode.reason, episode.reward, episode.metrics["program_errors"]) == ("deadline", 3, 1)


async def test_a_pause_does_not_use_up_a_programs_time():
    class Paused(AgentEnv):
        async def solve(self, task, endpoint):
            await post(endpoint, {"input": "Hi"}, "responses")
            with self.rollgym_binding.tools.containers.stopwatch.during("paused"):
                return (await self.run_program("sleep 0.7; exit 3", endpoint, seconds=0.1)).status

    episode = await play(["Yes."], Paused)
    assert (episode.status, episode.reward) == ("completed", 3)
