"""Reads question rows, and Search-R1's own training rows."""

import string
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from rollgym.core.task import Message, Task
from rollgym.data.columns import ANSWER, PROMPT, find, to_name, to_task, unpack
from rollgym.envs.foreign_rows import refuse_foreign_row
from rollgym.envs.search_r1.matching import matches
from rollgym.envs.search_r1.prompt import tags_for
from rollgym.errors import InputError


def task_from_row(row: Mapping[str, Any], index: int, environment: type) -> Task:
    """A bare question stays text. A row's own prompt becomes messages, which are played as they are."""
    task = to_task(row, index, searches=True)
    refuse_foreign_row(row, task, environment)
    own_text = isinstance(task.prompt, str) and find(row, PROMPT)
    prompt = (Message("user", str(task.prompt)),) if own_text else task.prompt
    if task.answer is None:
        raise InputError(
            f"no gold answer: expected a value under one of {', '.join(ANSWER)}; "
            f"the row has {', '.join(map(str, row))}"
        )
    task = replace(task, prompt=prompt, answer=gold_answers(task.answer))
    tags_for(task)  # refuses a prompt that cannot be played, before any episode is
    return task


def with_options(golds: list[str], choices: Any) -> list[str]:
    """A gold that is an option's letter may also be given as the option's text, with or without it."""
    texts = list(map(str, choices)) if isinstance(choices, list | tuple) else []
    options = dict(zip(string.ascii_uppercase, texts, strict=False))
    accepted = list(golds)
    for letter in (gold for gold in golds if gold in options):
        accepted.append(f"{letter}. {options[letter]}")
        # Alone, the text must not be another option's letter or text.
        rivals = [each for other in options if other != letter for each in (other, options[other])]
        if not any(matches(options[letter], rival) for rival in rivals):
            accepted.append(options[letter])
    return accepted


def gold_answers(answer: Any) -> list[str]:
    answer = unpack(answer)
    if isinstance(answer, Mapping):
        if (key := find(answer, ("ground_truth", "target", "text"))) is None:
            raise InputError(f"the gold answer is an object without `target`: {answer!r:.80}")
        return gold_answers(answer[key])
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    items = [item for item in (answer if isinstance(answer, list | tuple) else [answer]) if item is not None]
    golds = [gold for item in items if (gold := to_name(item))]
    if not golds or not all(isinstance(item, str | int | float) for item in items):
        raise InputError(f"the gold answer must be text, a number or a list of them, not {answer!r:.80}")
    return golds
