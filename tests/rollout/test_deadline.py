"""The limit `deadline`, on a clock that only the tool and the agent move."""

import json
from types import SimpleNamespace

import pytest

from rollgym import Engine, Limits, Task, ToolEnv, Trajectory, tool
from rollgym.concurrency import stopwatch
from tests.support import agents, read_run, write_rows
from tests.support.chat import FakeChat
from tests.support.replay import Abort, play
from tests.support.serving import serve

TASK, WAIT = Task(id="1", prompt="Wait."), "<wait>a</wait>"
clock = SimpleNamespace(now=0.0)


@pytest.fixture(autouse=True)
def own_clock(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: clock.now))


@tool
async def wait(text: str) -> str:
    clock.now += 10
    return "done"


class Waiting(ToolEnv):
    tools = (wait,)
    grades_state = True

    async def grade(self, answer):
        return self.call_counts[0]


@pytest.mark.parametrize(
    "deadline, outcome", [(25, ("truncated", "deadline", 3)), (45, ("completed", None, 4))]
)
async def test_an_episode_past_its_deadline_takes_no_further_turn_and_is_graded(smol, deadline, outcome):
    episode, _ = await play(
        smol, *[WAIT] * 4, "Done.", env=Waiting, task=TASK, limits=Limits(deadline=deadline)
    )
    assert (episode.status, episode.reason, episode.reward) == outcome


async def test_the_time_before_an_abort_counts_and_the_wait_for_its_resume_does_not(smol):
    settings = {"env": Waiting, "task": TASK, "limits": Limits(deadline=25)}
    aborted, _ = await play(smol, WAIT, Abort([]), **settings)
    clock.now += 1000
    resumed, _ = await play(smol, *[WAIT] * 4, resume=Trajectory.from_json(aborted.to_json()), **settings)
    assert (resumed.reason, resumed.reward) == ("deadline", 3)


async def test_it_holds_for_a_chat_api():
    with serve(FakeChat(lambda body: WAIT)) as api:
        async with Engine(api.policy, Waiting, limits=Limits(deadline=15)) as engine:
            episode = await engine.run(TASK)
    assert (episode.reason, episode.reward) == ("deadline", 2)


async def test_it_holds_for_an_agent_whose_first_turn_is_always_allowed():
    async def agent(endpoint):
        while True:
            clock.now += 10
            await agents.chat(endpoint, [agents.ASK])

    episode, _ = await agents.play(agent, ["Hello"], limits=Limits(deadline=5))
    assert (episode.status, episode.reason, len(episode.actions)) == ("truncated", "deadline", 1)


def test_it_is_a_flag_and_a_key_that_a_resume_compares_and_a_regrade_keeps(cli, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "Wait."}])
    script = write_rows(tmp_path / "script.jsonl", [{"response": [WAIT] * 8}])
    (config := tmp_path / "settings.yaml").write_text("limits: {deadline: 15}\n")
    env, out = f"{__name__}:Waiting", tmp_path / "run"
    command = ["run", env, "--tasks", tasks, "--policy", f"script:{script}", "--out", out]
    assert cli(*command, "--deadline", 15)[0] == cli(*command, "--config", config)[0] == 0
    assert json.loads((out / "summary.json").read_text())["truncated_by"] == {"deadline": 1}
    assert "limits.deadline was 15.0 and is now 30.0" in cli(*command, "--deadline", 30)[2]
    assert cli("regrade", out, "--env", env, "--out", tmp_path / "again")[0] == 0
    assert [(line["reason"], line["reward"]) for line in read_run(tmp_path / "again")] == [("deadline", 2)]
