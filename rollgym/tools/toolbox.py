"""Runs tool calls within each tool's limits."""

import asyncio
import contextvars
import inspect
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import msgspec

from rollgym.core.records import Call
from rollgym.errors import InputError, ToolError, Unavailable
from rollgym.tools.limiter import Limiter
from rollgym.tools.tool import BuiltInTool, Result, Tool, ToolSession

#: An episode's sessions, by tool name. The episode closes them.
Sessions = dict[str, ToolSession]


class Toolbox:
    """Shared by all the episodes of a pool, so a limit holds across them."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = tuple(tools)
        self._runners: dict[str, _Runner] = {}
        for tool in self.tools:
            if not isinstance(tool, Tool):
                raise InputError(f"{tool!r} is listed in `tools` but is not a tool; decorate it with @tool")
            if tool.name in self._runners:
                raise InputError(f"two tools are named {tool.name!r}")
            self._runners[tool.name] = _Runner(tool)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Start the tools' services."""
        async with AsyncExitStack() as stack:
            for runner in self._runners.values():
                if service := runner.tool.service:
                    runner.new_session = await stack.enter_async_context(service())
            yield

    async def run(
        self,
        calls: Sequence[Call],
        timeout: float | None = None,
        sessions: Sessions | None = None,
        env: object = None,
    ) -> list[Result]:
        """Run the calls concurrently. The model's mistakes come back as results."""
        running = [self._run(call, timeout, {} if sessions is None else sessions, env) for call in calls]
        if len(running) == 1:
            return [await running[0]]
        # Every call finishes before a fault is raised, so none is left running behind the episode.
        outcomes = await asyncio.gather(*running, return_exceptions=True)
        if faults := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(faults, key=lambda fault: isinstance(fault, Unavailable))  # a bug outranks an outage
        return [outcome for outcome in outcomes if isinstance(outcome, Result)]

    async def _run(self, call: Call, timeout: float | None, sessions: Sessions, env: object) -> Result:
        try:
            if call.error is not None:
                raise ToolError(call.error)
            if call.name not in self._runners:
                raise ToolError(f"there is no tool {call.name!r}; the tools are {', '.join(self._runners)}")
            return await self._runners[call.name].run(call.arguments, timeout, sessions, env)
        except ToolError as error:
            return Result(f"Error: {error}", ok=False)


class EpisodeTools:
    """One episode's use of a toolbox."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._sessions: Sessions = {}
        self.offered = toolbox.tools
        #: How many calls have been answered, with a result or with an error.
        self.calls = 0

    async def run(self, calls: Sequence[Call], timeout: float | None, env: object) -> list[Result]:
        self.calls += len(calls)
        return await self._toolbox.run(calls, timeout, self._sessions, env)

    @property
    def holds_state(self) -> bool:
        return any(session.holds_state for session in self._sessions.values())

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()


class _Runner:
    """Runs one tool's calls within its limits."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.new_session: Callable[[], ToolSession] | None = None
        self._limiter = Limiter(tool.concurrency, tool.rate)

    async def run(
        self, arguments: dict[str, Any], budget: float | None, sessions: Sessions, env: object
    ) -> Result:
        """`budget` is the episode's time limit for any call."""
        tool = self.tool
        function = tool.bind(arguments, env)
        seconds = min((limit for limit in (tool.timeout, budget) if limit is not None), default=None)
        async with self._limiter:
            if self.new_session is None:
                return await self._within(None if isinstance(tool, BuiltInTool) else seconds, _call(function))
            if tool.name not in sessions:
                sessions[tool.name] = self.new_session()
            # A service keeps to the budget itself, since only it can tell work from a wait in its queue.
            return await self._within(tool.timeout, sessions[tool.name].call(function.keywords, seconds))

    async def _within(self, seconds: float | None, call: Awaitable[Result]) -> Result:
        if seconds is None:
            return await call
        try:
            async with asyncio.timeout(seconds) as deadline:
                return await call
        except TimeoutError:
            if not deadline.expired():
                raise
            fault = Unavailable if self.tool.remote else ToolError
            raise fault(f"{self.tool.name} timed out after {seconds:g} s") from None


async def _call(function: Callable[[], Any]) -> Result:
    value = function() if inspect.iscoroutinefunction(function) else await _in_thread(function)
    if inspect.isawaitable(value):
        value = await value
    if not isinstance(value, str):
        value = json.dumps(msgspec.to_builtins(value, enc_hook=str), ensure_ascii=False)
    return Result(value, ok=True)


def _in_thread(function: Callable[[], Any]) -> asyncio.Future[Any]:
    """Not a pool's thread: a call must not spend its timeout in a queue, nor a hung one hold up the exit."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function())
        except StopIteration as error:  # which an asyncio future refuses to carry
            outcome.set_exception(RuntimeError(f"the tool raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(call,), daemon=True).start()
    return asyncio.wrap_future(outcome)
