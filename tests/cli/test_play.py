import io
import signal

import pytest

from tests.support import CORPUS, QUESTIONS

BUGGY = """
from rollgym import ToolEnv, tool

@tool
def invert(number: int) -> float:
    return 1 / number

class Inverse(ToolEnv):
    tools = (invert,)
    async def grade(self, answer):
        return float(answer == self.task.answer)
"""


@pytest.fixture
def play(cli, monkeypatch):
    def play(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("play", *arguments)

    return play


def test_a_person_sees_the_stops_the_observation_the_tokens_and_the_reward(play):
    typed = "<think>two\n\nlines</think><search>Vessany capital</search> junk\n"
    typed += "no tag\n.\n<answer>Corvane</answer>\n"
    status, out, _ = play(
        typed, "search-r1", "--tasks", QUESTIONS, "--task", "demo-1", "--set", f"retriever={CORPUS}"
    )
    assert status == 0
    for shown in (
        "ends at </search>, </answer> or",
        "after the stop tag: 'junk'",
        "57 tokens",
        "<information>Doc 1",
        "neither a search",
        "completed, reward 1.0",
    ):
        assert shown in out


def test_the_parsed_call_and_a_tools_traceback_are_shown_and_play_goes_on(play, tmp_path):
    (tmp_path / "env.py").write_text(BUGGY)
    typed = '<invert>{"number": 0}</invert>\n<invert>\x1b[2J</invert>\n<answer>0.5</answer>\n'
    status, out, err = play(typed, f"{tmp_path}/env.py:Inverse", "--question", "1/2?", "--answer", "0.5")
    assert "call: invert(number=0)" in out and "return 1 / number" in out and "not parsed" in out
    assert (status, "reward 1.0" in out, "would stop a run" in err, "\x1b" in out) == (1, True, True, False)


def test_input_that_ends_early_or_a_missing_task_is_said(play):
    assert "input ended" in play("", "math", "--question", "1+1?", "--answer", "2")[2]
    assert "no task 'x'" in play("", "search-r1", "--tasks", QUESTIONS, "--task", "x")[2]


def test_ctrl_c_ends_the_wait_for_a_turn(cli, monkeypatch):
    class Keyboard:
        def readline(self):
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the read went on")

    monkeypatch.setattr("sys.stdin", Keyboard())
    status, _, err = cli("play", "math", "--question", "1+1?", "--answer", "2")
    assert status == 1 and "input ended" in err
