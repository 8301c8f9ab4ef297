"""The text that the environment writes: instructions, worked examples, passages and the reminder."""

import re
from collections.abc import Sequence

from rollgym.core.records import Markup, Spans
from rollgym.core.task import Message

INSTRUCTIONS = (
    "Work out the answer to the question below. Start each step by thinking between <think> and </think>. "
    "To look something up, write a query between <search> and </search>; the passages found will follow "
    "between <information> and </information>. When you know the answer, write it in a few words between "
    "<answer> and </answer>."
)
REMINDER = (
    "\nThat was neither a search nor an answer. A query goes between <search> and </search>, "
    "and the final answer between <answer> and </answer>.\n"
)
#: Ours or Search-R1's, for reading logged responses. Both quote the tags, which are no actions there.
ANY_REMINDER = re.compile(rf"{re.escape(REMINDER)}|\nMy previous action is invalid\.[^\n]*\n")
_OPEN, _CLOSE = "\n\n<information>", "</information>\n\n"

# Question, query, passage, answer. Model-written, about invented places.
EXAMPLES = (
    (
        "Which river flows through Port Ansel?",
        "Port Ansel river",
        '"Port Ansel"\nPort Ansel is a fishing town at the mouth of the Tavery River.',
        "Tavery River",
    ),
    (
        "In what year did the Holloway Observatory open?",
        "Holloway Observatory opening year",
        '"Holloway Observatory"\nThe Holloway Observatory stands on Crake Hill. It opened in 1871.',
        "1871",
    ),
    (
        "What is the town of Dunmarrow known for making?",
        "Dunmarrow known for",
        '"Dunmarrow"\nDunmarrow is a market town known for making copper kettles.',
        "copper kettles",
    ),
)


def ask(question: str, examples: int) -> tuple[Message, ...]:
    """The instructions come once, and each example is a finished exchange before the real question."""
    messages = []
    lead = f"{INSTRUCTIONS}\n\n"
    for asked, query, passage, answer in EXAMPLES[:examples]:
        worked = (
            f"<think>I need to search.</think>\n<search>{query}</search>{_OPEN}{_list([passage])}{_CLOSE}"
            f"<think>I found it.</think>\n<answer>{answer}</answer>"
        )
        messages += [Message("user", f"{lead}Question: {asked}"), Message("assistant", worked)]
        lead = ""
    return (*messages, Message("user", f"{lead}Question: {question.strip()}"))


def information(passages: Sequence[str], error: str = "") -> Spans:
    return Markup(_OPEN), f"Error: {error}" if error else _list(passages), Markup(_CLOSE)


def _list(passages: Sequence[str]) -> str:
    parts = (passage.partition("\n") for passage in passages)
    return "\n".join(f"Doc {n}(Title: {title}) {text}" for n, (title, _, text) in enumerate(parts, 1)).strip()
