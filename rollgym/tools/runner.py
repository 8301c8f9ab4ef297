"""Runs one tool's calls within its limits on time, rate and concurrency."""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from rollgym.concurrency.deadlines import Deadline, Overdue
from rollgym.concurrency.limiter import Limiter
from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.concurrency.threads import start_thread
from rollgym.errors import InputError, ToolError, Unavailable
from rollgym.tools.results import Unreadable, result_text
from rollgym.tools.tool import (
    Result,
    SelfTimedTool,
    ServerSession,
    ServerTool,
    Tool,
    ToolService,
    ToolSession,
)

T = TypeVar("T")
#: How long a call waits while every slot is held by a call that timed out and has not returned.
STUCK_SECONDS = 30.0
#: A call's time limit, where neither the tool nor the episode sets one.
DEFAULT_SECONDS = 600.0


@dataclass
class Caller:
    """What an episode's calls need of it, and what they leave for it to close."""

    env: object = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    #: By the tool's name.
    sessions: dict[str, ToolSession] = field(default_factory=dict)
    servers: dict[Callable[[], ServerSession], ServerSession] = field(default_factory=dict)
    #: Those of the calls that are running at once.
    tasks: list[asyncio.Task[Result]] = field(default_factory=list)


@dataclass
class ToolSlots:
    """A tool's limits, which hold across episodes."""

    limiter: Limiter
    #: When each thread was given up that is still running, and so still holds its slot.
    abandoned: dict[Future[Any], float] = field(default_factory=dict)

    @classmethod
    def of(cls, tool: Tool) -> "ToolSlots":
        return cls(Limiter(tool.concurrency, tool.rate))


class ToolRunner:
    def __init__(self, tool: Tool, slots: ToolSlots) -> None:
        self.tool = tool
        self.service: ToolService | None = None
        self._limiter, self._abandoned = slots.limiter, slots.abandoned

    async def run(self, arguments: dict[str, Any], budget: float | None, caller: Caller) -> Result:
        """Run one call. `budget` is the episode's time limit for any call."""
        tool, sessions = self.tool, caller.sessions
        given = min((limit for limit in (tool.timeout, budget) if limit is not None), default=None)
        seconds = given or DEFAULT_SECONDS
        function = tool.bind(arguments, caller.env)
        if isinstance(tool, ServerTool):
            return await self._call_server(tool, function.keywords, seconds, caller)
        await self._take_slot()
        thread = None
        call: Awaitable[Any]
        try:
            if self.service is not None:
                if tool.name not in sessions:
                    sessions[tool.name] = self.service.new_session()
                # A service keeps to the budget itself, since only it can tell work from a wait in its queue.
                return await self._within(tool.timeout, sessions[tool.name].call(function.keywords, given))
            if inspect.iscoroutinefunction(function):
                call = function()
            else:
                # Not a pool's thread, since a call must not spend its time in a queue.
                thread = start_thread(partial(contextvars.copy_context().run, function))
                call = asyncio.wrap_future(thread)
            value = await self._within(None if isinstance(tool, SelfTimedTool) else seconds, _value(call))
            return Result(self._as_text(value, caller), ok=True)
        except SystemExit as error:  # which would end the event loop
            raise RuntimeError(f"the tool {tool.name} called sys.exit({error.code!r})") from error
        finally:
            self._free_slot(thread)

    async def _call_server(
        self, tool: ServerTool, arguments: dict[str, Any], seconds: float | None, caller: Caller
    ) -> Result:
        if tool.new_session not in caller.servers:
            caller.servers[tool.new_session] = tool.new_session()
        session = caller.servers[tool.new_session]
        async with self._limiter:
            await session.start()
            return await self._within(seconds, session.call(tool.own_name, arguments))

    def _as_text(self, value: Any, caller: Caller) -> str:
        try:
            return result_text(value)
        except Unreadable as what:
            owner = "" if caller.env is None else f"{type(caller.env).__name__}: "
            raise InputError(f"{owner}tool {self.tool.name} returned {what}") from None

    async def _within(self, seconds: float | None, call: Awaitable[T]) -> T:
        if seconds is None:
            return await call
        try:
            async with Deadline(seconds):
                return await call
        except Overdue as overdue:
            if overdue.starved:
                raise Unavailable(f"the event loop was too blocked to run {self.tool.name}") from None
            fault = Unavailable if self.tool.remote else ToolError
            raise fault(f"{self.tool.name} timed out after {seconds:g} s") from None

    async def _take_slot(self) -> None:
        if self.tool.concurrency is None or inspect.iscoroutinefunction(self.tool.function):
            await self._limiter.acquire()
            return
        # One wait throughout, so that the call keeps its place in the queue.
        acquiring = asyncio.ensure_future(self._limiter.acquire())
        try:
            while not acquiring.done():
                self._check_not_stuck()
                await asyncio.wait([acquiring], timeout=STUCK_SECONDS / 10)
        except BaseException:
            if not acquiring.cancel() and not acquiring.cancelled():
                self._limiter.release()
            raise

    def _check_not_stuck(self) -> None:
        held = len(self._abandoned)
        if held == self.tool.concurrency and time.monotonic() - max(self._abandoned.values()) > STUCK_SECONDS:
            raise Unavailable(f"all {held} slots of {self.tool.name} are held by calls that never returned")

    def _free_slot(self, thread: Future[Any] | None) -> None:
        """A thread cannot be stopped, so it keeps its slot until it returns."""
        if thread is None or thread.done() or self.tool.concurrency is None:
            self._limiter.release()
            return
        loop, self._abandoned[thread] = asyncio.get_running_loop(), time.monotonic()

        def release() -> None:
            del self._abandoned[thread]
            self._limiter.release()

        def on_return(_: Future[Any]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(release)

        thread.add_done_callback(on_return)


async def _value(call: Awaitable[Any]) -> Any:
    """A plain function may return a coroutine, as a lambda around one does."""
    value = await call
    return await value if inspect.isawaitable(value) else value
