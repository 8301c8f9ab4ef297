import asyncio
import subprocess
import sys

import pytest

from rollgym import Engine, InputError, Limits, Task, ToolEnv, Trajectory, tool
from tests.support import ROOT, TASK, search_env
from tests.support.replay import Abort, Replay, play
from tests.support.serving import serve, until
from tests.support.sglang import FakeSGLang, searcher

SEARCH, ANSWER = "<search>Vessany</search>", "<answer>Corvane</answer>"


async def test_masked_old_tokens_keep_their_log_probs(smol):
    aborted, _ = await play(smol, Abort(["<", "answer", ">", "x", " y"]))
    assert (aborted.status, aborted.reward) == ("aborted", None)
    done, _ = await play(smol, ["</", "answer", ">"], resume=aborted.masked(), version="2")
    assert done.loss_mask == [0] * 5 + [1] * 3
    assert len(done.logprobs) == 8 and all(done.logprobs)
    assert Trajectory.from_json(done.to_json()).logprobs == done.logprobs
    spans = [span for segment in done.segments for span in segment.weight_versions]
    assert [(span.version, span.start, span.end) for span in spans] == [("1", 0, 5), ("2", 5, 8)]


async def test_a_tag_that_straddles_a_resume_is_found_in_another_process(smol):
    aborted, _ = await play(smol, SEARCH, Abort(["<answer>Corvane</ans"]))
    program = (
        "import asyncio, sys; from rollgym import Trajectory; from tests.support import SMOL\n"
        "from tests.support.replay import play\n"
        "saved = Trajectory.from_json(sys.stdin.read())\n"
        "print(asyncio.run(play(SMOL, ['wer>', 'junk'], resume=saved, version='2'))[0].to_json())"
    )
    command = [sys.executable, "-c", program]
    output = subprocess.run(
        command, input=aborted.to_json(), cwd=ROOT, text=True, capture_output=True, check=True
    )
    done = Trajectory.from_json(output.stdout)
    assert (
        done.text == aborted.text + "wer>"
        and done.response_ids[: len(aborted.response_ids)] == aborted.response_ids
    )
    assert (done.reward, done.metrics["gold_retrieved"]) == (1, 1)
    assert [s.weight_versions[0].version for s in done.segments if s.origin == "policy"] == ["1", "1", "2"]


async def test_budgets_count_what_came_before_the_abort(smol):
    aborted, _ = await play(smol, Abort(["a b c"]))
    for limits, left in [(Limits(turn_tokens=5), 2), (Limits(tokens=4), 1), (Limits(tokens=3), 0)]:
        done, policy = await play(smol, " d e f g", resume=aborted, limits=limits)
        assert [request.max_tokens for request in policy.requests] == [left] * bool(left)
        assert (done.reason, len(done.response_ids)) == ("tokens", 3 + left)


async def test_a_running_tool_finishes_and_is_not_run_again(smol):
    calls = []

    @tool
    async def note(text: str) -> str:
        calls.append(text)
        await asyncio.sleep(0.15)
        return "noted"

    class Notes(ToolEnv):
        tools = (note,)

        async def grade(self, answer):
            return 1

    async with Engine(Replay("<note>a</note>"), Notes, tokenizer=smol) as engine:
        aborted = await engine.run(TASK, should_abort=lambda: bool(calls))
    assert (aborted.status, aborted.text) == ("aborted", "<note>a</note>")
    done, _ = await play(smol, ANSWER, env=Notes, resume=Trajectory.from_json(aborted.to_json()))
    assert done.text == f"<note>a</note>\n<result>noted</result>\n{ANSWER}"
    assert (calls, done.metrics["tool_calls"]) == (["a"], 1)


async def test_an_environment_with_state_that_it_cannot_save_starts_over(smol):
    class Stateful(ToolEnv):
        async def areset(self, task, *, seed=None):
            self.secret = 7
            return await super().areset(task)

        async def grade(self, answer):
            return self.secret

    aborted, _ = await play(smol, Abort(["old"]), env=Stateful)
    done, _ = await play(smol, ANSWER, env=Stateful, resume=aborted)
    assert (done.text, done.reward) == (ANSWER, 7)


async def test_should_abort_interrupts_a_generation(smol):
    with serve(FakeSGLang(smol, searcher(smol))) as server:
        server.stall_after = 5
        async with Engine(server.url, search_env(), tokenizer=smol, concurrency=3) as engine:
            stream = engine.stream([TASK], 9, should_abort=lambda: len(server.bodies) == 3)
            episodes = [episode async for episode in stream]
    assert [(episode.status, len(episode.response_ids)) for episode in episodes] == [("aborted", 5)] * 3


async def test_leaving_the_engine_aborts_what_is_running(smol):
    with serve(FakeSGLang(smol, searcher(smol))) as server:
        server.stall_after = 5
        async with Engine(server.url, search_env(), tokenizer=smol) as engine:
            waiting = asyncio.create_task(engine.group(TASK, 4))
            await until(lambda: len(server.running) == 4)
        assert len(server.aborted) == 4
    with pytest.raises(asyncio.CancelledError):
        await waiting


async def test_a_stream_goes_on_after_an_abort_that_nobody_asked_for(smol):
    policy = Replay(*map(Abort, "<answer>Cor"), Abort([]), "vane</answer>")
    async with Engine(policy, search_env(), tokenizer=smol) as engine:
        [episode] = [episode async for episode in engine.stream([TASK])]
    assert (episode.text, episode.reward) == (ANSWER, 1)


async def test_a_server_that_only_aborts_fails_the_episode(smol):
    async with Engine(Replay(*[Abort([])] * 20), search_env(), tokenizer=smol) as engine:
        [episode] = await engine.group(TASK, 1)
    assert (episode.status, episode.reason) == ("failed", "the server kept aborting it")


async def test_a_resume_must_have_the_same_task_and_tokenizer(smol):
    aborted, _ = await play(smol, Abort(["a"]))
    with pytest.raises(InputError, match="another tokenizer"):
        await play("bytes", ANSWER, resume=aborted)
    with pytest.raises(InputError, match="cannot resume task 2"):
        await play(smol, ANSWER, resume=aborted, task=Task(id="2", prompt="?", answer="x"))


async def test_a_finished_episode_is_not_played_again(smol):
    done, _ = await play(smol, ANSWER)
    again, policy = await play(smol, resume=done)
    assert again == done and not policy.requests
