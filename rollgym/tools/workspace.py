"""An episode's container, and the tools `shell` and `edit` that work in it."""

import math
import re
import shlex
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.errors import InputError, Refused, ToolError
from rollgym.sandboxes.container import (
    Container,
    ContainerBroken,
    ContainerEngine,
    ContainerLost,
    ContainerSpec,
    start_checked,
)
from rollgym.sandboxes.shell import Shell
from rollgym.tools.tool import SelfTimedTool, Tool

#: A command's time limit, where the episode sets none for its tools.
COMMAND_SECONDS = 180.0
_MOST_EDITED_BYTES = 4 << 20
_LONGEST_PATH = 4096
_ENDINGS = {
    "done": "[exit status {status}]",
    "exited": "[the shell exited with status {status}; a new one has its folder and variables]",
    "killed": "[the shell was killed; a new one has its folder and variables]",
}


class Workspace:
    """Where an episode's tools work, as `user`."""

    def __init__(self, container: Container, user: str | None, now: Callable[[], float]) -> None:
        self.container, self.user, self._now = container, user, now
        self.shell = Shell(container, user)
        self._ends_at = math.inf
        #: Why the container can no longer be used, once it cannot.
        self.broken: str | None = None
        self._calls: list[Callable[[Workspace], Awaitable[str]]] = []

    @property
    def seconds_left(self) -> float:
        return self._ends_at - self._now()

    def end_after(self, seconds: float) -> None:
        """Limit the model's time from now on. No command runs beyond it."""
        self._ends_at = self._now() + seconds

    async def command(self, command: str, seconds: float | None) -> str:
        seconds = self._allow(seconds)
        started = time.monotonic()
        try:
            with self._noting_breakage():
                outcome, status, text = await self.shell.run(command, seconds)
        finally:
            # A command that a lost container cut short need not be awaited to its end again.
            enough = min(seconds, 2 * (time.monotonic() - started) + 5)
            self._calls.append(lambda other: other.command(command, enough))
        text += "\n" * bool(text and not text.endswith("\n"))
        if outcome == "timeout":
            raise ToolError(f"the command was stopped after {round(seconds, 1):g} s\n{text}".rstrip())
        return text + _ENDINGS[outcome].format(status=status)

    async def edit(self, path: str, old: str, new: str, seconds: float | None) -> str:
        if not (path.isprintable() and 0 < len(path) <= _LONGEST_PATH):
            raise ToolError(f"{path!r:.80} is not a path")
        self._calls.append(lambda other: other.edit(path, old, new, seconds))
        name = f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
        content = new.encode(errors="replace")
        if old:
            before = await self._on_file(f"head -c {_MOST_EDITED_BYTES + 1} < {name}", b"", seconds)
            content = _replaced(before, old.encode(errors="replace"), content, path)
        await self._on_file(f'mkdir -p -- "$(dirname -- {name})" && cat > {name}', content, seconds)
        return f"{'Edited' if old else 'Wrote'} {path}."

    async def repeat_in(self, container: Container) -> None:
        """Make the episode's calls again in another container. Raises `ContainerLost` if they end it."""
        other = Workspace(container, self.user, self._now)
        try:
            for call in self._calls:
                with suppress(ToolError):
                    await call(other)
                if other.broken:
                    raise ContainerLost(other.broken)
        finally:
            await other.shell.aclose()

    async def _on_file(self, command: str, stdin: bytes, seconds: float | None) -> bytes:
        script, seconds = f"{self.shell.enter_folder}; {command}", self._allow(seconds)
        with self._noting_breakage():
            done = await self.container.run(script, user=self.user, stdin=stdin, seconds=seconds)
        if done.status is None:
            raise ToolError(f"the edit was stopped after {round(seconds, 1):g} s")
        if done.status:
            raise ToolError(re.sub(r"(?m)^bash: line \d+: ", "", done.text[-500:].strip()))
        return done.output

    def _allow(self, seconds: float | None) -> float:
        if self.seconds_left <= 0:
            raise ToolError("the time for this task is up")
        return min(seconds or COMMAND_SECONDS, self.seconds_left)

    @contextmanager
    def _noting_breakage(self) -> Iterator[None]:
        try:
            yield
        except ContainerBroken as error:
            self.broken = str(error)
            raise


class EpisodeContainers:
    """The containers that an episode has started. The first is its workspace, and has its room."""

    def __init__(self, engine_named: Callable[[str | None], Awaitable[ContainerEngine]]) -> None:
        self._engine_named, self._stack = engine_named, AsyncExitStack()
        self.workspace: Workspace | None = None
        self._has_room = False
        self.stopwatch = Stopwatch()
        #: Whether the episode is in `apart_from_time_limits`, and for how long it has been.
        self.waiting, self.seconds_waited = False, 0.0

    async def start(
        self, spec: ContainerSpec, user: str | None, engine: ContainerEngine | str | None
    ) -> Container:
        if not isinstance(engine, ContainerEngine):
            engine = await self._engine_named(engine)
        await self.make_room(engine, spec)
        container = await start_checked(engine, spec)
        self._stack.push_async_callback(container.stop)
        name = (user or "0").partition(":")[0]
        if not name.isdecimal() and (await container.run(f"id -- {shlex.quote(name)}", user="root")).status:
            raise Refused(f"the container has no user {name!r}; add one in its image, as with useradd")
        if self.workspace is None:
            self.workspace = Workspace(container, user, self.stopwatch.now)
            self._stack.push_async_callback(self.workspace.shell.aclose)
        return container

    async def make_room(self, engine: ContainerEngine, *specs: ContainerSpec) -> None:
        """For the largest of the specs. Only once, or episodes could wait for each other."""
        with self.apart_from_time_limits(), self.stopwatch.during("containers"):
            for spec in specs:
                await engine.prepare(spec)
            if not self._has_room:
                largest = max(specs, key=lambda spec: spec.memory_mb)
                await self._stack.enter_async_context(engine.room_for(largest))
                self._has_room = True

    @contextmanager
    def apart_from_time_limits(self) -> Iterator[None]:
        """For work that has limits of its own, and whose length is not the model's doing."""
        self.waiting, started = True, time.monotonic()
        try:
            yield
        finally:
            self.waiting = False
            self.seconds_waited += time.monotonic() - started

    async def aclose(self) -> None:
        self.workspace, self._has_room, self.seconds_waited = None, False, 0.0
        await self._stack.aclose()


def _replaced(content: bytes, old: bytes, new: bytes, path: str) -> bytes:
    if len(content) > _MOST_EDITED_BYTES:
        raise ToolError(f"{path} is over {_MOST_EDITED_BYTES >> 20} MB; change it with the shell")
    # A model cannot see a file's line ends.
    if old not in content and b"\r\n" in content:
        old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
    if (count := content.count(old)) != 1:
        raise ToolError(f"`old` must occur once in {path}, and occurs {count} times")
    return content.replace(old, new)


def _workspace_of(env: Any) -> Workspace:
    workspace: Workspace | None = env.rollgym_binding.tools.containers.workspace
    if workspace is None:
        raise InputError(
            f"{type(env).__name__} lists a tool that works in a container, but has started none; "
            "call `await self.start_container(ContainerSpec(...))` in areset"
        )
    return workspace


async def _shell(self: Any, command: str) -> str:
    return await _workspace_of(self).command(command, self.limits.tool_seconds)


async def _edit(self: Any, path: str, new: str, old: str = "") -> str:
    return await _workspace_of(self).edit(path, old, new, self.limits.tool_seconds)


shell: Tool[..., Any] = SelfTimedTool(
    _shell,
    "shell",
    "Runs a bash command and shows its output. The folder, variables and background jobs are kept between "
    "calls. A command gets no input.",
    ordered=True,
)
edit: Tool[..., Any] = SelfTimedTool(
    _edit,
    "edit",
    "Replaces the text `old`, which must occur once in the file, with `new`. Without `old`, writes `new` as "
    "the whole file.",
    ordered=True,
)
