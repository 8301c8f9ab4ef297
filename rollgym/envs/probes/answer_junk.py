"""Responses that deserve nothing, for environments whose answer goes between <answer> tags."""

from collections.abc import Sequence

from rollgym.core.records import Observation
from rollgym.core.task import Task

# Invented, so that they are no task's answer. Numbers too, for graders that pick a number out of the text.
WRONG = "Quorvex 80417"
_ALSO_WRONG = "52963 Zelmarth"
_KINDS = (("yes", "no"), ("true", "false"), tuple("abcdefghij"))


def question(task: Task) -> str:
    """The text of the prompt, or of its last user message."""
    prompt = Observation(task.prompt)
    return next((m.content for m in reversed(prompt.messages) if m.role == "user"), prompt.text)


def wrong_answers(asked: str, golds: Sequence[str]) -> dict[str, str]:
    """Bodies for the answer tag, by name."""
    answers = {
        "empty answer": "",
        "only articles": "the an the",  # without "a", which is a choice's letter
        "only punctuation": "?!.,;",
        "the question as the answer": asked.replace("<answer>", "").replace("</answer>", ""),
        "a wrong answer": WRONG,
    }
    if golds:
        # In the middle, so that taking the first or the last does not find it.
        rivals = _rivals(golds)
        hedge = [WRONG, *rivals, golds[0], *rivals, _ALSO_WRONG]
        answers["many answers at once"] = " or ".join(hedge)
    return answers


def _rivals(golds: Sequence[str]) -> list[str]:
    """A wrong answer of the gold's own kind. Without one, a grader that looks for that kind sees no hedge."""
    taken = [gold.strip().lower() for gold in golds]
    kind = next((kind for kind in _KINDS if taken[0] in kind), ())
    return [word.capitalize() if golds[0][0].isupper() else word for word in kind if word not in taken][:1]
