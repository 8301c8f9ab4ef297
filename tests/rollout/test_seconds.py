"""An episode's seconds by phase and by tool, on a clock that only the test's own code moves."""

import asyncio
from types import SimpleNamespace

import pytest

from rollgym import Engine, Scorer, Task, ToolEnv, Trajectory, Unavailable, tool
from rollgym.concurrency import stopwatch
from rollgym.core.records import Call
from rollgym.tools import toolbox
from tests.support import agents
from tests.support.chat import FakeChat
from tests.support.replay import Abort, Replay
from tests.support.serving import serve

TASK, WAIT = Task(id="1", prompt="Wait."), "<wait>a</wait>"
RESET, TURN, CALL, GRADE, TEARDOWN = 1000, 1, 10, 100, 0.5
clock = SimpleNamespace(now=0.0)


@pytest.fixture(autouse=True)
def own_clock(monkeypatch):
    for module in (stopwatch, toolbox):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))


@tool
async def wait(text: str) -> str:
    clock.now += CALL
    if text == "down":
        raise Unavailable("the service is down")
    return "done"


class Waiting(ToolEnv):
    tools = (wait,)
    grades_state = True

    async def areset(self, task, *, seed=None):
        clock.now += RESET
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        clock.now += GRADE
        return 1

    async def aend(self):
        clock.now += TEARDOWN


class SlowReplay(Replay):
    async def generate(self, request):
        clock.now += TURN
        return await super().generate(request)


async def play(tokenizer, *turns, resume=None, **settings):
    async with Engine(SlowReplay(*turns), Waiting, tokenizer=tokenizer, **settings) as engine:
        return await engine.run(TASK, resume=resume)


def seconds(calls=None, **phases):
    """All that an episode records if it has these phases, and these seconds for its tools."""
    always = dict.fromkeys(("reset", "model", "tools", "grade", "paused", "other", "teardown"), 0)
    tools = {f"tools/{name}": spent for name, spent in (calls or {}).items()}
    return always | phases | tools | {"total": sum(phases.values())}


TWO_CALLS = seconds({"wait": 20}, reset=RESET, model=3, tools=20, grade=GRADE, teardown=TEARDOWN)


async def test_each_phase_and_tool_has_its_own_time_and_is_stored(smol):
    episode = await play(smol, WAIT, WAIT, "Done.")
    assert episode.seconds == Trajectory.from_json(episode.to_json()).seconds == TWO_CALLS


async def test_calls_made_at_once_count_once_in_the_phase_and_in_full_for_each_tool(smol):
    quick_is_done = asyncio.Event()

    @tool
    async def slow() -> str:
        await quick_is_done.wait()
        for _ in range(20):  # for the quick call's end to be noted
            await asyncio.sleep(0)
        clock.now += 2
        return "done"

    @tool
    async def quick() -> str:
        clock.now += 3
        quick_is_done.set()
        return "done"

    class Both(ToolEnv):
        tools = (slow, quick)

        async def astep(self, action):
            await self.answer_calls([Call("slow", {}), Call("quick", {})])

        async def grade(self, answer):
            return 1

    async with Engine(Replay("Both."), Both, tokenizer=smol) as engine:
        episode = await engine.run(TASK)
    assert episode.seconds == seconds({"slow": 5, "quick": 3}, tools=5)


async def test_an_agents_phases_follow_its_requests_and_only_a_lone_call_is_its_tools():
    async def agent(endpoint):
        clock.now += RESET
        messages = [agents.ASK]
        while (reply := await agents.chat(endpoint, messages)).get("tool_calls"):
            clock.now += CALL
            messages += [reply, *agents.results(reply)]
        clock.now += GRADE

    async def take_a_turn(request, generation):
        clock.now += TURN

    policy = agents.Puppet(agents.counting("qwen3", turns=3))  # one call, then two, then the answer
    policy.before_reply = take_a_turn
    episode, _ = await agents.play(agent, policy)
    assert episode.seconds == seconds({"add": 10}, reset=RESET, model=3, tools=20, grade=GRADE)


async def test_a_scorers_time_is_its_own_phase(smol):
    def score(scored):
        clock.now += 7
        return 1

    episode = await play(smol, WAIT, WAIT, "Done.", scorer=Scorer(score))
    assert episode.seconds == TWO_CALLS | {"scorer": 7, "total": TWO_CALLS["total"] + 7}


async def test_a_resumed_episode_has_the_time_of_both_parts_and_not_the_wait_between(smol):
    aborted = await play(smol, WAIT, Abort([]))
    assert aborted.seconds == seconds({"wait": 10}, reset=RESET, model=2, tools=10, teardown=TEARDOWN)
    clock.now += 50_000
    resumed = await play(smol, WAIT, "Done.", resume=Trajectory.from_json(aborted.to_json()))
    assert resumed.seconds == seconds({"wait": 20}, reset=RESET, model=4, tools=20, grade=GRADE, teardown=1)


async def test_a_failed_episode_keeps_its_time_with_that_of_the_call_that_failed(smol):
    episode = await play(smol, WAIT, "<wait>down</wait>")
    assert episode.status == "failed"
    assert episode.seconds == seconds({"wait": 20}, reset=RESET, model=2, tools=20, teardown=TEARDOWN)


async def test_a_chat_apis_requests_are_the_models_time():
    turns = [WAIT, WAIT, "Done."]

    def say(body):
        clock.now += TURN
        return turns.pop(0)

    with serve(FakeChat(say)) as api:
        async with Engine(api.policy, Waiting) as engine:
            assert (await engine.run(TASK)).seconds == TWO_CALLS
