"""Finds the tags in which a row's own prompt tells the model to search, so that it is played by them."""

import re
from typing import NamedTuple

import msgspec

from rollgym.core.records import Call, Observation
from rollgym.core.task import Task
from rollgym.errors import InputError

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
