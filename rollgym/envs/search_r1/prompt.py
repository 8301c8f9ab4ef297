"""The text that the environment writes: instructions, worked examples and the reminder."""

import re

from rollgym.core.task import Message
from rollgym.tools.search.tool import list_passages

INSTRUCTIONS = (
    "Work out the answer to the question below. Start each step by thinking between <think> and </think>. "
    "To look something up, write a query between <search> and </search>; the passages found will follow "
    "between <information> and </information>. When you know the answer, write it in a few words between "
    "<answer> and </answer>."
)
NATIVE_INSTRUCTIONS = (
    "Work out the answer to the question below. Start each step by thinking between <think> and </think>. "
    "To look something up, call the search tool. When you know the answer, write it in a few words between "
    "<answer> and </answer>."
)
NATIVE_REMINDER = (
    "That was neither a tool call nor an answer. Call a tool, "
    "or write the final answer between <answer> and </answer>."
)
REMINDER = (
    "\nThat was neither a search nor an answer. A query goes between <search> and </search>, "
    "and the final answer between <answer> and </answer>.\n"
)
#: Ours or Search-R1's, for reading logged responses. Both quote the tags, which are no actions there.
ANY_REMINDER = re.compile(rf"{re.escape(REMINDER)}|\nMy previous action is invalid\.[^\n]*\n")
#: What a chat template puts around a tool's message, as verl's logs have it.
ROLE_HEADERS = re.compile(
    r"(?<=</tool_call>)(?:<\|im_end\|>)?\n(?:<\|im_start\|>)?(?:user|tool)(?=\n<tool_response>)"
    r"|(?<=</tool_response>)(?:<\|im_end\|>)?\n(?:<\|im_start\|>)?assistant(?=\n)"
)
INFORMATION_TAGS = "\n\n<information>", "</information>\n\n"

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


def ask(
    question: str, examples: int, instructions: str = INSTRUCTIONS, *, native: bool = False
) -> tuple[Message, ...]:
    """The instructions come once, and each example is a finished exchange before the real question."""
    messages = []
    lead = f"{instructions}\n\n" if instructions else ""
    for asked, query, passage, answer in EXAMPLES[:examples]:
        messages.append(Message("user", f"{lead}Question: {asked}"))
        messages += _worked_example(query, list_passages([passage]), answer, native)
        lead = ""
    return (*messages, Message("user", f"{lead}Question: {question.strip()}"))


def _worked_example(query: str, found: str, answer: str, native: bool) -> list[Message]:
    thought = "<think>I need to search.</think>"
    conclusion = f"<think>I found it.</think>\n<answer>{answer}</answer>"
    if native:
        call = {"type": "function", "function": {"name": "search", "arguments": {"query": query}}}
        calling = Message("assistant", thought, {"tool_calls": [call]})
        return [calling, Message("tool", found), Message("assistant", conclusion)]
    opening, closing = INFORMATION_TAGS
    return [Message("assistant", f"{thought}\n<search>{query}</search>{opening}{found}{closing}{conclusion}")]
