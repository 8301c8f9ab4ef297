"""Finds a task's parts in a row, under the names that data sets use for them."""

import ast
import json
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rollgym.errors import InputError
from rollgym.tasks.task import Task

ID = ("id", "task_id", "problem_id", "question_id", "uuid")
SOURCE = ("data_source", "source")
PROMPT = ("prompt", "messages")
QUESTION = ("question", "query", "problem")
ANSWER = ("reward_model", "golden_answers", "answers", "answer", "ground_truth", "target", "label")


def find(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The row's key for the first of `names` that has a value, ignoring case and spacing."""
    for key in _matching(tuple(row), names):
        if not _is_blank(row[key]):
            return key
    return None


@lru_cache(256)
def _matching(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """Remembered, since a file's rows have the same keys."""
    plain = [(str(key).strip().lower().replace(" ", "_").replace("-", "_"), key) for key in keys]
    return tuple(key for name in names for spelled, key in plain if spelled == name)


def pick(row: Mapping[str, Any], names: tuple[str, ...], default: Any = None) -> Any:
    key = find(row, names)
    return default if key is None else row[key]


def unpack(value: Any) -> Any:
    """Parse a list or object that was stored as JSON or Python-literal text; leave the rest alone."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            return parsed
    return value


def to_name(value: Any) -> str:
    """An id or source as text. Tables with gaps store whole numbers as floats."""
    if type(value) is int or (type(value) is str and value.isascii()):
        return str(value).strip()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return text.strip().encode(errors="backslashreplace").decode()


def to_task(row: Mapping[str, Any], index: int) -> Task:
    keys = [find(row, names) for names in (ID, SOURCE, PROMPT + QUESTION, ANSWER)]
    task_id, source, prompt, answer = (None if key is None else row[key] for key in keys)
    if prompt is None:
        raise InputError(
            f"no question: expected a value under one of {', '.join(QUESTION + PROMPT)}; "
            f"the row has {', '.join(map(str, row)) or 'no fields'}"
        )
    match unpack(prompt):
        case [{"role": _}, *_] as messages:
            prompt = messages
    match unpack(answer):
        case {"ground_truth": truth}:
            answer = truth
    return Task(
        id=to_name(index if task_id is None else task_id),
        source="" if source is None else to_name(source),
        prompt=prompt,
        answer=answer,
        extra={key: value for key, value in row.items() if key not in keys},
    )


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)
