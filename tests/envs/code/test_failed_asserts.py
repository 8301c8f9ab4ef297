"""What the note of a failed assert shows."""

from itertools import islice

from rollgym import make_env
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.envs.episode.written import grade_response
from tests.support import shared

WRONG = "\nFailure:\nAssertionError\nThe program's last result:\n"


def task_of(test):
    return Code.task_from_row({"problem": "Solve it.", "test": test}, 0)


async def notes(pairs):
    async with make_env("code").open(scoring=True) as pool:
        rewards = [await grade_response(pool.new(), task, fenced(code), 1) for task, code in pairs]
    return [reward.notes["failed_test"] for reward in rewards]


async def test_public_rows_show_the_whole_assert_that_failed_and_no_other():
    [groups] = islice(make_env("code").read_tasks(shared("data/code/HumanEval.jsonl.gz")), 1, 2)
    [cost] = islice(make_env("code").read_tasks(shared("data/code/mbpp.jsonl.gz")), 1)
    pairs = [
        (groups, "def separate_paren_groups(text): return text.split()[:4] if text[1] == '(' else []"),
        (cost, "def min_cost(cost, m, n): return 8"),
    ]
    assert await notes(pairs) == [
        "Test 1 of 1: wrong answer.\nTest:\nassert candidate('() (()) ((())) (((())))') == [\n"
        f"    '()', '(())', '((()))', '(((())))'\n]{WRONG}[]",
        "Test 2 of 3: wrong answer.\nTest:\n"
        f"assert min_cost([[2, 3, 4], [5, 9, 3], [2, 6, 4]], 2, 2) == 12{WRONG}8",
    ]


async def test_a_result_is_written_without_asking_the_program_and_whatever_its_size():
    plain = "[(1,), {'a': {2.5}}, set(), None, b'x', Fraction(1, 3)]"
    ends = "class Own:\n    def __repr__(self): os._exit(0)\n"
    doubling = "x = []\nfor _ in range(99): x = [x, x]\n"
    cases = [
        ("from fractions import Fraction\n", plain, plain),
        ("", "ListNode(1, ListNode(2))", "ListNode(1, ListNode(2, None))"),
        ("", "namedtuple('Pair', 'a b')(1, 2)", "(1, 2)"),
        (ends, "[Own()]", "[<Own object>]"),
        ("", "10**5000", "<a very long int>"),
        (doubling, "x", "[" * 99),
        ("x = []\nx.append(x)\n", "x", "[" * 99),
    ]
    task = task_of("assert f() == 0")
    found = await notes((task, f"{before}def f(): return {value}") for before, value, _ in cases)
    for note, (_, _, shown) in zip(found, cases, strict=True):
        assert note.startswith(f"Test 1 of 1: wrong answer.\nTest:\nassert f() == 0{WRONG}{shown}")


async def test_an_earlier_result_is_not_shown_for_a_call_that_gave_none():
    task = task_of("assert f(1) == 1\nassert f(0) == 0")
    raised, ended = await notes(
        [(task, "def f(n): return 1 // n"), (task, "def f(n): return n or os._exit(3)")]
    )
    assert "Test:\nassert f(0) == 0\nFailure:\nZeroDivisionError" in raised
    assert "No assert failed" in ended and "last result" not in raised + ended
