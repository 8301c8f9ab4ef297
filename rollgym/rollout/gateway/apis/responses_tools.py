"""The tools of a Responses request. A chat template knows only functions, so each kind is shown as one."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rollgym.rollout.gateway.apis import fields
from rollgym.rollout.gateway.apis.fields import Json
from rollgym.rollout.gateway.neutral import TEXT_ARGUMENT, AgentTool

SEARCH = "tool_search"
_TEXT_SCHEMA = {
    "type": "object",
    "properties": {TEXT_ARGUMENT: {"type": "string", "description": "The whole input, as plain text."}},
    "required": [TEXT_ARGUMENT],
}


class _ResponsesTool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    #: A custom tool's.
    format: Json | None = None
    #: A namespace's.
    tools: list[Json] = []
    #: Who runs a tool search.
    execution: str | None = None
    defer_loading: bool | None = None


class ResponsesTools:
    """Those that a request lists, and those that its tool searches have loaded."""

    def __init__(self, given: Sequence[Json]) -> None:
        hosted = [tool["type"] for tool in given if fields.is_web_search(tool.get("type"))]
        found = [one for tool in given if not fields.is_web_search(tool.get("type")) for one in _read(tool)]
        self._names = Counter(tool.name for tool, _ in found)
        self._known: dict[tuple[str, str], AgentTool] = {}
        self.listed = tuple(self._add(tool) for tool, is_deferred in found if not is_deferred)
        for tool, _ in found:
            self._add(tool)
        self.ignored = fields.without_hosted(hosted, self.listed)

    @property
    def deferred(self) -> tuple[AgentTool, ...]:
        listed = {tool.name for tool in self.listed}
        return tuple(tool for tool in self._known.values() if tool.name not in listed)

    def load(self, given: Sequence[Json]) -> str:
        """Take in what a tool search found, and return the text that the model reads."""
        found = [tool for one in given for tool, _ in _read(one)]
        self._names.update(tool.name for tool in found if (tool.namespace, tool.name) not in self._known)
        return "\n".join(fields.definition_of(self._add(tool)) for tool in found) or "No tool was found."

    def shown_name(self, namespace: str | None, name: str) -> str:
        """What the model calls a tool."""
        tool = self._known.get((namespace or "", name))
        return tool.name if tool else name

    def _add(self, tool: AgentTool) -> AgentTool:
        key = tool.namespace, tool.name
        if tool.namespace and self._names[tool.name] > 1:
            tool = replace(tool, name=fields.tool_name(f"{tool.namespace}.{tool.name}"))
        return self._known.setdefault(key, tool)


def _read(given: Json, namespace: _ResponsesTool | None = None) -> Iterator[tuple[AgentTool, bool]]:
    """Each tool that an entry holds, and whether it is deferred."""
    tool = fields.convert(given, _ResponsesTool)
    description = "\n".join(filter(None, (namespace.description if namespace else None, tool.description)))
    match tool.type:
        case "namespace" if namespace is None:
            yield from (found for inner in tool.tools for found in _read(inner, tool))
            return
        case "function":
            read = fields.read_tool(tool.name, description, tool.parameters)
        case "custom":
            read = replace(
                fields.read_tool(tool.name, description + _grammar(tool), _TEXT_SCHEMA), kind="text"
            )
        case "tool_search" if tool.execution == "client":
            read = replace(fields.read_tool(SEARCH, description, tool.parameters), kind="search")
        case _:
            raise fields.unsupported(f"tools of type {tool.type!r:.40}", "tools")
    yield replace(read, namespace=namespace.name) if namespace else read, bool(tool.defer_loading)


def _grammar(tool: _ResponsesTool) -> str:
    match tool.format:
        case {"syntax": syntax, "definition": definition}:
            return f"\nThe input must follow this {syntax} grammar:\n{definition}"
    return ""
