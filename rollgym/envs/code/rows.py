"""Makes a task of a row: its statement, its suite and its reference solutions."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from msgspec.structs import replace

from rollgym.core.task import Message, Task
from rollgym.core.text import fenced, last_block
from rollgym.data.columns import ID, PROMPT, QUESTION, find, pick, plain_name, to_name, to_task, unpack
from rollgym.data.columns.prompts import text_of
from rollgym.envs.code import source
from rollgym.envs.code.formats import TESTS, read_suite, unpacked
from rollgym.envs.code.languages import OtherLanguage, asks_for_other_language, other_language
from rollgym.envs.code.suite import Suite
from rollgym.errors import InputError

_STATEMENT = ("question_content", "problem_description", "problem_statement", "description", "text")
_SECTIONS = {"input_format": "Input", "output_format": "Output"}
_SOLUTIONS = (
    *("canonical_solution", "solutions", "gold_standard_solution", "completion", "solution", "code"),
    "reference",
)
_PYTHON_3 = (3, "PYTHON3")  # in CodeContests
_REFERENCES = 3


def task_from_row(row: Mapping[str, Any], index: int) -> Task:
    """A bare statement stays text. A row's own prompt becomes messages, which are played as they are."""
    try:
        return _read_python(row, index)
    except InputError as error:
        raise InputError(f"task {to_name(pick(row, ID, index))}: {error}") from None


def suite_of(task: Task) -> Suite:
    """A task that was built by hand may hold its tests as a row would."""
    if isinstance(task.answer, Suite):
        return task.answer
    try:
        return read_suite({**_hints(task, task.extra), "tests": task.answer})
    except InputError as error:
        raise InputError(f"task {task.label}: {error}") from None


def references(task: Task) -> list[str]:
    """The first few of the row's solutions that are Python 3."""
    found = unpack(pick({**_extra_info(task.extra), **task.extra}, _SOLUTIONS, []))
    if isinstance(found, Mapping):
        pairs = zip(found.get("language", ()), found.get("solution", ()), strict=False)
        found = [code for language, code in pairs if language in _PYTHON_3]
    texts = (text for text in (found if isinstance(found, list) else [found]) if isinstance(text, str))
    prelude = suite_of(task).rules.prelude
    codes = (text if source.parse(text) else last_block(text) or text for text in texts)
    valid = (code for code in codes if code.strip() and source.compiles(source.after_prelude(prelude, code)))
    return list(map(fenced, islice(valid, _REFERENCES)))


def _read_python(row: Mapping[str, Any], index: int) -> Task:
    try:
        task = _read(row, index)
    except InputError:
        # Tests in another language cannot be read, and the language is the cause to report.
        if other := _other_language(row, likely_natural=False):
            raise other.refusal() from None
        raise
    # A Polish or Czech statement has accents, and tests that are Python source leave no doubt either.
    likely_natural = not text_of(task.prompt).isascii() or suite_of(task).rules.kind == "asserts"
    other = _other_language(row, likely_natural=likely_natural)
    if other and not _only_the_reference_is_foreign(row, task):
        raise other.refusal()
    return task


def _other_language(row: Mapping[str, Any], *, likely_natural: bool) -> OtherLanguage | None:
    places = (row, *(unpack(pick(row, (name,))) for name in ("extra_info", "metadata", "meta")))
    found = (
        other_language(place, likely_natural=likely_natural) for place in places if isinstance(place, Mapping)
    )
    return next(filter(None, found), None)


def _only_the_reference_is_foreign(row: Mapping[str, Any], task: Task) -> bool:
    """Any language can pass stdin tests, so it is enough that the model is asked for Python alone."""
    columns, text = {**_extra_info(row), **row}, text_of(task.prompt)
    has_foreign_reference = unpack(pick(columns, (*_SOLUTIONS, "source_code"))) and not references(task)
    # A bare statement gets our instructions, which ask for Python.
    asks_for_python = isinstance(task.prompt, str) or "python" in text.lower()
    return bool(
        suite_of(task).rules.kind == "stdin"
        and has_foreign_reference
        and asks_for_python
        and not asks_for_other_language(text)
        and not find(columns, ("starter_code",))
    )


def _read(row: Mapping[str, Any], index: int) -> Task:
    rest = _without_tests(row)
    if info := _extra_info(row):
        rest["extra_info"] = _without_tests(info)
    own, prelude = pick(rest, PROMPT), ""
    entry = str(pick(rest, ("entry_point",), ""))
    if own is None and (instruction := pick(rest, ("instruct_prompt",))):
        # BigCodeBench's `question`, where it has one, is a post that resembles the task.
        rest = {key: value for key, value in rest.items() if plain_name(key) not in QUESTION}
        rest["question"] = instruction
        prelude = _with_body(str(pick(rest, ("code_prompt", "complete_prompt"), "")))
    elif isinstance(own, str) and entry.isidentifier() and entry in source.defined(own):
        prelude, own = own, None  # HumanEval's prompt is the start of the program
        rest["prompt"] = f"Complete this function.\n\n{fenced(prelude.strip())}"
    elif isinstance(own, str) and "." in entry and source.parse(own):
        del rest[str(find(rest, PROMPT))]  # LeetCodeDataset's prompt is only imports
        own = None
        if isinstance(meta := rest.get("meta"), Mapping) and not find(rest, QUESTION + _STATEMENT):
            rest["question"] = pick(meta, QUESTION)
    if not find(rest, PROMPT + QUESTION) and (key := find(rest, _STATEMENT)):
        rest["question"] = _with_sections(str(rest.pop(key)), row)
    task = to_task(rest, index)
    suite = read_suite({**_hints(task, {**info, **row}), "prelude": prelude})
    prompt = task.prompt
    if isinstance(prompt, str):
        # MBPP's sanitised rows keep a bare statement under `prompt`.
        bare = own is None or find(row, ("test_list",))
        prompt = _with_interface(prompt, row, suite) if bare else (Message("user", prompt),)
    return replace(task, prompt=prompt, answer=suite)


def _with_body(start: str) -> str:
    """Imports and a signature, made whole, so that either a body or a new function can follow."""
    return f"{start.rstrip()}\n    pass" if start and not source.parse(start) else start


def _extra_info(row: Mapping[str, Any]) -> Mapping[str, Any]:
    info = row.get("extra_info")
    return info if isinstance(info, Mapping) else {}


def _without_tests(row: Mapping[str, Any]) -> dict[str, Any]:
    keys = {find(row, (name,)) for name in TESTS}
    return {key: value for key, value in row.items() if key not in keys}


def _hints(task: Task, row: Mapping[str, Any]) -> Mapping[str, Any]:
    """verl's rows name the function nowhere but in the starter code at the end of the prompt."""
    _, mark, after = text_of(task.prompt).rpartition("\nclass Solution")
    return row if find(row, ("starter_code",)) else {**row, "starter_code": mark + after.partition("```")[0]}


def _with_sections(description: str, row: Mapping[str, Any]) -> str:
    """Codeforces keeps each part of a statement in a column of its own."""
    sections = [f"{title}\n{row[key]}" for name, title in _SECTIONS.items() if (key := find(row, (name,)))]
    if not sections:
        return description
    for example in unpacked(pick(row, ("examples",), [])):
        if isinstance(example, Mapping):
            sides = (str(example.get(side)).strip() for side in ("input", "output"))
            sections.append("Sample Input\n{}\nSample Output\n{}".format(*sides))
    if note := pick(row, ("note",)):
        sections.append(f"Note\n{note}")
    return "\n\n".join([description, *sections])


def _with_interface(statement: str, row: Mapping[str, Any], suite: Suite) -> str:
    """Add what the model needs in order to know what to name its function."""
    starter = str(pick(row, ("starter_code",), "")).strip() or _declarations(row, suite)
    if starter and starter not in statement:
        return f"{statement.strip()}\n\nStart from this code:\n{fenced(starter)}"
    if find(row, ("test_list",)):
        shown = unpacked(pick(row, ("test_list",))) or [suite.cases[0].input.decode()]
        return f"{statement.strip()}\n\nIt must pass tests such as this one:\n{fenced(shown[0].strip())}"
    return statement.strip()


def _declarations(row: Mapping[str, Any], suite: Suite) -> str:
    """KodCode lists its reference's functions, of which the tests call only some."""
    listed = unpacked(pick(row, ("test_info",)))
    if suite.rules.kind != "asserts" or not isinstance(listed, list):
        return ""
    used = set(re.findall(r"\w+", suite.cases[0].input.decode()))
    called = (each for each in listed if isinstance(each, Mapping) and each.get("function_name") in used)
    return "\n".join(pick(each, ("function_declaration",), "") for each in called).strip()
