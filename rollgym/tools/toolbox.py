"""An environment's tools: shared by a pool, and used by each episode."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from rollgym.core.records import Call
from rollgym.errors import InputError, ToolError, Unavailable
from rollgym.tools.runner import Sessions, ToolRunner
from rollgym.tools.tool import Result, Tool


class Toolbox:
    """Shared by all the episodes of a pool, so a limit holds across them."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = tuple(tools)
        self._runners: dict[str, ToolRunner] = {}
        for tool in self.tools:
            if not isinstance(tool, Tool):
                raise InputError(f"{tool!r} is listed in `tools` but is not a tool; decorate it with @tool")
            if tool.name in self._runners:
                raise InputError(f"two tools are named {tool.name!r}")
            self._runners[tool.name] = ToolRunner(tool)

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
        tasks: list[asyncio.Task[Result]] | None = None,
    ) -> list[Result]:
        """Run the calls concurrently, adding any tasks to `tasks`. The model's mistakes are results."""
        running = [self._run(call, timeout, {} if sessions is None else sessions, env) for call in calls]
        if len(running) == 1:
            return [await running[0]]
        # Every call finishes before a fault is raised, so none is left running behind the episode.
        started = list(map(asyncio.create_task, running))
        if tasks is not None:
            tasks += started
        outcomes = await asyncio.gather(*started, return_exceptions=True)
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
        #: The names of the tools that are running, and their tasks if there are several.
        self.running: list[str] = []
        self.tasks: list[asyncio.Task[Result]] = []

    async def run(self, calls: Sequence[Call], timeout: float | None, env: object) -> list[Result]:
        self.calls += len(calls)
        self.running = [call.name for call in calls]
        try:
            return await self._toolbox.run(calls, timeout, self._sessions, env, self.tasks)
        finally:
            self.running, self.tasks = [], []

    @property
    def holds_state(self) -> bool:
        return any(session.holds_state for session in self._sessions.values())

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()
