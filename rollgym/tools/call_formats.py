"""The call formats, as an environment meets them: tags, and the model's own."""

import json
import re
from collections.abc import Sequence
from typing import Protocol

import msgspec

from rollgym.core.records import Action, Call, Content, Markup, spans_of
from rollgym.core.task import Message
from rollgym.core.text import closing_body
from rollgym.errors import InputError
from rollgym.tools.tool import RESERVED_TAGS, RESULT_TAGS, BuiltInTool, Result, Tool

_ANNOUNCEMENT = "From now on you can also call these tools."
#: How models' own formats start a call, up to the tool's name.
NATIVE_CALL = re.compile(
    r"""
      # A JSON object with a name and arguments, in either order
      ["'](?:tool_)?name["']\s*:\s*["'](?P<json>[\w.-]+)["']\s*,\s*["'](?:arguments|parameters)["']
    | ["'](?:arguments|parameters)["']\s*:\s*\{.{0,2000}?\}\s*,\s*["']name["']\s*:\s*["'](?P<late>[\w.-]+)
      # A marker, and then the name, bare or in JSON: <tool_call>add, <|python_tag|>add.call(
    | (?: <[^<>\s/]{0,30}(?:(?:tool|function).?(?:call|sep)|python_tag)[^<>\s]{0,20}> | \[TOOL_CALLS\] )
      (?: [^<>]{0,200}?["']name["']\s*:\s*["'] | \s*(?:call:|\[|functions\.)? ) (?P<marked>[\w.-]+)
      # A name inside markup: <function=add>, <invoke name="add">, to=functions.add
    | (?: <[^<>\s]{0,20}(?:function|invoke)(?:=|\ name=)"? | \bto=functions\. ) (?P<inside>[\w.-]+)
      # A list of calls as in Python: [add(a=1)]
    | \A\s*\[(?P<bare>[\w.-]+)\(
    """,
    re.VERBOSE | re.DOTALL,
)


class CallFormat(Protocol):
    """How tools are described to a model, how it calls them, and how it reads their results."""

    def describe(self, tools: Sequence[Tool]) -> str:
        """What the prompt must say of the tools."""

    def announce(self, tools: Sequence[Tool]) -> str:
        """What tells the model of tools that it gains in mid-episode."""

    def stops(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        """What ends a turn that makes a call. Raises `InputError` for a tool that could not be called."""

    def parse(self, action: Action, tools: Sequence[Tool], withheld: Sequence[Tool] = ()) -> tuple[Call, ...]:
        """The calls that a turn makes. `withheld` are tools that exist, but not in this episode."""

    def frame(
        self, results: Sequence[Result], role: str | None, tags: tuple[str, str] = RESULT_TAGS
    ) -> Content:
        """The observation that shows the results: as messages of `role`, if one is given."""


class TagCalls:
    """`<name>text</name>`, or a JSON object where one string will not do. A turn has one call at most."""

    def describe(self, tools: Sequence[Tool]) -> str:
        undescribed = [tool for tool in tools if not isinstance(tool, BuiltInTool)]
        heading = (
            "You can call these tools, one at a time. Each result comes back between <result> and </result>."
        )
        return _listing(heading, undescribed) if undescribed else ""

    def announce(self, tools: Sequence[Tool]) -> str:
        return _listing(_ANNOUNCEMENT, tools)

    def stops(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        for tool in tools:
            if tool.name in RESERVED_TAGS:
                raise InputError(
                    f"{tool.name!r} cannot be a tool's tag, since <{tool.name}> marks "
                    f"{RESERVED_TAGS[tool.name]}; choose another with @tool(name=...), or use native calls"
                )
        return tuple(f"</{tool.name}>" for tool in tools)

    def parse(self, action: Action, tools: Sequence[Tool], withheld: Sequence[Tool] = ()) -> tuple[Call, ...]:
        calls = tag_call(action.text, tools)
        if calls or action.finish == "tag" or not (tools or withheld):
            return calls
        return action.calls or stray_call(action.reply, tools, withheld)

    def frame(
        self, results: Sequence[Result], role: str | None, tags: tuple[str, str] = RESULT_TAGS
    ) -> Content:
        (opening, closing), text = tags, results[0].text
        if role:
            return (Message(role, f"{opening.strip()}{text}{closing.strip()}"),)
        return Markup(opening), *spans_of(text), Markup(closing)


class NativeCalls:
    """The model's own format. Its chat template describes the tools, and the engine reads the calls."""

    def describe(self, tools: Sequence[Tool]) -> str:
        return ""

    def announce(self, tools: Sequence[Tool]) -> str:
        declared = (
            {"name": tool.name, "description": tool.description, "parameters": tool.schema} for tool in tools
        )
        return "\n".join([_ANNOUNCEMENT, *(json.dumps(one, ensure_ascii=False) for one in declared)])

    def stops(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return ()

    def parse(self, action: Action, tools: Sequence[Tool], withheld: Sequence[Tool] = ()) -> tuple[Call, ...]:
        return action.calls

    def frame(
        self, results: Sequence[Result], role: str | None, tags: tuple[str, str] = RESULT_TAGS
    ) -> Content:
        return tuple(Message(role or "tool", result.text) for result in results)


TAGS: CallFormat = TagCalls()
NATIVE: CallFormat = NativeCalls()


def tag_call(text: str, tools: Sequence[Tool]) -> tuple[Call, ...]:
    """The call that ends a turn, if one does."""
    tool = next((tool for tool in tools if text.endswith(f"</{tool.name}>")), None)
    if tool is None:
        return ()
    if isinstance(tool, BuiltInTool) and tool.text_argument:
        _, opened, written = text.removesuffix(f"</{tool.name}>").rpartition(f"<{tool.name}>")
        return (Call(tool.name, {tool.text_argument: written if opened else ""}),)
    body = closing_body(text, tool.name)
    if body is None:
        return (Call(tool.name, error=f"</{tool.name}> has no opening tag; write {_usage(tool)}"),)
    if argument := tool.text_argument:
        return (Call(tool.name, {argument: body}),)
    try:
        return (Call(tool.name, msgspec.json.decode(body or "{}", type=dict)),)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        return (Call(tool.name, error=f"<{tool.name}> takes a JSON object: {error}"),)


def stray_call(reply: str, tools: Sequence[Tool], withheld: Sequence[Tool] = ()) -> tuple[Call, ...]:
    """A call that cannot run, and is no answer: one in the model's own format, or to a `withheld` tool."""
    named = [found[str(found.lastgroup)].removesuffix(".call") for found in NATIVE_CALL.finditer(reply)]
    for tool in tools:
        if tool.name in named:
            return (Call(tool.name, error=f"that call was not run. Write it as {_usage(tool)}"),)
    return tuple(Call(tool.name) for tool in withheld if tool.name in named or f"</{tool.name}>" in reply)[:1]


def _listing(heading: str, tools: Sequence[Tool]) -> str:
    return "\n".join([heading, *(f"- {_usage(tool)} {_description(tool)}".rstrip() for tool in tools)])


def _description(tool: Tool) -> str:
    """With that of a lone text argument, for which no schema is shown."""
    argument = tool.text_argument
    about = tool.schema["properties"][argument].get("description") if argument else None
    if not about or " ".join(about.split()) in " ".join(tool.description.split()):
        return tool.description
    return f"{tool.description} {argument}: {about}".lstrip()


def _usage(tool: Tool) -> str:
    body = tool.text_argument or f"a JSON object with this schema: {json.dumps(tool.schema)}"
    return f"<{tool.name}>{body}</{tool.name}>"
