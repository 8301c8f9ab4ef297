"""Makes a task of a row's parts."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from rollgym.core.task import Rendered, Task
from rollgym.data.columns import scope
from rollgym.data.columns.answers import answer_column, is_tag_beside_solution, refuse_rivals
from rollgym.data.columns.cells import is_number, plain, to_name, unpack
from rollgym.data.columns.choices import golds_of, options_of, with_flat_question
from rollgym.data.columns.names import (
    ID,
    INDEX_FROM,
    PROMPT,
    QUESTION,
    SOURCE,
    USUAL_ANSWER,
    find,
    plain_name,
)
from rollgym.data.columns.options import Base, Gold, Options
from rollgym.data.columns.prompts import extended, text_of, whole_prompt, without_reply
from rollgym.errors import InputError


def to_task(row: Mapping[str, Any], index: int, *, searches: bool = False) -> Task:
    """The row's task, whose prompt has all of its problem: the context, the question and the options.

    With options, its answer is the right one's letter. `searches` says that the model can look things up.
    """
    row = with_flat_question(row)
    task, options = _whole_task(row, index, searches)
    if options:
        return _with_options(task, row, options)
    if (key := answer_column(row)) and is_tag_beside_solution(row, key):
        return replace(task, answer=None, extra=task.extra | {key: row[key]})
    return task


def to_users_task(row: Mapping[str, Any], index: int, *, searches: bool) -> Task:
    """As `to_task`, but the answer and the other columns stay as they are, since a user's code reads them.

    The letter goes into `extra["answer_letter"]`, where the answer names an option.
    """
    row = with_flat_question(row)
    task, options = _whole_task(row, index, searches)
    if options is None or options.are_listed_in(text_of(task.prompt)) or isinstance(task.prompt, Rendered):
        return task
    task = replace(task, prompt=extended(task.prompt, "options", after=f"\n{options.listing()}"))
    golds = golds_of(row, options)
    base = _base(golds, options)
    with suppress(InputError):  # the environment may mean something else by its answer
        letters = options.letters_of(golds, base) if golds else None
        return replace(task, extra={"answer_letter": letters} | task.extra)
    return task


def _whole_task(row: Mapping[str, Any], index: int, searches: bool) -> tuple[Task, Options | None]:
    options = options_of(row)
    # Among options, this column is the gold of a choice, which is no plain answer.
    with scope.within(left_alone=["correct_answer"]) if options else nullcontext():
        task = bare_task(row, index)
    refuse_rivals(row, options)
    prompt = whole_prompt(task.prompt, row, searches=searches)
    return task if prompt is task.prompt else replace(task, prompt=prompt), options


def bare_task(row: Mapping[str, Any], index: int) -> Task:
    """The row's task, with nothing added to its prompt."""
    keys = [find(row, names) for names in (ID, SOURCE, PROMPT + QUESTION, tuple(INDEX_FROM))]
    task_id, source, prompt, answer = (None if key is None else row[key] for key in keys)
    if prompt is None:
        raise InputError(
            f"no question: expected a value under one of {', '.join(QUESTION + PROMPT)}; "
            f"the row has {', '.join(map(str, row)) or 'no fields'}"
        )
    if isinstance(prompt, str) and prompt.lstrip().startswith("["):
        match unpack(prompt):
            case [{"role": _}, *_] as messages:
                prompt = messages
    if key := answer_column(row):
        answer = row[key]
        if plain_name(key) in USUAL_ANSWER:
            keys.append(key)
    match unpack(answer):
        case {"ground_truth": truth}:
            answer = truth
        case [str(), *_] as texts:
            answer = texts
    # A table cannot tell 42 from "42", and the same tasks should come of either.
    if is_number(answer):
        answer = f"{Decimal(to_name(answer)):f}"  # in a formula, the e of 1e-07 is Euler's number
    task = Task(
        id=to_name(index if task_id is None else task_id),
        source="" if source is None else to_name(source),
        prompt=prompt,
        answer=answer,
        extra={key: value for key, value in row.items() if key not in keys},
    )
    prompt = without_reply(task.prompt, answer)
    return task if prompt is task.prompt else replace(task, prompt=prompt)


def _with_options(task: Task, row: Mapping[str, Any], options: Options) -> Task:
    """With the options at the end of the prompt and in `extra`, and a letter as the gold."""
    prompt, golds = task.prompt, golds_of(row, options)
    base = _base(golds, options)
    if not options.are_listed_in(text_of(prompt)):
        prompt = extended(prompt, "options", after=f"\n{options.listing()}")
    elif task.answer is not None:
        answers = golds[0].answers if golds else []
        if not any(options.named_by(answer, "index", base) for answer in answers):
            return task  # its author has already made it whole
    extra = dict(task.extra)
    if "choices" in extra and plain(extra["choices"]) != options.texts:
        extra["original_choices"] = extra["choices"]
    extra["choices"] = options.texts
    letters = options.letters_of(golds, base) if golds else None
    return replace(task, prompt=prompt, answer=letters, extra=extra)


def _base(golds: list[Gold], options: Options) -> Base:
    """How to read a gold that is a whole number: as the user says, the row shows, or its file does."""
    index = options.index_in(golds) if golds else None
    if index is None:
        return 0
    if (stated := INDEX_FROM.get(plain_name(index.column))) is not None:
        return stated
    if index.settled is not None:
        return index.settled
    other_rows = scope.current().other_rows
    return other_rows.base_of(index) if other_rows else 0
