"""Reads a row's right answers, the golds."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from rollgym.data.columns import ANSWER, pick, to_name, unpack
from rollgym.data.columns.answers import answer_column
from rollgym.envs.math.answers import boxes, last_answer
from rollgym.envs.math.choices import read_choice
from rollgym.envs.math.compare import verdict
from rollgym.envs.math.questions import asks_for_a_tuple, asks_for_all, asks_for_an_order, request
from rollgym.errors import InputError

# As a table writes a float.
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][+-]\d{2,3}")
# JSON reads the start of a \frac or \text that was typed with one backslash as a control character.
_LOST_BACKSLASH = re.compile(r"\f(?=rac)|\x08(?=[a-z])|\t(?=ext|imes|heta|an|frac)|\r(?=ight)")
_ANY_ONE = re.compile(r"\b(?:give|name|find|state) (?:any|one|an example|a (?:root|factor|divisor|value))\b")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")


def golds_of(row: Mapping[str, Any], answer: Any, question: str) -> list[str]:
    """The row's alternatives, given the answer that its columns hold."""
    if answer is None and (answer := _solution_answer(str(pick(row, ("solution",), "")))) is None:
        raise InputError(
            f"no answer: expected a value under one of {', '.join(ANSWER)}, or a `solution` with a box"
        )
    if isinstance(texts := unpack(answer), list) and texts and all(isinstance(text, str) for text in texts):
        answer = texts
    golds, column = gold_answers(answer), answer_column(row) or "answer"
    are_spellings = len(set(golds)) > 1 and all(verdict(golds[0], gold, 1, "", {}) for gold in golds)
    if len(golds) == 1 or are_spellings or column.lower().endswith(("answers", "truths")):
        return golds
    # As a column too, which two values without brackets equal. In brackets they could be an interval.
    whole = [f"[{', '.join(golds)}]", "\\begin{pmatrix}" + "\\\\".join(golds) + "\\end{pmatrix}"]
    has_words = any(map(_WORD.search, golds))
    if _ANY_ONE.search(request(question)) and not asks_for_a_tuple(question):
        return golds
    if asks_for_all(question) or asks_for_a_tuple(question) or asks_for_an_order(question):
        if not has_words:
            return [*whole, ", ".join(golds)] if asks_for_all(question) else whole
    elif has_words or any(read_choice(gold, {}) for gold in golds):
        return golds
    elif not any(isinstance(item, str) for item in answer):
        return whole
    raise InputError(
        f"the answer {golds!r:.80} may be one answer of several values, or alternatives. For one answer, "
        "write it as one text, such as '2, 5'. For alternatives, read it with --column answers=" + column
    )


def gold_answers(answer: Any) -> list[str]:
    """A task's alternatives. A worked solution, as GSM8K gives, stands for its final answer."""
    given = answer if isinstance(answer, list | tuple) else [answer]
    texts = [_spelled(item) for item in given if isinstance(item, str | int | float)]
    # GSM8K's model solutions end in a line "A: 18", while a gold may start with "A: 12, B: 18".
    golds = [_solution_answer(x, "A:" if "\nA:" in x and "####" not in x else "####") or x for x in texts]
    if not golds or len(golds) < len(given) or not all(golds):
        raise InputError(f"the answer must be text, a number or a list of them, not {answer!r:.80}")
    return golds


def _solution_answer(solution: str, line_prefix: str | None = None) -> str | None:
    """A solution that boxes several values has them all as its answer."""
    answer = last_answer(solution, line_prefix)
    boxed = dict.fromkeys(boxes(solution))
    return ", ".join(boxed) if answer in boxed else answer


def _spelled(answer: str | float) -> str:
    """Without a table's exponent, so that a table and a JSON file give the same task."""
    if isinstance(answer, str):
        answer = _LOST_BACKSLASH.sub(lambda lost: json.dumps(lost[0])[1:-1], answer)
    text = to_name(answer)
    return f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else text
