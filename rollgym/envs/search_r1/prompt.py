"""The text that the environment writes, and the tags in which a row's own prompt asks for searches."""

import re
from typing import NamedTuple

import msgspec

from rollgym.core.records import Call, Observation
from rollgym.core.task import Message, Task
from rollgym.errors import InputError
from rollgym.tools.search import list_passages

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
# These names count only in an example, since they may also mark the parts of a prompt.
_CALL_NAMES = ("search_query", "query", "lookup", "retrieve")
_RESULT_NAMES = ("results", "documents", "observation")
_INTO = r" (?:by|with|using|between|inside|within|in|into|as) (?:the |a )?[`'\"]?<([\w|-]{1,40})>"
_SEARCH_IN = re.compile(rf"\b(?:engine|query|queries|search|look \w+ up){_INTO}", re.I)
_RESULTS_IN = re.compile(rf"\b(?:results?|returned|appear|follow|back){_INTO}", re.I)
_ANSWER_IN = re.compile(rf"\banswer{_INTO}", re.I)
_CLOSING = re.compile(r"</([\w-]{1,40})>")
# A pair that is shown as an example, and does not hold the question or a passage.
_SHOWN = re.compile(r"<([\w-]{1,40})>[^<?]{0,24}</\1>")
_UNPAIRED_CALL = re.compile(r"<\|?begin_(?:of_|search_)?query\|?>")


class Tags(NamedTuple):
    """The names of the tags around a query and around its passages."""

    call: str = "search"
    result: str = "information"

    def applied_to(self, text: str) -> str:
        """One of our texts, with these tags in place of ours."""
        return text.replace("search>", f"{self.call}>").replace("information>", f"{self.result}>")


def tags_for(task: Task, *, native_calls: bool = False, other_tools: tuple[str, ...] = ()) -> Tags:
    """Raises `InputError` if the prompt asks for what cannot be played."""
    if isinstance(task.prompt, str):
        return Tags()
    text = Observation(task.prompt).text
    named = set(_CLOSING.findall(text))
    if named >= {"search", "information", "answer"} and not native_calls:
        return Tags()
    if "answer" not in named and (other := _first(named, _ANSWER_IN.findall(text))):
        raise InputError(
            f"the prompt asks for the answer in <{other}>, but search-r1 reads it from <answer>. "
            "Change the prompt, or give only the row's `question`."
        )
    if unpaired := _UNPAIRED_CALL.search(text):
        raise InputError(
            f"the prompt asks for searches after {unpaired[0]}, but search-r1 needs a pair of tags such as "
            "<search> and </search>. Change the prompt, or give only the row's `question`."
        )
    named -= {"think", "answer", *other_tools}
    shown = set(_SHOWN.findall(text))
    calls = [
        "search",
        "tool_call",
        *_SEARCH_IN.findall(text),
        *(name for name in _CALL_NAMES if name in shown),
    ]
    call = _first(named, calls)
    if native_calls and call and call != "tool_call":
        raise InputError(
            f"the prompt tells the model to search in <{call}>, but calls are set to the model's own format. "
            "Use --calls tags, or give only the row's `question`."
        )
    if native_calls or not call:
        return Tags()
    results = ["information", "tool_response", *_RESULTS_IN.findall(text), "result"]
    result = _first(named - {call}, [*results, *(name for name in _RESULT_NAMES if name in shown)])
    return Tags(call, result or ("tool_response" if call == "tool_call" else "information"))


def search_call(body: str) -> Call:
    """The body of a call tag is the query, or else a JSON call that holds it."""
    if not body.startswith("{"):
        return Call("search", {"query": body})
    try:
        call = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        call = None
    match call:
        case {"arguments": {"query": str(query)} | {"query_list": [str(query)]}}:
            return Call("search", {"query": query})
    return Call("search", error="write one query, as plain text")


def _first(named: set[str], candidates: list[str]) -> str | None:
    return next((name for name in candidates if name in named), None)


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
