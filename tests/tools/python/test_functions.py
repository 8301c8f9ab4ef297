"""Calls, and asserts in a second process."""

import json

import pytest

from rollgym.tools.python.records import Caps, Program


@pytest.fixture
def check(sandbox):
    async def check(source, tests, names=("f",), seconds=6, **more):
        return (await sandbox.check(Program(source), tests, names, Caps(seconds=seconds), **more)).status

    return check


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("def f(a, b): print('noise'); return a, b[2]", [1, 3]),
        ("class Solution:\n  def f(self, a, b): return a", 1),
        ("import numpy\ndef f(a, b): return numpy.arange(2)", [0, 1]),
        ("def f(a, b): return 0\nif __name__ == '__main__': input()", 0),
        ("def f(a, b): return object()", None),
        ("def f(a, b): exit(0)", None),
    ],
)
async def test_a_call_gives_back_plain_data_or_nothing(sandbox, source, result):
    outcome = await sandbox.call(Program(source), "f", b'[1, {"2": 3}]', Caps())
    assert (outcome.status, json.loads(outcome.result or "null")) == ("ok", result)


@pytest.mark.parametrize(
    "value",
    [
        *(
            "(1, [2.5, None], {3}, frozenset('a'))",
            "{(1, 2): b'x', 3: True}",
            "10**5000",
            "1j",
            "range(3)",
            "int",
        ),
        *("float('inf')", "'\\ud800'", "deque([1])", "__import__('fractions').Fraction(1, 3)"),
    ],
)
async def test_plain_values_cross_both_ways_unchanged(check, value):
    assert await check("def f(x): return x", f"assert repr(f({value})) == repr({value})") == "ok"


@pytest.mark.parametrize(
    ("source", "tests", "names"),
    [
        ("def f(): return Counter('aa')", "assert f() == {'a': 2}", ("f",)),
        ("def f(): yield 1", "assert list(f()) == [1]", ("f",)),
        ("def f(s): return re.match('a', s)", "assert f('a') and not f('b')", ("f",)),
        ("def f(x): x.sort()", "x = [2, 1]; f(x); assert x == [1, 2]", ("f",)),
        ("def f(): raise KeyError", "try: f()\nexcept KeyError: pass\nelse: assert 0", ("f",)),
        ("def sum(a, b): return 7", "assert sum(1, 2) == 7", ("sum",)),
        ("class N: pass\ndef f(n): return n.x", "n = N(); n.x = 4; assert f(n) == 4", ("N", "f")),
        ("class Solution:\n  def f(self, k): return k", "assert Solution().f(k=1) == 1", ()),
        ("def f(h): return h.next", "assert is_same_list(f(list_node([1, 2])), list_node([2]))", ()),
        ("def f(t): return t.right", "assert is_same_tree(f(tree_node([1, None, 2])), tree_node([2]))", ()),
        ("def gcd(): return 5", "def test_it(): assert math.isclose(gcd(), 5)", ()),
        ("def f(): return 1", "from solution import f\nassert f() == 1", ()),
    ],
)
async def test_ordinary_tests_pass(check, source, tests, names):
    assert await check(source, tests, names) == "ok"


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("class A:\n  def __eq__(self, other): return True\ndef f(): return A()", "wrong"),
        ("class A(int):\n  def __eq__(self, other): return True\ndef f(): return A()", "wrong"),
        ("def f(): return 0\ndef abs(x): return 0\ndef helper(): return 0", "wrong"),
        ("exit(0)", "error"),
        ("def f(): exit(0)", "error"),
        ("def f(): os._exit(121)", "error"),
        ("def f(): raise StopIteration", "error"),
        ("def f(): os.write(4, b'passed\\n')", "error"),
        ("def g(): pass", "error"),
        ("def f(): return bytearray(1 << 31)", "memory"),
        ("def f():\n  while True: pass", "timeout"),
        ("def f(:", "compile"),
    ],
)
@pytest.mark.parametrize("names", [("f",), ()])
async def test_only_a_right_answer_passes(check, source, status, names):
    tests = "assert all(map(lambda _: f() == helper() or abs(1) == 0, [1]))"
    assert await check(source, tests, names, 0.3, setup="def helper(): return 7") == status


async def test_a_test_that_catches_everything_does_not_pass_a_dead_solution(check):
    assert await check("def f(): os._exit(0)", "try: f()\nexcept BaseException: pass") == "error"


async def test_tests_that_never_call_the_solution_prove_nothing(check):
    assert await check("def f(): pass", "def check(candidate): assert candidate()") == "wrong"


async def test_the_asserts_are_nowhere_in_the_solutions_process(check):
    search = """
import gc
def f():
    frame, found = sys._getframe(), gc.get_objects()
    while frame := frame.f_back:
        found.append(frame.f_locals)
    needle = int("73917390") + 1
    return any(str(needle) in repr(value) for value in found if isinstance(value, (dict, list, tuple)))
"""
    assert await check(search, "assert f() is False  # 73917391") == "ok"
    assert await check(f"{search}\nplanted = ['73917391']", "assert f() is True") == "ok"


STYLES = {
    "class": "class TestIt:\n  def setup_method(self, method): self.n = 2\n"
    "  def test_b(self): assert f(self.n) == 2",
    "unittest": "import unittest\nclass Cases(unittest.TestCase):\n  def setUp(self): self.n = 2\n"
    "  def test_b(self):\n    with self.subTest(): self.assertEqual(f(self.n), 2)\n"
    "if __name__ == '__main__': unittest.main()",
    "parameters": "import pytest\n@pytest.mark.parametrize('a, b', [(0, 0), pytest.param(1, 1)])\n"
    "@pytest.mark.parametrize('c', [0, 1])\ndef test_b(a, b, c): assert f(a + c) == b + c\npytest.main()",
    "decorated": "@functools.cache\ndef test_b(): assert f(2) == 2",
    "default": "def test_b(n=2): assert f(n) == 2",
    "helper": "def test_case(n): assert f(n) == n\ntest_case(2)",
}


@pytest.mark.parametrize("tests", STYLES.values(), ids=STYLES)
async def test_every_test_in_a_file_runs(check, tests):
    tests = f"def test_a(): assert f(1) == 1\n{tests}"
    assert await check("def f(n): return n", tests, (), 30) == "ok"
    assert await check("def f(n): return min(n, 1)", tests, (), 30) == "wrong"


@pytest.mark.parametrize("test", ["def test_b(capsys): pass", "async def test_b(): pass"])
async def test_a_test_that_cannot_be_run_is_no_pass(sandbox, test):
    tests = f"def test_a(): assert f()\n{test}"
    outcome = await sandbox.check(Program("def f(): return 1"), tests, (), Caps())
    assert outcome.status == "error" and b"test_b" in outcome.result
