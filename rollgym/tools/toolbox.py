"""Runs tool calls within each tool's limits."""

import asyncio
import contextvars
import inspect
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import msgspec

from rollgym.core.records import Call
from rollgym.errors import InputError, ToolError, Unavailable
from rollgym.tools.limiter import Limiter
from rollgym.tools.tool import Result, Session, Tool

#: An episode's sessions, by tool name. The episode closes them.
Sessions = dict[str, Session]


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
            runner = self._runners[call.name]
            if runner.new_session:
                if call.name not in sessions:
                    sessions[call.name] = runner.new_session()
                return await sessions[call.name].call(runner.tool.bind(call.arguments).keywords, timeout)
            value = await runner.run(call.arguments, timeout, env)
        except ToolError as error:
            return Result(f"Error: {error}", ok=False)
        if not isinstance(value, str):
            value = json.dumps(msgspec.to_builtins(value, enc_hook=str), ensure_ascii=False)
        return Result(value, ok=True)


class _Runner:
    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.new_session: Callable[[], Session] | None = None
        self._limiter = Limiter(tool.concurrency, tool.rate)

    async def run(self, arguments: dict[str, Any], budget: float | None, env: object) -> Any:
        tool = self.tool
        function = tool.bind(arguments, env)
        seconds = min((limit for limit in (tool.timeout, budget) if limit is not None), default=None)
        async with self._limiter:
            try:
                async with asyncio.timeout(seconds) as deadline:
                    if inspect.iscoroutinefunction(tool.function):
                        return await function()
                    value = await _in_thread(function)
                    return await value if inspect.isawaitable(value) else value
            except TimeoutError:
                if not deadline.expired():
                    raise
                fault = Unavailable if tool.remote else ToolError
                raise fault(f"{tool.name} timed out after {seconds:g} s") from None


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
