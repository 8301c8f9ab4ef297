"""Takes the gold answers from a row's answer or its worked solution."""

import re
from decimal import Decimal
from typing import Any

from rollgym.data.columns import to_name
from rollgym.envs.math.answers import boxes, last_answer
from rollgym.errors import InputError

# As a table writes a float.
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE][+-]\d{2,3}")


def gold_answers(answer: Any) -> list[str]:
    """The alternatives. A worked solution, as GSM8K gives, stands for its final answer."""
    given = answer if isinstance(answer, list | tuple) else [answer]
    texts = [_spelled(item) for item in given if isinstance(item, str | int | float)]
    golds = [solution_answer(text, "####") or last_answer(text, "A:") or text for text in texts]
    if not golds or len(golds) < len(given) or not all(golds):
        raise InputError(f"the answer must be text, a number or a list of them, not {answer!r:.80}")
    return golds


def solution_answer(solution: str, line_prefix: str | None = None) -> str | None:
    """A solution that boxes several values has them all as its answer."""
    answer = last_answer(solution, line_prefix)
    boxed = boxes(solution)
    return ", ".join(boxed) if answer in boxed else answer


def _spelled(answer: str | float) -> str:
    """Without a table's exponent, so that a table and a JSON file give the same task."""
    text = to_name(answer)
    return f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else text
