"""The tools that all the episodes of a pool share, with their services and limits."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec

from rollgym.core.records import Call
from rollgym.core.secrets.hiding import hide, remember
from rollgym.core.seeds import short_digest
from rollgym.errors import EpisodeFailed, InputError, ToolError, TooLong
from rollgym.sandboxes.container import ContainerEngine
from rollgym.tools.results import without_known_secrets
from rollgym.tools.runner import Caller, ToolRunner, ToolSlots
from rollgym.tools.tool import BoundTool, Result, ServerTool, Tool, ToolEntry, ToolServer


class Toolbox:
    """An environment's tools. `owner` names the environment in errors."""

    def __init__(self, entries: Iterable[ToolEntry], owner: str = "the environment") -> None:
        self.owner = owner
        self._entries = tuple(entries)
        self._served: dict[ToolServer, Sequence[Tool]] = {}
        self._slots: dict[tuple[str, int | None, float | None], ToolSlots] = {}
        self._runners: dict[str, ToolRunner] = {}
        self._engines: dict[str | None, ContainerEngine] = {}
        self._opening, self._open_engines = asyncio.Lock(), AsyncExitStack()
        #: A server's tools are among these once the toolbox is open.
        self.tools = self.expand(entry for entry in self._entries if not isinstance(entry, ToolServer))
        self._runners = {tool.name: self._new_runner(tool) for tool in self.tools}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Start the tools' servers and services."""
        async with AsyncExitStack() as stack:
            stack.push_async_exit(self._open_engines)
            for entry in self._entries:
                if isinstance(entry, ToolServer):
                    remember(entry)  # its command line, variables or headers
                    self._served[entry] = await stack.enter_async_context(entry.open())
            self.tools = self.expand(self._entries)
            self._runners = {tool.name: self._new_runner(tool) for tool in self.tools}
            for runner in self._runners.values():
                if service := runner.tool.service:
                    runner.service = await stack.enter_async_context(service())
            yield

    async def engine(self, name: str | None) -> ContainerEngine:
        """The container engine of that name, which is opened when an episode first asks for it."""
        from rollgym.sandboxes.engines import open_engine

        async with self._opening:
            if name not in self._engines:
                self._engines[name] = await self._open_engines.enter_async_context(open_engine(name))
        return self._engines[name]

    def depends_on(self) -> dict[str, str | None]:
        """A digest for each tool whose behaviour is not in the user's code: a service's, or a server's."""
        found = {
            f"{name}_tool": runner.service.identity()
            for name, runner in self._runners.items()
            if runner.service
        }
        if served := [
            (tool.name, tool.description, tool.schema) for tools in self._served.values() for tool in tools
        ]:
            found["mcp_server_code"] = short_digest(msgspec.json.encode(served, order="sorted"))
        return found

    def expand(self, entries: Iterable[object]) -> tuple[Tool, ...]:
        """The tools that some entries of `tools` stand for."""
        found: dict[str, Tool] = {}
        for tool in (tool for entry in entries for tool in self._tools_of(entry)):
            if tool.name in found:
                served = isinstance(tool, ServerTool) or isinstance(found[tool.name], ServerTool)
                cure = "give mcp_tools a `prefix`" if served else "rename one with @tool(name=...)"
                raise InputError(f"{self.owner}: two tools are named {tool.name!r}; {cure}")
            found[tool.name] = tool
        return tuple(found.values())

    def lists(self, tool: Tool) -> bool:
        """Whether this is one of the pool's tools, and not one that an episode brought."""
        runner = self._runners.get(tool.name)
        return runner is not None and runner.tool is tool

    async def run(
        self,
        calls: Sequence[Call],
        timeout: float | None = None,
        caller: Caller | None = None,
        offered: Sequence[Tool] | None = None,
    ) -> list[Result]:
        """Run the calls, at once unless one is to an ordered tool. The model's mistakes are results."""
        caller = caller or Caller()
        tools = {tool.name: tool for tool in (self.tools if offered is None else offered)}
        if len(calls) == 1 or any(tools[call.name].ordered for call in calls if call.name in tools):
            return [await self._run(call, tools, timeout, caller) for call in calls]
        # Every call finishes before a fault is raised, so none is left running behind the episode.
        started = [asyncio.create_task(self._run(call, tools, timeout, caller)) for call in calls]
        caller.tasks += started
        outcomes = await asyncio.gather(*started, return_exceptions=True)
        if faults := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            # A bug outranks a failure, and either outranks what the model did.
            raise min(
                faults, key=lambda fault: (isinstance(fault, TooLong), isinstance(fault, EpisodeFailed))
            )
        return [outcome for outcome in outcomes if isinstance(outcome, Result)]

    async def _run(self, call: Call, tools: dict[str, Tool], timeout: float | None, caller: Caller) -> Result:
        try:
            if call.error is not None:
                raise ToolError(call.error)
            if (tool := tools.get(call.name)) is None:
                others = f"the tools are {', '.join(tools)}" if tools else "there are none"
                raise ToolError(f"there is no tool {call.name!r}; {others}")
            runner = self._runners[tool.name] if self.lists(tool) else self._new_runner(tool)
            started = time.monotonic()
            try:
                result = await runner.run(call.arguments, timeout, caller)
            finally:
                caller.stopwatch.add_call(tool.name, time.monotonic() - started)
        except ToolError as error:
            return Result(f"Error: {hide(str(error))}", ok=False)
        if isinstance(tool, ServerTool) and not result.ok:
            return result._replace(text=hide(result.text))
        return result._replace(text=without_known_secrets(result.text))

    def _tools_of(self, entry: object) -> Sequence[Tool]:
        if isinstance(entry, BoundTool):
            entry = entry.tool
        if isinstance(entry, ToolServer) and entry in self._served:
            return self._served[entry]
        if not isinstance(entry, ToolEntry):
            name = getattr(entry, "__name__", repr(entry))
            raise InputError(f"{self.owner}: {name} is in `tools` but is not a tool; decorate it with @tool")
        if isinstance(entry, Tool) and (entry.service is None or self.lists(entry) or entry in self._entries):
            return [entry]
        name = entry.name if isinstance(entry, Tool) else "an MCP server"
        raise InputError(
            f"{self.owner}: {name} must be started before any episode; "
            "list it in the class's `tools`, and take it from there for self.tools"
        )

    def _new_runner(self, tool: Tool) -> ToolRunner:
        """Limits go by name, so they hold even for a tool that each episode makes anew."""
        if isinstance(tool, ServerTool):
            return ToolRunner(tool, ToolSlots(tool.limiter))
        if tool.concurrency is None and tool.rate is None:
            return ToolRunner(tool, ToolSlots.of(tool))
        key = tool.name, tool.concurrency, tool.rate
        return ToolRunner(tool, self._slots.setdefault(key, ToolSlots.of(tool)))
