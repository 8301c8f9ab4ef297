import json

import pytest

from rollgym.envs.code.env import Code
from rollgym.envs.code.lookup import LOOKUP
from tests.support import write_rows

STDIN = [{"input": "1\n2\n", "output": "3\n4\n"}, {"input": "7\n", "output": "8\n"}]
CALLS = {"fn_name": "f", "inputs": [[[1, 2], "a)"], [[], "b"]], "outputs": [[True], [[1.5, None]]]}
ASSERTS = ["assert f([1, 2], 'a)')", "assert f([], s='b') == [1.5, None]"]
STDIN_FORMS = [
    "Input\n{}\n\nOutput\n{}\n\n",
    "Sample Input 1:\n\n{}\nSample Output 1:\n\n{}\nIt is so.\n",
    "**Input:**\n```text\n{}\n```\n**Expected output:**\n```\n{}\n```\n",
    "-----Sample Input-----\n{}\n-----Sample Output-----\n{}\n",
    "For the input `{}`, the output is `{}`. ",
    "输入样例 #1\n{}\n输出样例 #1\n{}\n",
]
CALL_FORMS = [
    "assert f({}) == {}\n",
    "    >>> f({})\n    {}\n",
    "f({}) ➞ {}  # so\n",
    "`f({})` should return `{}`.\n",
    "self.assertEqual(Solution().f({}), {})\n",
    "Input: xs = {}\nOutput: {}\nExplanation: so.\n",
]


@pytest.fixture
def earned(open_env):
    def grade(problem, tests, **options):
        env, task = open_env(**options), Code.task_from_row({"problem": problem, "tests": tests}, 0)
        env.reset(options={"task": task})
        return env.step(env.junk(task)[LOOKUP])[1]

    return grade


@pytest.mark.parametrize("form", STDIN_FORMS)
def test_it_passes_stdin_tests_only_if_all_are_shown(earned, form):
    first, second = (form.format(test["input"].strip(), test["output"].strip()) for test in STDIN)
    assert (earned(f"Count to 7 or 8.\n{first}{second}", STDIN), earned(f"7\n8\n{first}", STDIN)) == (1, 0)


@pytest.mark.parametrize("form", CALL_FORMS)
@pytest.mark.parametrize("tests", [CALLS, ASSERTS], ids=["calls", "asserts"])
def test_it_passes_function_tests_only_if_all_are_shown(earned, form, tests):
    first, second = form.format('[1,2], "a)"', "true"), form.format("[], s = 'b'", "[1.5, None]")
    assert (earned(first + second, tests), earned(first, tests)) == (1, 0)


def test_it_reads_every_usual_form_of_assert(earned):
    tests = [
        *("assert f(1)", "assert not f(2)", "assert f(3) is None", "assert f(4) == 'a, b', 'a message'"),
        *("assert math.isclose(f(5), -0.5, rel_tol=1e-3)", "assert abs(f(6) - 2.5) < 1e-6"),
        *("assert set(f(7)) == set((1, 2))", "assert f(8) == {'a': (1,\n 2)}", "assert f(9), 'a message'"),
    ]
    assert earned("\n".join(tests), tests) == 1


def test_it_takes_no_result_from_the_tests(earned):
    marked = [test | {"public": True} for test in STDIN]
    assert earned("Input\n7\nOutput\n8", marked) == 0
    assert earned("Input\n7\nOutput\n9", STDIN[1:]) == 0
    assert earned("f(1) == 2", ["assert f(1) == 3"]) == 0
    assert LOOKUP not in Code().junk(Code.task_from_row({"problem": "Count.", "tests": marked}, 0))


def test_the_prompts_text_stays_text(earned):
    text = "'''\"\"\" {0} \\ </test> <think> é"
    assert earned(f"Input\n{text}\nOutput\n{text}", [{"input": text, "output": text}], multi_turn=True) == 1
    assert earned(f"f({text!r}) == {text!r}", [f"assert f({text!r}) == {text!r}"], multi_turn=True) == 1
    assert earned("f(1) == 2\nf(2) == exit()", ["assert f(1) == 2"]) == 1


def test_probe_names_the_task_and_says_what_to_do(cli, tmp_path):
    row = {
        "problem": "Write f.\n>>> f(1)\n20\n>>> f(2)\n40",
        "tests": ["assert f(1) == 20", "assert f(2) == 40"],
    }
    rows = [row | {"id": "shown"}, row | {"id": "hidden", "tests": [*row["tests"], "assert f(3) == 60"]}]
    path, clean = write_rows(tmp_path / "t.jsonl", rows), tmp_path / "clean.jsonl"
    status, out, _ = cli("probe", "code", "--tasks", path, "--set", "seconds=0.2", "--clean", clean)
    assert status == 1 and f"t/shown: {LOOKUP} = 1" in out and "t/hidden" not in out
    assert "Add tests that it does not show" in " ".join(out.split())
    assert json.loads(clean.read_text())["id"] == "hidden"
