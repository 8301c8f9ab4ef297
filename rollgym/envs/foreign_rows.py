"""Recognises a row that belongs to another built-in, which would otherwise earn 0 without a word."""

import re
from collections.abc import Mapping
from typing import Any

from rollgym.core.task import Task
from rollgym.data.columns import find, pick, unpack
from rollgym.errors import InputError

_TEST_COLUMNS = (
    *("test_cases", "test_list", "unit_tests", "input_output", "entry_point"),
    *("public_tests", "private_tests", "public_test_cases", "private_test_cases"),
)
# NuminaMath has these in place of an answer.
_NO_GOLD = ("proof", "notfound")
_TEST_KEYS = ({"inputs", "outputs"}, {"input", "output"}, {"test_cases"}, {"functional"}, {"assert_case"})
_TEST_CODE = re.compile(r"^\s*(assert \S+\(.*|def check\(candidate\):)$", re.MULTILINE)
_SEMANTIC_ID = re.compile(r"(<\|sid_begin\|>)?(<(s_)?[a-z]_\d+>){2,}(<\|sid_end\|>)?")


def refuse_foreign_row(row: Mapping[str, Any], task: Task, environment: type) -> None:
    """Refuse a row that belongs to another built-in, or whose answer is a mark that it has none.

    For an environment that compares a short answer with the row's.
    """
    answer = unpack(task.answer)
    answers = answer if isinstance(answer, list) else [answer]
    if find(row, ("problem",)) and task.answer in _NO_GOLD:
        raise InputError(f"the answer {task.answer!r} says that there is none to compare; remove such rows")
    is_code = pick(row, ("ability",)) in ("code", "coding") or any(map(_is_tests, answers))
    if is_code or (task.answer is None and find(row, _TEST_COLUMNS)):
        found, other = "a program's tests", "code"
    elif any(isinstance(text, str) and _SEMANTIC_ID.fullmatch(text.strip()) for text in answers):
        found, other = "an item's semantic ID", "recsys"
    else:
        return
    raise InputError(
        f"this row holds {found}, which {environment.__name__} cannot grade; use the `{other}` environment"
    )


def _is_tests(answer: Any) -> bool:
    if isinstance(answer, Mapping):
        return any(keys <= answer.keys() for keys in _TEST_KEYS)
    return isinstance(answer, str) and _TEST_CODE.search(answer) is not None
