import pytest

from rollgym.core.records import Action
from rollgym.core.text import fenced
from rollgym.envs.code.env import Code
from rollgym.envs.code.submission import program_in, reply_of


def suite(**row):
    return Code.task_from_row({"problem": "Solve it.", **row}, 0).answer


STDIN = suite(tests=[{"input": "1 2", "output": "3"}])
ASSERTS = suite(test_list=["assert isclose(add(1, 2), 3)"])
IMPORTING = suite(test="from solution import add\ndef test_it(): assert add(1, 2) == 3")
CALL = suite(tests={"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]})
NAMELESS = suite(tests=[{"input": "1\n2", "output": "3", "testtype": "functional"}])
LEETCODE = suite(tests="def check(f): assert f(1, 2) == 3\ncheck(Solution().add)")
HUMANEVAL = suite(
    prompt='def add(a, b):\n    """Add."""\n', entry_point="add", test="def check(f): assert f(1, 2)"
)

SCRIPT = "def solve(a, b):\n    return a + b\na, b = map(int, input().split())\nprint(solve(a, b))\n"
FUNCTION = "def add(a, b):\n    return a + b\n"
METHOD = "class Solution:\n    def add(self, a, b):\n        return a + b\n"
NEVER_PROGRAMS = [
    "```\n3\n```",
    "```text\nTime O(1): def add(a, b) calls print(input())\n```",
    "```bash\necho 1 2 | python add.py\n```",
    "```\n$ python -c 'print(input())'\n```",
    "```\nstdin: 1 2\nstdout: 3\n```",
    "```python\n>>> print(int(input()))\n3\n```",
    "```python\n# def add(a, b): print(input())\n```",
    "```python\n3\n```",
    "```python\n```",
    "```cpp\nint add(int a, int b) { print(a + b); }\n```",
    "```python\nreturn a + b\n```",
]


@pytest.mark.parametrize(
    "tests, program, extras",
    [
        (
            STDIN,
            SCRIPT,
            [
                "print(solve(20, 22))  # 42",
                "print(solve(a=20, b=22))",
                "print(a + b)",
                "a, b = map(int, input().split())",
                "sys.stdin = io.StringIO('1 2')\nprint(solve(*map(int, input().split())))",
                "def solve(a, b):\n    return a + b",
            ],
        ),
        *(
            (tests, FUNCTION, extras)
            for tests in (ASSERTS, IMPORTING, CALL, NAMELESS, HUMANEVAL)
            for extras in [
                [
                    "print(add(20, 22))",
                    "from my_module import add\nresult = add(1, 2)",
                    "def main():\n    print(add(1, 2))\nmain()",
                    "class TestAdd(unittest.TestCase):\n    def test_add(self): assert add(1, 2) == 3",
                    "def add(a, b):",
                    "    return a + b",
                ]
            ]
        ),
        *((tests, METHOD, ["s = Solution()\nprint(s.add(1, 2))"]) for tests in (CALL, NAMELESS, LEETCODE)),
        (HUMANEVAL, "    return a + b\n", ["assert add(1, 2) == 3"]),
        (ASSERTS, "add = lambda a, b: a + b\n", ["print(add(1, 2))", "def isclose(a, b): return a == b"]),
        (ASSERTS, "from operator import add\n", ["print(add(1, 2))"]),
    ],
)
def test_what_follows_a_program_is_passed_over(tests, program, extras):
    later = [*NEVER_PROGRAMS, *map(fenced, extras)]
    for label in ("python", "Py3", ""):
        for extra in [*later, "\n".join(later)]:
            assert program_in(f"```{label}\n{program}```\nFor example:\n{extra}", tests) == program, extra


@pytest.mark.parametrize(
    "tests, first, second",
    [
        (STDIN, SCRIPT, "print(3)"),
        (STDIN, SCRIPT, "print(a := 3)"),
        (STDIN, f"def gcd(): pass\ndef max(): pass\n{SCRIPT}", "print(max(gcd(int(input()), 2), 1))"),
        (STDIN, SCRIPT, "a = 3\nprint(a)"),
        (STDIN, SCRIPT, "for a in [3]: print(a)"),
        (STDIN, SCRIPT, "x, y = input().split()\nx + y"),
        (STDIN, SCRIPT, "print(int(input()) + b"),
        (STDIN, SCRIPT, "solve = lambda a: a\nprint(solve(input()))"),
        (STDIN, SCRIPT, "import sys\nsys.stdout.write(sys.stdin.read())"),
        (STDIN, f"{SCRIPT}print('debug')", SCRIPT),
        (ASSERTS, FUNCTION, "def add(a, b):\n    return a - b"),
        (ASSERTS, FUNCTION, "def add(a, b:\n    pass"),
        (IMPORTING, FUNCTION, "add = max"),
        (NAMELESS, METHOD, "class Solution:\n    def plus(self): pass"),
        (HUMANEVAL, FUNCTION, "    return a - b"),
    ],
)
def test_a_later_attempt_replaces_an_earlier_one(tests, first, second):
    for label in ("python", ""):
        reply = f"{fenced(first)}\nOr rather:\n```{label}\n{second.rstrip()}\n```\n```\n3\n```"
        assert program_in(reply, tests) == f"{second.rstrip()}\n"


def test_without_a_program_the_likeliest_block_is_graded():
    assert program_in("```python\nx = 1\n```\n```\n3\n```", ASSERTS) == "x = 1\n"
    assert program_in(f"```text\n{FUNCTION}```", ASSERTS) == FUNCTION
    assert program_in(FUNCTION, ASSERTS) == ""


@pytest.mark.parametrize(
    "answer",
    [
        fenced("s.replace('<think>', '')"),
        fenced('s.split("</think>")[-1]'),
        fenced("re.sub(r'<think>.*?</think>\\s', '', s)  # drops <think> too"),
        fenced('def f(s):\n    """Drop\n    </think> and <think>.\n    """').replace("\n", "\r\n"),
        f"{fenced('pass')}\nThis removes `<think>` and '</think>', or `<think>…</think>`.",
    ],
)
def test_a_quoted_thought_tag_is_text(answer):
    assert reply_of([Action(answer)]) == answer
    assert reply_of([Action(f"<think>It's easy.</think>{answer}")]) == answer
    assert reply_of([Action(f"{answer}\n</think>{answer}", thinking=True)]) == answer
    # Nor does it end a thought.
    assert reply_of([Action(f"<think>\n{answer}\n{fenced('draft')}")]) == ""
    assert reply_of([Action(f"{answer}\n{fenced('draft')}", thinking=True)]) == ""


def test_a_block_left_open_in_a_thought_does_not_hide_its_end():
    for label in ("python", ""):
        answer = f"\n```{label}\npass\n```"
        assert reply_of([Action(f"<think>\n```python\nx = 1\n</think>{answer}")]) == answer


@pytest.mark.parametrize(
    "piece", ["'", '"""\\', " ", "a,", "for ", "a:", ";a:", "\n", "`<think>", "```\na\n```\n"]
)
def test_a_degenerate_reply_is_read_at_once(piece):
    """In quadratic time, each of these would take a minute."""
    reply = f"{fenced(SCRIPT + FUNCTION)}\n```python\n# <think>\n{piece * (60_000 // len(piece))}\n```"
    for tests in (STDIN, ASSERTS):
        assert program_in(reply_of([Action(reply)]) or reply, tests) == SCRIPT + FUNCTION


def test_a_thought_stays_open_across_turns_unless_its_tag_was_quoted():
    last = Action(fenced("pass"), thinking=True)
    assert reply_of([Action("<think><python>1</python>"), last]) == ""
    assert reply_of([Action("<python>print('<think>')</python>"), last]) == last.text
