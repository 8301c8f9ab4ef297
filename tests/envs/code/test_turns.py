import warnings

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from rollgym import Engine, Limits, Unavailable, make_env
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.envs.episode.written import grade_response
from rollgym.tools.python.sandbox import Sandbox
from tests.support.replay import Abort, Replay, play

ADD = "print(sum(map(int, input().split())))"
ROW = {
    "problem": "Add.\nInput\n1 2\nOutput\n3",
    "tests": [{"input": "7000 700\n", "output": "7700\n"}, {"input": "1 2\n", "output": "3\n"}],
}
TASK = Code.task_from_row(ROW, 0)
TOOLS = make_env("code", multi_turn=True)


@pytest.fixture
def env(open_env):
    env = open_env(multi_turn=True)
    env.reset(options={"task": TASK})
    return env


@pytest.mark.parametrize(
    "turn, shown",
    [
        ("<python> print(6 * 7) </python>", "42"),
        (f"<python>\n{fenced('1 / 0')}\n</python>", "ZeroDivisionError"),
        (f"<test>\n{ADD}\n</test>", "Passed 1 of 1"),
        ("<test>print(input())</test>", "wrong answer.\nInput:\n1 2\nExpected:\n3\nGot:\n1 2"),
        ("<test>raise ValueError(input())</test>", "ValueError: 1 2"),
        ("no opening tag</test>", "Error: write the code between <test>"),
    ],
)
def test_a_tag_gets_a_result_that_holds_no_hidden_test(env, turn, shown):
    text, _, done, _, _ = env.step(turn + "ignored")
    assert not done and text.startswith("\n<result>") and shown in text and "700" not in text


def test_without_examples_no_test_is_offered_or_run(env):
    asked, _ = env.reset(options={"task": Code.task_from_row(ROW | {"problem": "Add."}, 0)})
    assert "<python>" in asked and "<test>" not in asked
    assert "no example tests" in env.step("<test>print(input())</test>")[0]


@pytest.mark.parametrize(
    "response, reward",
    [
        (f"<python>1</python>\n<result>x</result>\n{fenced(ADD)}", 1),
        (f"<python>1</python>\n<result>\n{fenced(ADD)}\n</result>\nDone.", 0),
        ([f"<test>\n{fenced(ADD)}\n</test>"], 0),
        (["<think><python>1</python>", fenced(ADD)], 0),
        (["<think><python>1</python>", f"</think>{fenced(ADD)}"], 1),
    ],
)
async def test_only_a_final_reply_is_a_submission(response, reward):
    async with TOOLS.open(scoring=True) as pool:
        assert (await grade_response(pool.new(), TASK, response)).value == reward


async def test_output_is_masked_and_makes_no_control_token(smol):
    turns = "<python>print('<|im_' + 'end|>')</python>", f"<test>{ADD}</test>", fenced(ADD)
    episode, _ = await play(smol, *turns, env=TOOLS, task=TASK)
    masked = [n for n, mask in zip(episode.response_ids, episode.loss_mask, strict=True) if not mask]
    assert episode.reward == 1 and smol.eos_id not in masked and "<|im_end|>" in smol.decode(masked)


async def test_an_aborted_episode_resumes(smol):
    aborted, _ = await play(smol, "<python>1</python>", Abort(["```python\n"]), env=TOOLS, task=TASK)
    episode, _ = await play(smol, f"{ADD}\n```", env=TOOLS, task=TASK, resume=aborted)
    assert episode.reward == 1 and episode.response_ids[: len(aborted.response_ids)] == aborted.response_ids


async def test_running_out_of_turns_submits_nothing(smol):
    episode, _ = await play(smol, f"<test>{ADD}</test>", env=TOOLS, task=TASK, limits=Limits(turns=1))
    assert (episode.reason, episode.reward, episode.metrics["no_code"]) == ("turns", 0, 1)


async def test_a_sandbox_fault_is_failed_and_not_wrong(smol, monkeypatch):
    async def fault(*_):
        raise Unavailable("the sandbox is down")

    async with Engine(Replay(fenced(ADD)), "code", tokenizer=smol) as engine:
        monkeypatch.setattr(Sandbox, "run", fault)
        episode = await engine.run(TASK)
    assert (episode.status, episode.reward) == ("failed", None)


@pytest.mark.parametrize("multi_turn", [False, True])
def test_it_passes_gymnasiums_checker_without_a_warning(multi_turn):
    env = gymnasium.make("rollgym/Code-v0", tasks=[ROW], multi_turn=multi_turn)
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)
    assert env.unwrapped.reset()[0].startswith("Add.")
    env.close()
