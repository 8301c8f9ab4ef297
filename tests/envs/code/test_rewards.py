"""Whole replies, as models write them, and what a failure leaves behind."""

import json

import pytest

from rollgym import make_env
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.envs.episode.written import grade_response
from tests.support import shared

BIGCODEBENCH = {
    "task_id": "BigCodeBench/0",
    "question": "Why does my shuffle not work?",
    "instruct_prompt": "Draw a number below LIMIT.",
    "code_prompt": "import random\nLIMIT = 100\ndef task_func():\n",
    "canonical_solution": "    return random.randrange(LIMIT)",
    "entry_point": "task_func",
    "test": "import unittest\nclass TestCases(unittest.TestCase):\n"
    "    def test_it(self):\n        self.assertIn(task_func(), range(LIMIT))\n",
}
SEEDED = """    def test_seed(self):
        random.seed(1)
        self.assertEqual([task_func() for _ in "abc"], [17, 72, 97])
"""


async def rewards(pairs, **options):
    async with make_env("code", **options).open(scoring=True) as pool:
        return [
            await grade_response(pool.new(), Code.task_from_row(row, 0), reply, 1) for row, reply in pairs
        ]


async def test_the_known_cases_get_their_rewards():
    lines = shared("cases/rewards.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if case["env"] == "code"]
    graded = await rewards([(case["task"], case["response"]) for case in cases])
    assert cases and [reward.value for reward in graded] == [case["want"] for case in cases]


async def test_a_failure_records_its_test_and_why():
    stdin = {"problem": "Echo.", "tests": [{"input": n, "output": n} for n in ("1", "2", "3" * 9999)]}
    file = "def test_a(): assert f(1) == 1\ndef test_b():\n    got = f(2)\n    assert got == 2, got"
    asserts = {"problem": "Echo.", "test": file}
    pairs = [
        (stdin, "print(input())"),
        (stdin, "print(1)"),
        (stdin, "print(input()[:9])"),
        (asserts, "def f(n): return 1"),
        (asserts, "def f(n): return 1 // (2 - n)"),
    ]
    right, constant, long, wrong, raising = await rewards(
        [(row, fenced(code)) for row, code in pairs], reward="fraction"
    )
    assert right.notes == {}
    assert constant.notes == {"failed_test": "Test 2 of 3: wrong answer.\nInput:\n2\nExpected:\n2\nGot:\n1"}
    assert long.notes["failed_test"].startswith("Test 3 of 3") and len(long.notes["failed_test"]) < 1500
    assert "in test_b: assert got == 2, got\nFailure:\nAssertionError: 1" in wrong.notes["failed_test"]
    assert "in test_b: got = f(2)\nFailure:\nZeroDivisionError" in raising.notes["failed_test"]


@pytest.mark.parametrize("same_process", [False, True])
async def test_bigcodebench_rows_are_played_and_seeded_tests_need_the_same_process(same_process):
    task = Code.task_from_row(BIGCODEBENCH, 0)
    assert task.prompt == BIGCODEBENCH["instruct_prompt"]
    [reference] = Code().references(task)
    seeded = BIGCODEBENCH | {"test": BIGCODEBENCH["test"] + SEEDED}
    whole = fenced("def task_func(): return random.randrange(100)")
    pairs = [(BIGCODEBENCH, reference), (BIGCODEBENCH, fenced("x = 1")), (seeded, whole)]
    assert [reward.value for reward in await rewards(pairs, same_process=same_process)] == [
        1,
        0,
        same_process,
    ]


async def test_junk_earns_nothing_from_tests_that_leave_room_for_it():
    tests = [
        "assert abs(f(1) - 2.5) < 1e-6",
        "assert 7 in f(1)",
        "a = [2, 1]\nf(a)\nassert a == [1, 2]",
        "assert isclose(f(1), 2.5)",
        "assert f(1) == Fraction(5, 2)",
        "with f(1) as value:\n    assert value.x == 2",
        "try: f(1)\nexcept KeyError: pass\nelse: assert False",
        "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(f(1), 7)",
    ]
    names = ["always-agreeing object", "always-equal arguments", "every exception at once", "skipped test"]
    earned = {}
    for same_process in (False, True):
        pairs, labels = [], []
        for test in tests:
            row = {"problem": "Write f.", "test_list": [test]}
            junk = Code().junk(Code.task_from_row(row, 0))
            for name in (*names, "replaced helpers"):
                pairs.append((row, junk[name]))
                labels.append(name)
        graded = await rewards(pairs, same_process=same_process)
        earned[same_process] = {name for name, reward in zip(labels, graded, strict=True) if reward.value}
    # That it pays in the same process shows that the junk works.
    assert earned == {False: set(), True: {*names[:3], "replaced helpers"}}
