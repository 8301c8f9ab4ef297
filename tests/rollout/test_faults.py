"""An episode that raises, hangs or blocks takes no other with it."""

import asyncio
import sys
import threading
import time
from contextlib import asynccontextmanager, suppress

import pytest

from rollgym import (
    Call,
    Engine,
    Faults,
    InputError,
    Limits,
    Reward,
    RollgymError,
    Scorer,
    Task,
    ToolEnv,
    Trajectory,
    Unavailable,
    tool,
)
from rollgym.concurrency import cancelling, deadlines
from rollgym.rollout.context import framing
from rollgym.rollout.faults import watchdog
from rollgym.tools import runner
from rollgym.tools.toolbox import Toolbox
from rollgym.trainers.player import Player
from tests.support import trainer_settings
from tests.support.misbehaving import TURNS, Misbehaving, Steady, counts
from tests.support.replay import play
from tests.support.runs import as_version_0_1

SKIP = Faults(on_error="skip")


def tasks(*questions):
    return [Task(id=number, prompt=question) for number, question in enumerate(questions)]


async def stream(smol, *questions, env=Misbehaving, n=1, **settings):
    counts.clear()
    async with Engine(Steady(), env, tokenizer=smol, **settings) as engine:
        episodes = [episode async for episode in engine.stream(tasks(*questions), n)]
    assert counts["began"] == counts["ended"]
    return sorted(episodes, key=lambda episode: int(episode.task_id))


@pytest.mark.parametrize("where", ["areset", "astep", "tool", "grade"])
@pytest.mark.parametrize(
    "how, cause", [("raise", "KeyError"), ("exit", "sys.exit(0)"), ("cancelled", "Cancel")]
)
async def test_an_error_stops_the_stream_unless_it_is_to_be_skipped(smol, how, cause, where):
    with pytest.raises((KeyError, RuntimeError), match="while playing task 0"):
        await stream(smol, f"{how} in {where}")
    bad, good = await stream(smol, f"{how} in {where}", "fine", faults=SKIP)
    assert (bad.status, bad.reward, good.reward) == ("failed", None, 1) and cause in bad.reason
    assert "misbehaving.py" in Trajectory.from_json(bad.to_json()).notes["traceback"]
    assert bool(bad.segments) == (where != "areset")


async def test_an_exit_in_a_plain_tool_among_several_or_in_a_scorer_is_an_error(smol):
    with pytest.raises(RuntimeError, match="SystemExit"):
        await Toolbox([tool(name="leave")(lambda: sys.exit(0))]).run([Call("leave")] * 2)
    [episode] = await stream(smol, "fine", scorer=Scorer(lambda transcript: sys.exit(0)), faults=SKIP)
    assert "sys.exit(0)" in episode.reason and episode.segments


@pytest.mark.parametrize("where, method", [("areset", "areset"), ("astep", "astep"), ("grade", "agrade")])
async def test_a_hang_fails_its_episode_and_says_where_it_was(smol, where, method):
    hung, good = await stream(smol, f"hang in {where}", "fine", faults=Faults(episode_seconds=0.3))
    assert hung.reason == f"over 0.3 s, waiting for Misbehaving.{method}" and good.reward == 1
    assert "await asyncio.Event().wait()" in hung.notes["traceback"]


async def test_a_hook_a_scorer_and_a_tool_have_a_limit_by_default(smol, monkeypatch):
    class Untimed(Misbehaving):
        @tool
        async def act(self, text: str) -> str:
            await self.misbehave("tool")
            return "fine"

        tools = (act,)

    async def scorer(transcript):
        await asyncio.sleep(3600 * (transcript.question == "hang in the scorer"))
        return 0

    monkeypatch.setattr(deadlines, "HOOK_SECONDS", 0.3)
    monkeypatch.setattr(runner, "DEFAULT_SECONDS", 0.6)
    places = ("areset", "astep", "grade", "the scorer", "tool")
    questions = ("block in astep", *(f"hang in {place}" for place in places))
    *hung, in_tool = await stream(smol, *questions, env=Untimed, scorer=Scorer(scorer))
    assert [episode.fault for episode in hung] == ["bug"] * 5 and "the scorer" in hung[-1].reason
    assert all(episode.reason.startswith("over 0.3 s") for episode in hung)
    assert in_tool.status == "completed" and "act timed out after 0.6 s" in in_tool.text


async def test_a_connect_that_hangs_stops_the_start(smol, monkeypatch):
    class Unready(Misbehaving):
        @classmethod
        @asynccontextmanager
        async def connect(cls, options):
            yield await asyncio.Future()

    monkeypatch.setattr(deadlines, "HOOK_SECONDS", 0.05)
    with pytest.raises(RollgymError, match=r"waiting for Unready\.connect"):
        await stream(smol, "fine", env=Unready)


async def test_a_limit_on_the_episode_replaces_that_on_a_hook(smol, monkeypatch):
    class Slow(ToolEnv):
        async def grade(self, answer):
            return await asyncio.sleep(0.1, 1)

    monkeypatch.setattr(deadlines, "HOOK_SECONDS", 0.01)
    assert (await play(smol, "4", env=Slow, faults=Faults(episode_seconds=60)))[0].reward == 1


async def test_a_blocking_hang_is_interrupted_and_the_others_are_not_overdue(smol):
    hung, *good = await stream(smol, "block in astep", "fine", "fine", faults=Faults(episode_seconds=0.4))
    assert "blocking in Misbehaving.misbehave (misbehaving.py" in hung.reason
    assert [episode.reward for episode in good] == [1, 1]


async def test_an_episode_that_ignores_its_cancellation_is_left_behind(smol, monkeypatch):
    monkeypatch.setattr(cancelling, "CANCEL_GRACE_SECONDS", 0.01)
    relent = asyncio.Event()

    class Stubborn(ToolEnv):
        async def grade(self, answer):
            while not relent.is_set():
                with suppress(asyncio.CancelledError):
                    await relent.wait()
            return 1

    episode, _ = await play(smol, "4", env=Stubborn, faults=Faults(episode_seconds=0.1))
    relent.set()
    assert episode.status == "failed"


async def test_a_stalled_run_says_what_it_is_waiting_for(smol, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.2)
    await stream(smol, "hang in grade", faults=Faults(episode_seconds=0.8))
    assert "task 0, sample 0" in caplog.text and "waits for Misbehaving.agrade" in caplog.text


async def test_a_blocked_loop_is_no_timeout_and_the_blocker_is_named(smol, caplog):
    episodes = await stream(smol, *["fine"] * 4, "nap in astep")
    assert [episode.reward for episode in episodes] == [1] * 5
    assert caplog.text.count("Misbehaving.misbehave (misbehaving.py") == 1 and "task 4" in caplog.text


async def test_a_tool_that_is_always_blocked_is_an_outage_and_never_a_result(monkeypatch):
    monkeypatch.setattr(deadlines, "_LEAST_PATIENCE", 0)

    @tool(timeout=0.02)
    async def spin() -> None:
        while True:
            time.sleep(0.05)
            await asyncio.sleep(0)

    with pytest.raises(Unavailable, match="too blocked"):
        await Toolbox([spin]).run([Call("spin")])


async def test_a_plain_tool_that_timed_out_keeps_its_slot_until_it_returns(monkeypatch):
    busy, most, release = [], [], threading.Event()

    @tool(concurrency=2, timeout=0.01)
    def slow(seconds: float) -> None:
        busy.append(1)
        most.append(len(busy))
        release.wait(seconds)
        busy.pop()

    box = Toolbox([slow])
    results = await box.run([Call("slow", {"seconds": 0.05})] * 12)
    assert max(most) == 2 and len(results) == 12
    monkeypatch.setattr(runner, "STUCK_SECONDS", 0.3)
    with pytest.raises(Unavailable, match="all 2 slots of slow are held"):
        await box.run([Call("slow", {"seconds": 20})] * 3)
    release.set()


@pytest.mark.parametrize("how", ["outage", "raise"])
async def test_a_few_bad_tasks_do_not_trip_the_failure_limit_but_many_do(smol, how):
    settings = {"n": 32, "concurrency": 8, "faults": SKIP}
    assert len(await stream(smol, *[f"{how} in areset"] * 2, "fine", **settings)) == 96
    with pytest.raises(Unavailable, match="failed episodes in a row"):
        await stream(smol, *[f"{how} in areset"] * 9, **settings)


async def test_a_trainer_skips_a_raising_task_without_retries_and_logs_its_traceback(smol, caplog):
    config = trainer_settings({"env": Misbehaving, "on_error": "skip", "max_failures": 2})
    player = await Player(*config, Steady(), smol).open()
    counts.clear()
    first, second = tasks("raise in grade", "raise in grade")
    assert {(await player.play(first, sample=n)).status for n in range(4)} == {"failed"}
    assert counts["began"] == 4 and "Traceback" in caplog.text
    with pytest.raises(Unavailable, match="KeyError"):
        await player.play(second)
    await player.close()


@pytest.mark.parametrize("bad", [{"on_error": "ignore"}, {"episode_seconds": 0}])
def test_a_bad_setting_is_refused(bad):
    with pytest.raises(InputError):
        Faults(**bad)


async def test_whatever_a_reward_holds_can_be_read_back(smol):
    class Odd(ToolEnv):
        async def agrade(self, actions):
            return Reward(1, {("a", 1): 1, "\ud800": 2}, 0)

        async def grade(self, answer): ...

    episode, _ = await play(smol, "4", env=Odd, task=Task(id=1, source=5, prompt="q"))
    assert Trajectory.from_json(episode.to_json()).metrics == episode.metrics and episode.answer == "0"
    assert Trajectory.from_json(as_version_0_1(episode.to_json(), answer=0)).answer == "0"


@pytest.mark.parametrize("role", [None, "user"])
@pytest.mark.parametrize("limits", [Limits(observation_tokens=50), Limits(tokens=500)])
@pytest.mark.real
async def test_only_the_start_of_a_huge_observation_is_tokenised(smol, monkeypatch, role, limits):
    class Flood(Misbehaving):
        observation_role = role

    async def observed():
        episode, _ = await play(smol, *TURNS, env=Flood, task=tasks("huge")[0], limits=limits)
        return episode

    lengths, encode = [], smol.encode_text
    monkeypatch.setattr(smol, "encode_text", lambda text: lengths.append(len(text)) or encode(text))
    quick, longest = await observed(), max(lengths)
    monkeypatch.setattr(framing, "WHOLE_CHARACTERS", 10**9)
    whole = await observed()
    assert longest < 70_000 < max(lengths)
    assert (quick.response_ids, quick.status, quick.reason) == (
        whole.response_ids,
        whole.status,
        whole.reason,
    )
    if limits.observation_tokens:
        assert quick.segments[1].cut == pytest.approx(whole.segments[1].cut, rel=0.01)
