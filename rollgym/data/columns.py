"""Finds a task's parts in a row, under the names that data sets use for them."""

import ast
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from rollgym.core.task import Prompt, Rendered, Task
from rollgym.data import bounds
from rollgym.data.json_rows import RepeatedKey, check_unique, load_json
from rollgym.data.multiple_choice import Gold, Meaning, Options, parse_options
from rollgym.errors import InputError

ID = ("id", "task_id", "problem_id", "question_id", "uuid")
SOURCE = ("data_source", "source")
PROMPT = ("prompt", "messages")
QUESTION = ("question", "query", "problem", "question_stem")
_ANSWER = ("reward_model", "golden_answers", "answers", "answer", "ground_truth", "target", "label")
#: `final_answer` comes last and stays in `extra` too, since stored runs know a task by all its parts.
ANSWER = (*_ANSWER, "final_answer")
OPTIONS = ("options", "choices")
#: Further names for the gold of a multiple-choice row, and what each holds.
_CHOICE_GOLD: dict[str, Meaning] = {
    "answer_index": "index",
    "answer_idx": "label",
    "answerkey": "label",
    "answer_key": "label",
    "answer_letter": "label",
    "correct": "label",
    "correct_answer": "any",
    "answer_text": "text",
}
_GOLD = (*ANSWER, *_CHOICE_GOLD)
#: What a multiple-choice question is about, in sets that test reading.
_PASSAGE = ("passage", "article", "narrative")
#: Names that mark a table's header, of tasks, passages, catalogues or responses.
KNOWN = frozenset(
    {
        *ID,
        *SOURCE,
        *PROMPT,
        *QUESTION,
        *ANSWER,
        *OPTIONS,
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
_GROUPS = (ID, SOURCE, PROMPT + QUESTION, _ANSWER)
# Strings are matched whole, so that nothing inside one is rewritten.
_NUMPY = re.compile(
    r"""(?P<item>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|[]}])(?P<gap>\s++(?=['"{[]))?"""
    r"""|\barray(?=\()|,\s*+dtype=[\w<']++""",
    re.S,
)


def find(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The row's key for the first of `names` that has a value, ignoring case and spacing."""
    for spellings in _matching(tuple(row), names):
        if filled := [key for key in spellings if not is_blank(row[key])]:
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
    rivals = set(chosen)
    for group in _GROUPS:
        if not chosen.keys().isdisjoint(group):
            rivals.update(group)
    if not chosen.keys().isdisjoint(_CHOICE_GOLD):
        rivals.update(_GOLD)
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


def source_of(row: Mapping[str, Any]) -> str:
    """The source that the row itself names, which may be none."""
    return to_name(pick(row, SOURCE, ""))


def with_source(row: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    """The row, with this source unless it names its own."""
    return row if find(row, SOURCE) else {**row, SOURCE[0]: source}


def unpack(value: Any) -> Any:
    """Parse a list or object that was stored as JSON or Python-literal text; leave the rest alone."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (load_json, _literal):
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = parse(value.strip())
        except RepeatedKey:
            raise
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            if value.count("[") + value.count("{") > bounds.DEPTH and bounds.is_too_deep(parsed):
                raise bounds.too_deep()
            return parsed
    return value


def _literal(text: str) -> Any:
    """pandas saves arrays as NumPy prints them, and Python would read `['a' 'b']` as `['ab']`."""
    tree = ast.parse(_NUMPY.sub(_as_python, text), mode="eval")
    value = ast.literal_eval(tree)
    if "{" in text:
        for node in ast.walk(tree):
            if isinstance(node, ast.Dict):
                check_unique(key.value for key in node.keys if isinstance(key, ast.Constant))
    return value


def _as_python(numpy_text: re.Match[str]) -> str:
    """Puts a comma between items, and drops the words `array` and `dtype`."""
    item = numpy_text["item"] or ""
    return f"{item}," if numpy_text["gap"] else item


def to_name(value: Any) -> str:
    """An id or source as text. Tables with gaps store whole numbers as floats."""
    if type(value) is int or (type(value) is str and value.isascii()):
        return str(value).strip()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return text.strip().encode(errors="backslashreplace").decode()


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def to_task(row: Mapping[str, Any], index: int) -> Task:
    """The row's task, whose prompt has all of its problem: the body, the question and the options.

    With options, its answer is the right one's letter.
    """
    row = _with_flat_question(row)
    task, options = _with_body(row, index)
    return _with_options(task, row, options) if options else task


def to_users_task(row: Mapping[str, Any], index: int) -> Task:
    """As `to_task`, but the answer and the other columns stay as they are, since a user's code reads them.

    The letter goes into `extra["answer_letter"]`, where the answer names an option.
    """
    row = _with_flat_question(row)
    task, options = _with_body(row, index)
    if options is None or options.are_listed_in(_text_of(task.prompt)) or isinstance(task.prompt, Rendered):
        return task
    task = replace(task, prompt=_appended(task.prompt, options.listing()))
    with suppress(InputError):  # the environment may mean something else by its answer
        return replace(task, extra={"answer_letter": _gold_letters(row, options)} | task.extra)
    return task


def _with_body(row: Mapping[str, Any], index: int) -> tuple[Task, Options | None]:
    task = bare_task(row, index)
    options = _options_of(row)
    body = pick(row, ("body", *_PASSAGE) if options else ("body",))
    is_bare_question = isinstance(task.prompt, str) and not find(row, PROMPT)
    if isinstance(body, str) and is_bare_question and body.strip() not in str(task.prompt):
        gap = " " if find(row, ("body",)) else "\n\n"  # a body and its question may be one sentence
        task = replace(task, prompt=f"{body.strip()}{gap}{task.prompt}")
    return task, options


def bare_task(row: Mapping[str, Any], index: int) -> Task:
    """The row's task, with nothing added to its prompt."""
    keys = [find(row, names) for names in _GROUPS]
    task_id, source, prompt, _ = (None if key is None else row[key] for key in keys)
    if prompt is None:
        raise InputError(
            f"no question: expected a value under one of {', '.join(QUESTION + PROMPT)}; "
            f"the row has {', '.join(map(str, row)) or 'no fields'}"
        )
    if isinstance(prompt, str) and prompt.lstrip().startswith("["):
        match unpack(prompt):
            case [{"role": _}, *_] as messages:
                prompt = messages
    answer = pick(row, ANSWER)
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


def golds_in(value: Any) -> list[Any]:
    """The answers in a cell that may hold one, a list, or verl's object. Blank ones are left out."""
    match unpack(value):
        case {"ground_truth": inner} | {"target": inner} | {"text": inner}:
            return golds_in(inner)
        case [*items]:
            return [item for item in items if not is_blank(item)]
    return [] if is_blank(value) else [value]


def has_answer_column(row: Mapping[str, Any]) -> bool:
    """Whether it is filled or not."""
    return bool(_matching(tuple(row), ANSWER))


def has_answer(row: Mapping[str, Any]) -> bool:
    # Beside a blank `answer`, a column such as `correct` is a gold only if there are options.
    names = ANSWER if has_answer_column(row) and not find(row, OPTIONS) else _GOLD
    keys = (find(row, (name,)) for name in names)
    return any(golds_in(row[key]) for key in keys if key)


def _with_flat_question(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """ARC's and CommonsenseQA's own files keep the options inside `question`."""
    key = find(row, ("question",))
    if key is None or (isinstance(row[key], str) and "stem" not in row[key]):
        return row
    match unpack(row[key]):
        case {"stem": str(stem), "choices": choices}:
            return {**row, key: stem, "choices": choices}
    return row


def _options_of(row: Mapping[str, Any]) -> Options | None:
    for name in OPTIONS:
        if (key := find(row, (name,))) and (options := parse_options(unpack(plain(row[key])))):
            return options
    columns = _option_columns(tuple(row))
    if len(columns) < 2:
        return None
    options = parse_options({letter: row[key] for letter, key in columns if not is_blank(row[key])})
    # Columns called A and B could be anything, unless the answer names one of them.
    are_named_options = all(len(plain_name(key)) > 1 for _, key in columns)
    if options and (are_named_options or to_name(pick(row, _GOLD)).upper() in options.labels):
        return options
    return None


@lru_cache(256)
def _option_columns(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The letter and key of each column such as `A` or `option_a`."""
    found = []
    for key in keys:
        letter = plain_name(key).removeprefix("option_").removeprefix("choice_").upper()
        if len(letter) == 1 and letter in ascii_uppercase:
            found.append((letter, key))
    in_order = enumerate(sorted(found))
    return [(letter, key) for position, (letter, key) in in_order if letter == chr(ord("A") + position)]


def _with_options(task: Task, row: Mapping[str, Any], options: Options) -> Task:
    """With the options at the end of the prompt and in `extra`, and a letter as the gold."""
    prompt = task.prompt
    if not options.are_listed_in(_text_of(prompt)):
        prompt = _appended(prompt, options.listing())
    elif task.answer is not None:
        golds = golds_in(pick(row, ANSWER))
        if not any(options.named_by(gold, "index") for gold in golds):
            return task  # its author has already made it whole
    extra = dict(task.extra)
    if "choices" in extra and plain(extra["choices"]) != options.texts:
        extra["original_choices"] = extra["choices"]
    extra["choices"] = options.texts
    return replace(task, prompt=prompt, answer=_gold_letters(row, options), extra=extra)


def _gold_letters(row: Mapping[str, Any], options: Options) -> str | list[str] | None:
    given = []
    for name in _GOLD:
        if key := find(row, (name,)):
            value = plain(row[key])
            # An option may look like a list, as the interval [1, 2] does.
            answers = [value] if value in options.texts else golds_in(value)
            if answers:
                given.append(Gold(key, answers, _CHOICE_GOLD.get(name, "any")))
    return options.letters_of(given) if given else None


def _text_of(prompt: Prompt) -> str:
    if isinstance(prompt, tuple):
        return "\n".join(message.content for message in prompt)
    return prompt if isinstance(prompt, str) else prompt.text


def _appended(prompt: Prompt, lines: str) -> Prompt:
    if isinstance(prompt, str):
        return f"{prompt.rstrip()}\n{lines}"
    if not isinstance(prompt, Rendered):
        for position, message in reversed(list(enumerate(prompt))):
            if message.role == "user":
                longer = replace(message, content=f"{message.content.rstrip()}\n{lines}")
                return (*prompt[:position], longer, *prompt[position + 1 :])
    raise InputError(
        "the prompt lacks the row's options, and they cannot be added, since it is already rendered "
        "or has no user message. Put them in the prompt."
    )
