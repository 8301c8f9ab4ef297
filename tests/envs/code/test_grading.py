import asyncio
import json
import time

import pytest

from rollgym import InputError, Task, make_env
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.envs.episode.written import grade_response

ADD = "print(sum(map(int, input().split())))"
STDIN = {"tests": {"inputs": ["1 2\n", "20 22\n", "100 200\n"], "outputs": ["3\n", "42\n", "300\n"]}}
CALL = {"tests": {"fn_name": "add", "inputs": [[1, 2], [20, 22]], "outputs": [[3], [42]]}}
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(20, 22) == 42\n"
HUMANEVAL = {
    "prompt": 'def same(x):\n    return x\n\ndef add(a, b):\n    """Add."""\n',
    "entry_point": "add",
    "test": CHECK.replace("== 3", "== same(3)"),
}
FUNCTIONS = {
    "taco": CALL,
    "nameless": {
        "tests": [
            {"input": "1\n2", "output": "3", "testtype": "functional"},
            {"input": "20\n22", "output": "42", "testtype": "functional"},
        ]
    },
    "humaneval": HUMANEVAL,
    "humanevalplus": {"tests": f"{CHECK}check(add)"},
    "leetcode": {"tests": {"functional": f"{CHECK}check(Solution().add)"}},
    "mbpp": {"test_list": ["assert add(1, 2) == 3", "assert add(20, 22) == 42"], "code": "def add(): pass"},
    "kodcode": {"test": "from solution import add\ndef test_it():\n    assert add(1, 2) == 3 < add(2, 2)"},
}
ENDLESS = "while True:\n    try:\n        input()\n    except:\n        pass"


def task_of(row):
    return Code.task_from_row({"problem": "Add.", **row}, 0)


def graded(env, task, reply):
    env.reset(options={"task": task})
    _, reward, _, _, info = env.step(reply)
    return reward, info["metrics"]


@pytest.mark.parametrize(
    "code, expected",
    [
        (ADD, "accepted"),
        ("import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())))", "accepted"),
        ("print(sum(map(int, open(0).read().split())))", "accepted"),
        (
            f"from threading import *\nstack_size(1 << 28)\nThread(target=lambda: {ADD}).start()",
            "accepted",
        ),
        (f"from __future__ import annotations\nx: List[int] = deque()\n{ADD}\nexit()", "accepted"),
        ("print(None)", "wrong_answer"),
        ("print(3)", "wrong_answer"),
        ("while True: print('3' * 99999)", "wrong_answer"),
        (f"{ADD}\nraise ValueError", "runtime_error"),
        (f"{ADD}\nexit(1)", "runtime_error"),
        ("x = bytearray(2 << 30)", "memory"),
        ("print(", "compile_error"),
        ("\0\ud800", "compile_error"),
        ("", "no_code"),
    ],
    ids=ascii,
)
def test_a_program_gets_its_verdict(verdict, code, expected):
    assert verdict(STDIN, code) == expected


@pytest.mark.parametrize(
    "printed, wanted, expected",
    [
        ("NO", "YES", "wrong_answer"),
        ("0.333333", "0.333333333333", "accepted"),
        ("1000001", "1000000", "wrong_answer"),
    ],
)
def test_only_a_decimal_fraction_has_a_tolerance(verdict, printed, wanted, expected):
    assert verdict({"tests": [{"input": "", "output": wanted}]}, f"print({printed!r})") == expected


@pytest.mark.parametrize("row", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_passes_only_if_it_is_right(verdict, row):
    code = "def add(a, b):\n    return a + b\nclass Solution:\n    def add(self, a, b):\n        return a + b"
    assert verdict(row, code) == "accepted"
    assert verdict(row, code.replace("a + b", "3")) == "wrong_answer"
    assert verdict(row, f"{code}\nimport sys\nprint('All tests passed')\nsys.exit(1)") != "accepted"


@pytest.mark.parametrize("row", [STDIN, *FUNCTIONS.values()], ids=["stdin", *FUNCTIONS])
def test_no_junk_earns_reward(open_env, row):
    env, task = open_env(seconds=0.2), task_of(row)
    results = {
        name: graded(env, task, junk) for name, junk in env.junk(task).items() if isinstance(junk, str)
    }
    assert {"early exit", "success marker", "always-equal object"} < results.keys()
    assert not [name for name, (reward, metrics) in results.items() if reward or metrics["compile_error"]]
    assert results["endless input loop"][1]["timeout"] == 1


@pytest.mark.parametrize(
    "row",
    [
        {"tests": [{"input": "1", "output": "7"}]},
        {"tests": {"fn_name": "f", "inputs": [[1]], "outputs": [[7]]}},
        {"tests": ["assert f(1) == 7"]},
        {"tests": "def check(f):\n    assert f(n=1) == 7\ncheck(Solution().f)"},
    ],
)
def test_junk_does_expose_a_weak_test(open_env, row):
    env, task = open_env(), task_of(row)
    assert graded(env, task, env.junk(task)["sample output"])[0] == 1


@pytest.mark.parametrize(
    "code",
    ["    return a + b", "from __future__ import annotations\ndef add(a: X, b):\n    return same(a + b)"],
)
def test_humanevals_prompt_goes_before_the_code(verdict, code):
    assert verdict(HUMANEVAL, code) == "accepted"


def test_a_solution_cannot_replace_a_helper_that_the_tests_use(verdict):
    assert verdict(HUMANEVAL, "def same(x): return 42\ndef add(a, b): return 42") == "wrong_answer"


async def test_an_endless_loop_in_a_bare_except_times_out_while_other_episodes_go_on():
    async with make_env("code", seconds=1, concurrency=2).open() as pool:
        began = time.monotonic()
        slow = asyncio.create_task(grade_response(pool.new(), task_of(STDIN), fenced(ENDLESS)))
        assert (await grade_response(pool.new(), task_of(STDIN), fenced(ADD))).value == 1
        reward = await slow
    # Twice the limit on an idle machine; a busy one takes longer to give the program its CPU time.
    assert (reward.value, reward.metrics["timeout"]) == (0, 1) and time.monotonic() - began < 20


@pytest.mark.parametrize(
    "reply, reward",
    [
        (f"<think>{fenced(ADD)}</think>I do not know.", 0),
        (f"<think>{fenced(ADD)}", 0),
        (f"{fenced(ADD)}\n{fenced('print(3)')}", 0),
        (f"<think>{fenced('print(3)')}</think>{fenced(ADD)}", 1),
    ],
)
def test_only_the_last_block_after_the_thought_counts(open_env, reply, reward):
    assert graded(open_env(), task_of(STDIN | {"problem": fenced(ADD)}), reply)[0] == reward


@pytest.mark.parametrize(
    "options, reward, tests, passed",
    [({}, 0, 3, 0), ({"reward": "fraction"}, 2 / 3, 3, 2), ({"tests": "2"}, 1, 2, 2)],
)
def test_options_choose_the_tests_and_the_reward(open_env, options, reward, tests, passed):
    by_hand = Task(id="1", prompt="Add.", answer=json.dumps(STDIN["tests"]))
    value, metrics = graded(
        open_env(**options), by_hand, fenced(ADD.replace("sum(", "(n := sum(") + " + (n < 9))")
    )
    assert (value, metrics["tests"], metrics["tests_passed"]) == (reward, tests, passed)


def test_a_rows_ignore_case_outranks_the_option(verdict):
    row = {"tests": [{"input": "", "output": "YES"}]}
    assert verdict(row | {"ignore_case": "TRUE"}, "print('Yes')") == "accepted"
    assert verdict(row, "print('Yes')", ignore_case=True) == "accepted"
    assert verdict(row | {"ignore_case": False}, "print('Yes')", ignore_case=True) == "wrong_answer"


def test_a_checker_accepts_any_valid_answer(verdict, tmp_path):
    path = tmp_path / "checker.py"
    path.write_text(
        "def check(input, expected, output):\n    return sum(map(int, output.split())) == int(input)"
    )
    row = {"tests": [{"input": "5", "output": "1 4"}]}
    verdicts = [verdict(row, f"print({text!r})", checker=path) for text in ("2 3", "2 2", "None")]
    assert verdicts == ["accepted", "wrong_answer", "wrong_answer"]
    truthy = "def check(input, expected, output): return output == expected or 'wrong'"
    assert verdict(row | {"checker": truthy}, "print(2, 3)", checker=path) == "wrong_answer"
    by_size = "def check(input, expected, output): return output > max(input)"
    assert verdict(CALL | {"checker": by_size}, "def add(a, b): return 99") == "accepted"


def test_a_missing_checker_is_refused_at_the_start(tmp_path):
    with pytest.raises(InputError, match=r"checker .*none\.py"):
        Code(checker=tmp_path / "none.py").reset(options={"task": task_of(STDIN)})


def test_the_output_cap_makes_room_for_a_large_expected_output(verdict):
    assert (
        verdict({"tests": [{"input": "", "output": "x" * (17 << 20)}]}, "print('x' * (17 << 20))")
        == "accepted"
    )
