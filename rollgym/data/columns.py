"""Finds a task's parts in a row, under the names that data sets use for them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rollgym.core.task import Task
from rollgym.data import bounds
from rollgym.errors import InputError

ID = ("id", "task_id", "problem_id", "question_id", "uuid")
SOURCE = ("data_source", "source")
PROMPT = ("prompt", "messages")
QUESTION = ("question", "query", "problem")
ANSWER = ("reward_model", "golden_answers", "answers", "answer", "ground_truth", "target", "label")
#: Names that mark a table's header, of tasks, passages, catalogues or responses.
KNOWN = frozenset(
    {
        *ID,
        *SOURCE,
        *PROMPT,
        *QUESTION,
        *ANSWER,
        "tests",
        "contents",
        "title",
        "text",
        "response",
        "sid",
        "item_id",
        "user_id",
    }
)
_GROUPS = (ID, SOURCE, PROMPT + QUESTION, ANSWER)
# Strings are matched whole, so that nothing inside one is rewritten.
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|[]}])(?P<gap>\s++(?=['"{[]))?"""
    r"""|\barray(?=\()|,\s*+dtype=[\w<']++""",
    re.S,
)


def find(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The row's key for the first of `names` that has a value, ignoring case and spacing."""
    for spellings in _matching(tuple(row), names):
        if filled := [key for key in spellings if not _is_blank(row[key])]:
            if any(repr(row[key]) != repr(row[filled[0]]) for key in filled[1:]):
                raise InputError(
                    f"the columns {filled[0]!r} and {filled[1]!r} differ, and either could be meant"
                )
            return filled[0]
    return None


@lru_cache(256)
def _matching(keys: tuple[str, ...], names: tuple[str, ...]) -> list[list[str]]:
    """Remembered, since a file's rows have the same keys."""
    spelled = [(plain_name(key), key) for key in keys]
    return [found for name in names if (found := [key for spelling, key in spelled if spelling == name])]


def plain_name(key: object) -> str:
    return "_".join(str(key).lower().replace("-", " ").split())


def renamed(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """`columns` gives the user's column for each of our names. One that would outrank it is set aside."""
    keys = {plain_name(key): key for key in row}
    if missing := [theirs for theirs in columns.values() if plain_name(theirs) not in keys]:
        raise InputError(f"no column {missing[0]!r}; the row has {', '.join(list(map(str, row))[:20])}")
    chosen = {plain_name(ours): keys[plain_name(theirs)] for ours, theirs in columns.items()}
    rivals = {name for group in _GROUPS if not chosen.keys().isdisjoint(group) for name in group} | set(
        chosen
    )
    rest = {key: value for key, value in row.items() if key not in chosen.values()}
    aside = {f"other_{key}" if plain_name(key) in rivals else key: value for key, value in rest.items()}
    return aside | {ours: row[key] for ours, key in chosen.items()}


def plain(value: Any) -> Any:
    """Data loaders turn lists and numbers into NumPy's, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def pick(row: Mapping[str, Any], names: tuple[str, ...], default: Any = None) -> Any:
    key = find(row, names)
    return default if key is None else row[key]


def unpack(value: Any) -> Any:
    """Parse a list or object that was stored as JSON or Python-literal text; leave the rest alone."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _literal):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            if value.count("[") + value.count("{") > bounds.DEPTH and bounds.is_too_deep(parsed):
                raise bounds.too_deep()
            return parsed
    return value


def _literal(text: str) -> Any:
    """pandas saves arrays as NumPy prints them, and Python would read `['a' 'b']` as `['ab']`."""
    return ast.literal_eval(_NUMPY.sub(lambda match: (match["item"] or "") + "," * bool(match["gap"]), text))


def to_name(value: Any) -> str:
    """An id or source as text. Tables with gaps store whole numbers as floats."""
    if type(value) is int or (type(value) is str and value.isascii()):
        return str(value).strip()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return text.strip().encode(errors="backslashreplace").decode()


def to_task(row: Mapping[str, Any], index: int) -> Task:
    keys = [find(row, names) for names in _GROUPS]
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
        case [str(), *_] as texts:
            answer = texts
    # A table cannot tell 42 from "42", and the same tasks should come of either.
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        answer = f"{Decimal(to_name(answer)):f}"  # in a formula, the e of 1e-07 is Euler's number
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
