"""Takes the gold answers from a row's answer or its worked solution."""

from typing import Any

from rollgym.data.columns import to_name
from rollgym.envs.math.answers import boxes, last_answer
from rollgym.errors import InputError


def gold_answers(answer: Any) -> list[str]:
    """The alternatives. A worked solution, as GSM8K gives, stands for its final answer."""
    given = answer if isinstance(answer, list | tuple) else [answer]
    texts = [to_name(item) for item in given if isinstance(item, str | int | float)]
    golds = [solution_answer(text, "####") or last_answer(text, "A:") or text for text in texts]
    if not golds or len(golds) < len(given) or not all(golds):
        raise InputError(f"the answer must be text, a number or a list of them, not {answer!r:.80}")
    return golds


def solution_answer(solution: str, line_prefix: str | None = None) -> str | None:
    """A solution that boxes several values has them all as its answer."""
    answer = last_answer(solution, line_prefix)
    boxed = boxes(solution)
    return ", ".join(boxed) if answer in boxed else answer
