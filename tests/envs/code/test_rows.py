import base64
import gc
import json
import pickle
import weakref
import zlib

import pyarrow
import pyarrow.parquet
import pytest

from rollgym import InputError, Message, Rendered, make_env
from rollgym.core.text import last_block
from rollgym.data.rows import read_rows
from rollgym.envs.code.env import Code
from rollgym.envs.code.suite import Case, public_cases

PAIRS = [{"input": "1 2\r\n", "output": "3\n"}, {"input": "4 5\n", "output": "9\n"}]
COLUMNS = {"inputs": ["1 2\n", "4 5\n"], "outputs": ["3\n", "9\n"]}
CALLS = [{"input": '[1, 2]\n"a"', "output": "[3]", "testtype": "functional"}]
STARTER = "# class Node:\n#     def walk(self):\nclass Solution:\n    def add(self, a, b):\n        "


def read(**row):
    return Code.task_from_row({"id": "p7", "problem": "Add.", **row}, 0)


def compressed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def columns(*pairs):
    return {side: [pair[side] for pair in pairs] for side in ("input", "output")}


@pytest.mark.parametrize(
    "row, public",
    [
        ({"input_output": json.dumps(COLUMNS)}, 0),
        ({"tests": {"inputs": [["1 2"], ["4 5"]], "outputs": [["3"], [9]], "fn_name": None}}, 0),
        ({"Tests": json.dumps(PAIRS), "examples": ["prose"]}, 0),
        ({"tests": "[]", "verification_info": repr({"test_cases": PAIRS, "language": "python"})}, 0),
        ({"reward_model": {"ground_truth": json.dumps({"tests": json.dumps(PAIRS)})}}, 0),
        ({"reward_model": json.dumps(json.dumps(COLUMNS))}, 0),
        ({"label": PAIRS, "extra_info": {"tests": PAIRS}}, 0),
        (
            {
                "public_tests": columns(PAIRS[0]),
                "private_tests": columns(),
                "generated_tests": columns(PAIRS[1]),
            },
            1,
        ),
        (
            {
                "public_test_cases": json.dumps(PAIRS[:1]),
                "private_test_cases": compressed(json.dumps(PAIRS[1:])),
            },
            1,
        ),
        ({"examples": PAIRS[:1], "official_tests": PAIRS, "generated_tests": 20}, 1),
    ],
)
def test_every_shape_of_stdin_tests_gives_the_same_cases(row, public):
    task = read(**row)
    assert task.answer.cases == (Case(b"1 2\n", b"3\n", bool(public)), Case(b"4 5\n", b"9\n"))
    assert "4 5" not in repr(task) and pickle.loads(pickle.dumps(task)) == task


@pytest.mark.parametrize(
    "row",
    [
        {"input_output": {"fn_name": "add", "inputs": [[[1, 2], "a"]], "outputs": [[3]]}},
        {"tests": [{"type": "function_call", "fn_name": "add", "input": [[1, 2], "a"], "output": [3]}]},
        {"tests": CALLS, "metadata": '{"func_name": "add"}'},
        {"tests": [CALLS[0] | {"metadata": {"func_name": "add"}}]},
        {"tests": CALLS, "starter_code": STARTER},
        {"tests": CALLS, "prompt": [{"role": "user", "content": f"Add.\n```python\n{STARTER}\n```"}]},
    ],
)
def test_every_shape_of_call_tests_gives_the_same_cases(row):
    suite = read(**row).answer
    assert (suite.rules.kind, suite.rules.names) == ("call", ("add",))
    assert suite.cases == (Case(b'[[1, 2], "a"]', b"[3]"),)


def test_an_integer_of_any_length_is_read():
    digits = "9" * 5000
    [case] = read(tests=f'{{"fn_name": "f", "inputs": [[{{"a": {digits}}}]], "outputs": [1]}}').answer.cases
    assert case.input.decode() == f'[{{"a": {digits}}}]'


@pytest.mark.parametrize(
    "row, message",
    [
        ({}, "no tests"),
        ({"tests": "[]"}, "no tests"),
        ({"input_output": {"inputs": [], "outputs": []}}, "no tests"),
        ({"tests": {"inputs": ["1", "2"], "outputs": ["1"]}}, "2 inputs but 1 outputs"),
        ({"tests": [{"input": "1"}]}, "test 1 needs"),
        ({"tests": [{"input": "1", "output": None}]}, "test 1 cannot be read"),
        ({"tests": '[{"input": "1", "outp'}, "not valid JSON"),
        ({"answer": "42"}, "checks anything"),
        ({"test": "def check(f):\n    assert f()"}, "no `entry_point`"),
        ({"private_test_cases": compressed(len)}, "asks for builtins.len"),
        ({"tests": PAIRS, "checker": "def check(:"}, "does not compile"),
        ({"tests": PAIRS, "checker": "def judge(): pass"}, "defines check"),
        ({"tests": PAIRS, "ignore_case": "perhaps"}, "true or false"),
    ],
)
def test_a_row_that_cannot_be_graded_is_refused_by_id(row, message):
    with pytest.raises(InputError, match=f"task p7: .*{message}"):
        read(**row)


def test_a_group_shares_one_suite_which_is_freed_after_it():
    first, second = (read(tests=json.dumps(PAIRS * 99)) for _ in range(2))
    assert first.answer is second.answer
    assert repr(read(tests=json.dumps(PAIRS * 99), ignore_case=True).answer) != repr(first.answer)
    suite = weakref.ref(first.answer)
    del first, second
    gc.collect()
    assert suite() is None


def test_parquet_holds_one_large_row_at_a_time(tmp_path):
    table = pyarrow.table({"tests": [str(n) * (3 << 20) for n in range(10)]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet", write_batch_size=1, use_dictionary=False)
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() - before for _ in read_rows(tmp_path / "t.parquet")]
    assert len(held) == 10 and max(held) < 16 << 20


def test_mbpp_shows_one_assert_and_asks_only_for_the_names_that_tests_use():
    asserts = ["assert sum(1) == 2", "assert sum(5) == 6"]
    code = "def helper(): pass\ndef sum(n): return n + 1"
    task = Code.task_from_row({"text": "Add one.", "test_list": asserts, "code": code}, 0)
    assert asserts[0] in task.prompt and asserts[1] not in task.prompt and task.answer.rules.names == ("sum",)
    assert public_cases(task.answer, task.prompt) == [Case(asserts[0].encode())]


def test_native_statements_are_put_together():
    parts = {"description": "Add.", "input_format": "Two numbers.", "note": "Easy.", "examples": PAIRS[1:]}
    assert Code.task_from_row(parts, 0).prompt == (
        "Add.\n\nInput\nTwo numbers.\n\nSample Input\n4 5\nSample Output\n9\n\nNote\nEasy."
    )
    leetcode = {
        "prompt": "import re",
        "query": "Add.",
        "entry_point": "Solution().add",
        "input_output": PAIRS,
    }
    task = Code.task_from_row(leetcode | {"test": "def check(f):\n    assert f(1, 2) == 3"}, 0)
    assert task.prompt == "Add." and task.answer.cases[0].input.endswith(b"\ncheck(Solution().add)")


def test_leetcodes_statement_is_found_under_meta_and_its_imports_are_never_the_prompt():
    row = {"prompt": "import re", "entry_point": "Solution().add", "test": "def check(f): assert f()"}
    assert Code.task_from_row(row | {"meta": {"query": "Add."}}, 0).prompt == "Add."
    assert Code.task_from_row(row | {"prompt": "Add them up."}, 0).prompt[0].content == "Add them up."
    with pytest.raises(InputError, match="no question"):
        Code.task_from_row(row, 0)


@pytest.mark.parametrize("column", ["test", "test_code"])
def test_kodcode_says_which_functions_the_tests_call(column):
    info = [{"function_name": name, "function_declaration": f"def {name}(a, b):"} for name in ("ad", "add")]
    task = read(**{column: "def test_it(): assert add(1, 2) == 3"}, test_info=info)
    assert last_block(task.prompt) == "def add(a, b):\n"


def test_a_rows_own_prompt_is_kept():
    assert read(tests=PAIRS, prompt="Mine.").prompt == (Message("user", "Mine."),)
    assert read(tests=PAIRS, prompt=Rendered("Mine.")).prompt == Rendered("Mine.")


@pytest.mark.parametrize(
    "solutions",
    [
        json.dumps(["print 3", "return", "print(3)"]),
        ["Here:\n```python\nprint(3)\n```"],
        {"language": [2, 3], "solution": ["main()", "print(3)"]},
    ],
)
def test_references_are_the_python_3_solutions(solutions):
    assert list(map(last_block, Code().references(read(tests=PAIRS, solutions=solutions)))) == ["print(3)\n"]


@pytest.mark.parametrize(
    "statement, shown",
    [
        ("-----Examples-----\nInput\n1 2\n\nOutput\n3\n\nNote\nAnd 4 5 gives 9", 1),
        ("Add.Sample Input 1:\n\n1 2\n\nSample Output 1:\n\n3\r\nSample Input 2\n4 5\nSample Output 2\n9", 2),
        ("**Input:**\n```\n1 2\n```\n**Output:**\n```\n3\n```", 1),
        ("Input\n1 2\n4 5\nOutput\n3\n9", 0),
        ("Input\n11 2\nOutput\n3", 0),
        ("Input\n1 2\nOutput\n33", 0),
        ("1 2\n3", 0),
    ],
)
def test_a_test_is_public_only_if_the_statement_shows_it_whole(statement, shown):
    suite = read(tests=PAIRS).answer
    assert public_cases(suite, statement) == list(suite.cases[:shown])


def test_leetcodes_examples_are_public():
    suite = read(tests=[*CALLS, CALLS[0] | {"input": '[1, 2]\n"b"'}]).answer
    assert public_cases(suite, 'Example 1:\nInput: xs = [1,2], s = "a"\nOutput: [3]') == [suite.cases[0]]


@pytest.mark.parametrize("options", [{"tests": 0}, {"tests": "some"}, {"seconds": 0}, {"reward": "most"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        make_env("code", **options)
