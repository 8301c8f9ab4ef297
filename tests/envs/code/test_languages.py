import json

import pytest

from rollgym import InputError
from rollgym.envs.code.env import Code

PAIRS = [{"input": "1 2\n", "output": "3\n"}]
CPP = "#include <cstdio>\nint main() { puts(0); }"
ASSERTS = {"tests": ["assert add(1, 2) == 3"]}
MULTIPLE = {
    "prompt": "// Add.\nlong add(long a, long b) {\n",
    "tests": "}\nint main() { assert(add(1, 2) == 3); }",
}


def read(**row):
    return Code.task_from_row({"problem": "Add.", "tests": PAIRS, **row}, 7)


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"language": "cpp"}, "`language` gives the language 'cpp'"),
        ({"Lang": "GNU C++17"}, "`Lang`"),
        ({"programming_language": "Java", "language": "en"}, "`programming_language`"),
        ({"programming_language": "pl", **ASSERTS}, "'pl'"),
        *(({"language": name}, "`language`") for name in ("C", "R", "go", "cs", "Zig", "PL/SQL", "C语言", 2)),
        ({"languages": ["en", "rust"]}, "'rust'"),
        ({"extra_info": {"language": "cpp"}}, "'cpp'"),
        ({"metadata": json.dumps({"language": "cpp"})}, "'cpp'"),
        ({"tests": None, "verification_info": json.dumps({"language": "cpp", "test_cases": PAIRS})}, "'cpp'"),
        ({**MULTIPLE, "language": "cpp"}, "'cpp'"),
        ({**MULTIPLE, "language": "go_test.go"}, "'go_test.go'"),
        ({**MULTIPLE, "task_id": "CPP/0"}, "`task_id` gives the language 'CPP'"),
        ({"task_id": "JavaScript/3", "tests": "console.assert(add(1, 2) == 3)"}, "'JavaScript'"),
        # In none of these is it certain that only the reference is meant.
        ({"language": "java", "solution": CPP, **ASSERTS}, "'java'"),
        ({"language": "cpp", "solutions": "[]"}, "'cpp'"),
        ({"language": "cpp", "solution": "print(3)"}, "'cpp'"),
        ({"language": "cpp", "solution": CPP, "prompt": "Add."}, "'cpp'"),
        ({"language": "cpp", "solution": CPP, "problem": "Write a C++ program that adds."}, "'cpp'"),
        ({"language": "cpp", "solution": CPP, "problem": "Add. Solve it in C++17."}, "'cpp'"),
        ({"language": "cpp", "solution": CPP, "starter_code": "int main() {"}, "'cpp'"),
    ],
)
def test_a_row_in_another_language_is_refused_with_the_cause(row, cause):
    with pytest.raises(InputError, match=f"task .*{cause}.*only Python"):
        read(**row)


@pytest.mark.parametrize(
    "row",
    [
        *({"language": name} for name in ("en", "zh-CN", "eng_Latn", "Simplified Chinese", "中文", "", None)),
        *({"language": name} for name in ("py", "Python 3.11", "PYTHON3", "PyPy 3-64", "cpython", "any", 3)),
        {"languages": ["cpp", "python"]},
        {"language": "pl", "problem": "Wypisz sumę."},
        {"language": "cs", **ASSERTS},
        {"task_id": "Python/0"},
        {"solutions": {"language": [2], "solution": [CPP]}},
        {"language": "cpp", "solution": CPP},
        {"language": "cpp", "solution": CPP, "problem": "Add. Do not use %lld to print in C++."},
        {"language": "cpp", "solution": CPP, "prompt": "Add, in Python."},
    ],
)
def test_a_row_that_is_solved_in_python_is_read_as_if_it_named_no_language(row):
    task, unmarked = read(**row), read(**{key: value for key, value in row.items() if "language" not in key})
    assert (task.prompt, task.answer) == (unmarked.prompt, unmarked.answer)
