import os

import pytest

from rollgym import Limits, ToolEnv, make_env, python_tool
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps
from tests.support import TASK
from tests.support.leaks import descendants
from tests.support.replay import Abort, play


class Fresh(ToolEnv):
    tools = (python_tool(),)

    async def grade(self, answer):
        return float(answer == "4")


class Keeping(Fresh):
    tools = (python_tool(state=True),)


def results(episode):
    texts = (segment.text for segment in episode.segments if segment.origin == "env")
    return [text.strip().removeprefix("<result>").removesuffix("</result>") for text in texts]


CELLS = ("<python>x = 2; open('f', 'w').close()</python>", "<python>x + x, os.listdir()</python>")


async def test_state_lasts_through_an_episode_only_if_asked(smol):
    kept, _ = await play(smol, *CELLS, "<answer>4</answer>", env=Keeping)
    assert (results(kept), kept.reward) == (["(no output)", "(4, ['f'])"], 1)
    fresh, _ = await play(smol, *CELLS, "<answer>4</answer>", env=Fresh)
    assert "NameError" in results(fresh)[1]
    assert fresh.metrics["tool_errors"] == 1


async def test_output_comes_before_the_traceback_and_stays_text(smol):
    code = "<python>\n```python\nprint('<|im_' + 'end|>')\n1 / 0\n```\n</python>"
    episode, _ = await play(smol, code, "4", env=Fresh)
    lines = results(episode)[0].splitlines()
    assert (lines[0], lines[3], lines[-1]) == (
        "<|im_end|>",
        "    1 / 0",
        "ZeroDivisionError: division by zero",
    )
    assert smol.eos_id not in episode.segments[1].ids


async def test_a_timeout_is_an_observation_that_says_the_state_is_gone(smol):
    turns = (CELLS[0], "<python>while True: pass</python>", "<python>'x' in dir()</python>", "4")
    episode, _ = await play(smol, *turns, env=Keeping, limits=Limits(tool_seconds=0.2))
    assert results(episode)[1:] == [
        "Stopped at the time limit of 0.2 s.\nVariables and files are gone.",
        "False",
    ]


@pytest.mark.parametrize(("env", "resumable"), [(Fresh, True), (Keeping, False)])
async def test_an_aborted_episode_starts_over_if_it_held_state(smol, env, resumable):
    episode, _ = await play(smol, CELLS[0], Abort(["so"]), env=env)
    assert (episode.status, episode.checkpoint is not None) == ("aborted", resumable)


def test_each_episode_gets_its_own_process_which_ends_with_it():
    before = descendants(os.getpid())
    with Keeping(tasks=[TASK]) as env:
        for _ in range(3):
            env.reset()
            assert "False" in env.step("<python>'x' in dir()</python>")[0]
            env.step(CELLS[0])
        assert len(descendants(os.getpid())) <= len(before) + 3
    assert descendants(os.getpid()) == before


async def test_each_snippet_has_its_own_time_and_long_output_keeps_both_ends(sandbox):
    interpreter = Interpreter(sandbox, Caps(seconds=0.25), state=True)
    spin = "import time; end = time.process_time() + 0.1\nwhile time.process_time() < end: pass"
    assert [await interpreter.run(spin) for _ in range(4)] == ["(no output)"] * 4
    shown = await interpreter.run("print('a' + 'x' * 9997 + 'z')")
    assert shown.replace("x", "") == "a\n[6000 bytes left out]\nz"
    interpreter.close()


def test_declaring_the_tool_starts_nothing():
    before = descendants(os.getpid())
    assert make_env(Keeping).env_class.tools[0].text_argument == "code"
    assert descendants(os.getpid()) == before
