"""Rows that say how their output is judged."""

import json

import pytest

from rollgym import InputError, Refused
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.trainers.verl import compute_score
from tests.support import write_rows

TESTS = [{"input": "5\r\n", "output": "1 4\r\n"}, {"input": "9\n", "output": "4 5\n"}]
SCRIPT = '''import sys

def check(path):
    """Braces {}, quotes \'\'\' and a backslash \\\\ are only text."""
    with open(path) as file:
        return list(map(int, file.readline().split()))

if __name__ == "__main__":
    [total], expected, (a, b) = map(check, sys.argv[1:])
    assert sum(expected) == total
    while a == 77:
        pass
    print(100 if a + b == total else 0)
'''
OTHER_RIGHT = "print(0, input())"


def read(**row):
    return Code.task_from_row({"id": "p", "problem": "Split it in two.", "tests": TESTS, **row}, 0)


@pytest.mark.parametrize(
    "code, wanted",
    [
        (OTHER_RIGHT, "accepted"),
        (f"print('\\r\\n'); {OTHER_RIGHT}", "accepted"),
        ("print(1, 4)", "wrong_answer"),
        ("print(100)", "wrong_answer"),
        ("print('no numbers')", "wrong_answer"),
        ("import os; os.write(1, b'\\xff')", "wrong_answer"),
        ("", "no_code"),
        ("print(open('correct_output.txt').read())", "runtime_error"),
        (f"import os; assert not os.listdir(); {OTHER_RIGHT}", "accepted"),
        ("open('checker.py', 'w').write('print(1)'); print(0, 0)", "wrong_answer"),
    ],
)
def test_a_generated_checker_judges_the_output(verdict, code, wanted):
    assert verdict({"tests": TESTS, "generated_checker": SCRIPT}, code) == wanted


def test_an_output_that_hangs_the_checker_is_wrong(verdict, monkeypatch):
    monkeypatch.setattr("rollgym.envs.code.checkers._SCRIPT_SECONDS", 0.2)
    assert (
        verdict({"tests": TESTS, "generated_checker": SCRIPT}, "print(77, 0)", seconds=0.2) == "wrong_answer"
    )


@pytest.mark.parametrize("place", ["extra_info", "metadata", "verification_info"])
def test_it_is_found_wherever_a_trainer_keeps_it(verdict, place):
    inner = {"generated_checker": SCRIPT, "test_cases": TESTS}
    assert verdict({"tests": None if place == "verification_info" else TESTS, place: inner}, OTHER_RIGHT) == (
        "accepted"
    )


def test_verls_reward_function_runs_it():
    info = {"generated_checker": SCRIPT}
    assert compute_score("cf", fenced(OTHER_RIGHT), json.dumps(TESTS), info, env="code")["score"] == 1


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"generated_checker": "print(1); undefined"}, "NameError"),
        ({"generated_checker": "print(0)"}, "printed '0'"),
        ({"generated_checker": "import sys; sys.exit(0)"}, "printed ''"),
        ({"generated_checker": "print(1)"}, "accepts nonsense"),
        ({"generated_checker": SCRIPT.replace("== total\n", "== 5\n")}, "input '9'.*AssertionError"),
        ({"generated_checker": "import no_such_package"}, "import no_such_package"),
        ({"checker": "def check(output): return True"}, "TypeError"),
        ({"checker": "def check(*_): return 1"}, "returned '1'"),
    ],
)
def test_a_broken_checker_fails_the_episode_before_the_model_writes(open_env, row, cause):
    with pytest.raises(Refused, match=f"task p .*{cause}"):
        open_env().reset(options={"task": read(**row)})


@pytest.mark.parametrize("expected", ["", "5", "1 2"])
def test_a_function_may_expect_something_that_is_no_output(verdict, expected):
    checker = "def check(input, expected, output):\n    return int(output.split()[1]) == int(input)"
    row = {"tests": [{"input": "5", "output": expected}], "checker": checker}
    assert [verdict(row, code) for code in (OTHER_RIGHT, "print()")] == ["accepted", "wrong_answer"]


def test_score_gives_no_reward_at_all_under_a_broken_checker(cli, tmp_path):
    rows = [{"problem": "Split.", "tests": TESTS, "generated_checker": each} for each in (SCRIPT, "1 / 0")]
    replies = [{"task_id": n, "response": fenced(code)} for n in (0, 1) for code in (OTHER_RIGHT, "print()")]
    files = write_rows(tmp_path / "t.jsonl", rows), write_rows(tmp_path / "r.jsonl", replies)
    _, out, _ = cli("score", "code", "--tasks", files[0], "--responses", files[1])
    assert [json.loads(line)["reward"] for line in out.splitlines()] == [1, 0, None, None]


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"generated_checker": "int main() {}"}, "`generated_checker` does not compile"),
        ({"generated_checker": SCRIPT, "tests": ["assert f(1)"]}, "asserts"),
        ({"generated_checker": SCRIPT, "tests": {"fn_name": "f", "inputs": [[1]], "outputs": [1]}}, "call a"),
        ({"interaction_format": "Ask up to ten questions."}, "`interaction_format` marks an interactive"),
        ({"extra_info": {"is_interactive": True}}, "`is_interactive`"),
        ({"cf_tags": ["math", "interactive"]}, "`cf_tags`"),
        ({"input_mode": "file"}, "`input_mode` is 'file'"),
        ({"output_file": "output.txt"}, "`output_file`"),
        ({"special_judge": True}, "`special_judge` says that a checker"),
        ({"metadata": {"spj": '#include "testlib.h"'}}, "`spj`"),
        ({"judge_type": "special"}, "`judge_type`"),
    ],
)
def test_a_way_of_judging_that_cannot_be_honoured_is_refused(row, cause):
    with pytest.raises(InputError, match=f"task p: .*{cause}"):
        read(**row)


def test_check_refuses_such_rows_too(cli, tmp_path):
    (settings := tmp_path / "settings.yaml").write_text("env: code")
    rows = [{"prompt": "Split.", "tests": TESTS} | more for more in ({"input_mode": "file"}, {"lang": "cpp"})]
    status, out, _ = cli("check", settings, "--tasks", write_rows(tmp_path / "t.jsonl", rows))
    assert status == 1 and "`input_mode`" in out and "`lang`" in out


def test_columns_that_ask_for_nothing_leave_the_suite_as_stored_runs_know_it():
    unset = {"generated_checker": None, "interaction_format": "", "special_judge": "false", "spj": 0}
    usual = {"input_mode": "stdio", "input_file": "", "input_from": "standard input", "tags": ["*special"]}
    assert read(**unset, **usual).answer.digest == "318323a1b75a72c9"
    assert read(checker="def check(*_): return True", special_judge=True).answer.digest == "28f4ea2a0141c22e"
