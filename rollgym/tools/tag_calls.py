"""Tool calls written as tags: `<name>text</name>`, or a JSON object where one string will not do."""

import json
import re
from collections.abc import Sequence

import msgspec

from rollgym.core.records import Call
from rollgym.core.tags import closing_body
from rollgym.tools.tool import BuiltInTool, Tool

#: How models' own formats start a call, up to the tool's name.
_NATIVE_CALL = re.compile(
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


def describe(tools: Sequence[Tool]) -> str:
    """Tells the model how to call the tools."""
    lines = [
        "You can call these tools, one at a time. Each result comes back between <result> and </result>.",
        *(f"- {_usage(tool)} {_description(tool)}".rstrip() for tool in tools),
    ]
    return "\n".join(lines)


def parse(text: str, tools: Sequence[Tool]) -> tuple[Call, ...]:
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
    named = [found[str(found.lastgroup)].removesuffix(".call") for found in _NATIVE_CALL.finditer(reply)]
    for tool in tools:
        if tool.name in named:
            return (Call(tool.name, error=f"that call was not run. Write it as {_usage(tool)}"),)
    return tuple(Call(tool.name) for tool in withheld if tool.name in named or f"</{tool.name}>" in reply)[:1]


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
