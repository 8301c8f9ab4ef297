"""One episode's use of a toolbox: the tools that it offers, and the sessions that it has opened."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from typing import Any

from msgspec.structs import replace

from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.core.records import Call, MarkedText, Markup, Observation, spans_of
from rollgym.errors import InputError
from rollgym.tools.call_formats import TAGS, CallFormat
from rollgym.tools.runner import Caller
from rollgym.tools.tool import BoundTool, Result, Tool, ToolEntry
from rollgym.tools.toolbox import Toolbox
from rollgym.tools.workspace import EpisodeContainers

#: The names of the tools that an episode chose, and for each whether the pool lists it.
SavedTools = dict[str, bool]


class _Announcement(str):
    """The span of an observation that describes new tools."""


class EpisodeTools:
    """The environment's `tools` starts as the pool's, and an episode may change it."""

    def __init__(self, toolbox: Toolbox, env: Any, call_format: CallFormat) -> None:
        self._toolbox, self._attributes, self.format = toolbox, vars(env), call_format
        # As the class wrote it, so that `self.tools += [...]` works on a list.
        self._container = list if isinstance(env.tools, list) else tuple
        if toolbox.tools:
            self._attributes.setdefault("tools", self._container(toolbox.tools))
        self._at_first = self.offered
        self._caller = Caller()
        self._described: tuple[Tool, ...] | None = None
        #: The names of the tools that the model has been told of.
        self._known: set[str] = set()
        #: How many calls have been answered, with a result or with an error.
        self.calls = 0
        #: The names of the tools that are running.
        self.running: list[str] = []
        self.containers = EpisodeContainers(toolbox.engine)

    @property
    def offered(self) -> tuple[Tool, ...]:
        """The tools that may be called now."""
        chosen = self._attributes.get("tools", self._toolbox.tools)
        if chosen is self._toolbox.tools or self._is_something_else(chosen):
            return self._toolbox.tools
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise InputError(f"{self._toolbox.owner}: self.tools must be a list or a tuple of tools")
        if isinstance(chosen, Iterator):  # which can be read only once
            chosen = self._attributes["tools"] = tuple(chosen)
        # A tool may come twice, as when the model repeats the call that unlocks it.
        entries = (entry.tool if isinstance(entry, BoundTool) else entry for entry in chosen)
        return self._toolbox.expand({id(entry): entry for entry in entries}.values())

    @property
    def withheld(self) -> tuple[Tool, ...]:
        """The class's tools that this episode does not offer."""
        if (chosen := self.offered) is self._toolbox.tools:
            return ()
        offered = {tool.name for tool in chosen}
        return tuple(tool for tool in self._toolbox.tools if tool.name not in offered)

    @property
    def listed(self) -> bool:
        """Whether the environment's class lists any tool."""
        return bool(self._toolbox.tools)

    def time_with(self, stopwatch: Stopwatch) -> None:
        self._caller.stopwatch = self.containers.stopwatch = stopwatch

    def runs_in(self, task: object) -> bool:
        return task in self._caller.tasks

    async def run(self, calls: Sequence[Call], timeout: float | None, env: object) -> list[Result]:
        self.calls += len(calls)
        self.running, self._caller.env = [call.name for call in calls], env
        try:
            return await self._toolbox.run(calls, timeout, self._caller, self.offered)
        finally:
            self.running, self._caller.tasks = [], []

    def for_prompt(self) -> tuple[Tool, ...]:
        """`offered`, remembered so that a choice that comes after the prompt is written can be refused."""
        self._described = self.offered
        return self._described

    def check_described(self) -> None:
        # A chat template describes the tools only once `areset` has returned.
        if self.format is TAGS and self._described is not None and self._described != self.offered:
            raise InputError(
                f"{self._toolbox.owner}.areset sets self.tools after the prompt has described the tools; "
                "set it before calling super().areset"
            )

    def gained(self) -> list[Tool]:
        """The tools that are offered for the first time since this was last asked."""
        gained = [tool for tool in self.offered if tool.name not in self._known]
        self._known.update(tool.name for tool in gained)
        return gained

    def announced_in(self, observation: Observation) -> Observation:
        """The observation, telling of any tools that the episode has just gained."""
        gained = self.gained()
        # An environment that reads its own tags also describes them itself.
        if not gained or observation.end or (self.format is TAGS and self._described is None):
            return observation
        stops = dict.fromkeys((*observation.turn.stop, *self.format.stops(gained)))
        observation = replace(observation, turn=replace(observation.turn, stop=tuple(stops)))
        if observation.restart:
            gained = [
                tool for tool in gained if self.format is TAGS and f"<{tool.name}>" not in observation.text
            ]
        return _after(self.format.announce(gained), observation) if gained else observation

    @property
    def holds_state(self) -> bool:
        served = any(session.holds_state for session in self._caller.servers.values())
        return (
            served
            or bool(self.containers.workspace)
            or any(session.holds_state for session in self._caller.sessions.values())
        )

    @property
    def restorable(self) -> bool:
        """Whether `restore` alone puts the attribute `tools` back."""
        if "tools" in self._attributes and self._is_something_else(self._attributes["tools"]):
            return False
        return all((self.save() or {}).values())

    def save(self) -> SavedTools | None:
        """The episode's choice of tools. None if the episode has made no choice."""
        if (offered := self.offered) == self._at_first:
            return None
        return {tool.name: self._toolbox.lists(tool) for tool in offered}

    def restore(self, saved: SavedTools | None) -> None:
        if saved is not None:
            listed = {tool.name: tool for tool in self._toolbox.tools}
            self._attributes["tools"] = [listed[name] for name in saved if saved[name] and name in listed]

    def check_restored(self, saved: SavedTools | None) -> None:
        if saved is not None and self.save() != saved:
            raise InputError(
                f"{self._toolbox.owner} offered {', '.join(saved) or 'no tools'} before its snapshot, and "
                "others after it; set self.tools in arestore as areset does"
            )

    async def aclose(self) -> None:
        """End the sessions, and forget the episode's choice, since the instance may play another."""
        caller, self._caller, self._described = self._caller, Caller(), None
        self._known = set()
        chosen = self._attributes.get("tools")
        if self.listed or (chosen and not self._is_something_else(chosen)):
            self._attributes["tools"] = self._container(self._at_first)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.containers.aclose)
            for server in caller.servers.values():
                stack.push_async_callback(server.aclose)
            for session in caller.sessions.values():
                stack.callback(session.close)

    def _is_something_else(self, value: object) -> bool:
        """An environment that lists no tools is free to use the name for things of its own."""
        if self.listed or isinstance(value, Iterator | ToolEntry):
            return False
        if not isinstance(value, list | tuple):
            return True
        return bool(value) and not any(isinstance(item, ToolEntry | BoundTool) for item in value)


def announcement_in(observation: Observation) -> str:
    """The words with which an observation describes new tools. Empty if it has none."""
    messages = observation.messages
    spans = spans_of(messages[0].content) if messages else observation.spans
    return next((span for span in spans if isinstance(span, _Announcement)), "")


def _after(note: str, observation: Observation) -> Observation:
    """The note stands first, since a limit cuts an observation's end, but inside any opening markup."""
    note = _Announcement(f"{note}\n\n")
    if messages := observation.messages:
        first = replace(messages[0], content=MarkedText.of((note, *spans_of(messages[0].content))))
        return replace(observation, content=(first, *messages[1:]))
    spans = observation.spans
    at = int(len(spans) > 1 and isinstance(spans[0], Markup))
    return replace(observation, content=(*spans[:at], note, *spans[at:]))
