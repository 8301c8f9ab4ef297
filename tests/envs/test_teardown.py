"""Every episode that began is ended once, under every driver."""

import asyncio
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from rollgym import Engine, Task, ToolEnv, Unavailable, check_env, tool
from tests.support import ROOT, write_rows
from tests.support.replay import Abort, Replay, play

TASK = Task(id="1", prompt="Say 4.", answer="4")
counts = Counter()


@tool
async def act(what: str) -> str:
    counts["acting"] += 1
    if what == "wait":
        await asyncio.sleep(3600)
    if what in ("outage", "bug"):
        raise Unavailable("out") if what == "outage" else KeyError("bug")
    return "done"


class Tidy(ToolEnv):
    """anyio's scopes raise unless they are left in the task that entered them."""

    tools = (act,)

    def __init__(self, **arguments):
        super().__init__(**arguments)
        counts["made"] += 1

    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        async with anyio.create_task_group():
            counts["connected"] += 1
            yield
        counts["disconnected"] += 1

    async def areset(self, task, *, seed=None):
        counts["began"] += 1
        self.scope = anyio.CancelScope().__enter__()
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        return answer == self.task.answer

    async def aend(self):
        counts["ending"] += 1
        await asyncio.sleep(0.001)
        self.scope.__exit__(None, None, None)
        counts["ended"] += self.task.answer == "4"

    def close(self):
        counts["closed"] += 1
        super().close()


@pytest.fixture(autouse=True)
def everything_that_began_has_ended():
    counts.clear()
    yield
    assert counts["began"] == counts["ending"] == counts["ended"]
    assert (counts["made"], counts["connected"]) == (counts["closed"], counts["disconnected"])


@pytest.mark.parametrize(
    "turn, status", [("4", "completed"), ("<act>outage</act>", "failed"), (Abort(["x"]), "aborted")]
)
async def test_the_engine_ends_an_episode_whatever_its_status(smol, turn, status):
    episode, _ = await play(smol, turn, env=Tidy, task=TASK)
    assert (episode.status, counts["ended"]) == (status, 1)


async def test_a_bug_ends_the_episode_and_is_not_hidden_by_a_bug_in_aend(smol):
    class Worse(Tidy):
        async def aend(self):
            await super().aend()
            raise ValueError("from aend")

    with pytest.raises(KeyError):
        await play(smol, "<act>bug</act>", env=Worse, task=TASK)
    with pytest.raises(ValueError, match="from aend"):
        await play(smol, "4", env=Worse, task=TASK)


@pytest.mark.parametrize("turn, moment", [("<act>wait</act>", "acting"), ("4", "ending")])
async def test_no_cancellation_cuts_the_teardown_short(smol, turn, moment):
    async with Engine(Replay(turn), Tidy, tokenizer=smol) as engine:
        running = asyncio.create_task(engine.run(TASK))
        while not counts[moment]:
            await asyncio.sleep(0)
        while running.cancel():
            await asyncio.sleep(0)
        assert running.cancelled() and counts["ended"] == 1


def test_gymnasium_ends_an_episode_at_its_last_step_at_a_reset_and_at_close():
    with Tidy(tasks=[TASK]) as env:
        env.reset()
        assert env.step("4")[1] == 1 and counts["ended"] == 1
        env.reset()
        env.step("<act>x</act>")
        env.reset()
        assert counts["ended"] == 2
        with suppress(KeyError):
            env.step("<act>bug</act>")
        assert counts["ended"] == 3
        env.reset()
    assert (counts["ended"], counts["connected"]) == (4, 1)


def test_check_env_score_and_probe_leave_nothing(cli, tmp_path):
    check_env(Tidy, [TASK])
    name = f"{__name__}:Tidy"
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"id": "1", "question": "Say it.", "answer": "4"}])
    responses = write_rows(tmp_path / "responses.jsonl", [{"task_id": "1", "response": "4"}])
    assert cli("score", name, "--tasks", tasks, "--responses", responses)[0] == 0
    cli("probe", name, "--tasks", tasks)
    assert counts["ended"] > 50


def test_an_episode_that_is_left_open_ends_when_the_program_does():
    program = (
        "import rollgym\n"
        "class Open(rollgym.ToolEnv):\n"
        "    async def grade(self, answer): return 0\n"
        "    async def aend(self): print('ended')\n"
        "Open(tasks=[{'question': 'q'}]).reset()\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("ended\n", "")
