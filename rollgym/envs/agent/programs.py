"""The programs that one episode runs as its agent: what they are given, and when they are stopped."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Protocol

from yarl import URL

from rollgym.concurrency.cancelling import cancel_all
from rollgym.core.secrets.hiding import hide
from rollgym.envs.agent.endpoint import Endpoint, Roles
from rollgym.errors import InputError, Refused, RollgymError
from rollgym.sandboxes.container import CommandResult, Container, ContainerBroken, check_variables
from rollgym.sandboxes.programs.program import ContainerProgram, HostProgram, Program
from rollgym.sandboxes.programs.relay import LOOPBACK, Relay

#: A program is stopped once it has asked the model nothing for this long. The model can cause that, so it
#: must come before the hour after which `solve` is taken for hung, and the episode fails.
IDLE_SECONDS = 1800.0
#: How long a program has to end by itself after a limit, or after it was killed.
GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.5

Command = str | Sequence[str | os.PathLike[str]]


class AgentsRequests(Protocol):
    """What an episode needs to know of the requests that its agent has made."""

    roles: Roles
    #: The first of the episode's limits that the agent ran into.
    limit: str | None
    #: Why the episode counts as truncated, although its trained roles could go on.
    cut_short: str | None
    #: Whether a program has the endpoint's key in its environment, where the model can find it.
    model_has_key: bool

    @property
    def has_asked(self) -> bool:
        """Whether the model has begun a trained turn."""

    @property
    def idle_seconds(self) -> float:
        """How long ago the last request was answered. It is 0 while one is waiting."""

    def gave_up(self, error: Exception) -> bool:
        """Whether the agent raised this because a limit reached it."""


class Programs:
    def __init__(self, requests: AgentsRequests, now: Callable[[], float]) -> None:
        self.requests, self._now = requests, now
        self._started: list[Program] = []
        self._endings: dict[Program, str] = {}
        self._errors = 0
        self._running: set[asyncio.Task[int | None]] = set()
        self._relays: dict[Container, asyncio.Task[Relay]] = {}

    @property
    def notes(self) -> dict[str, str]:
        notes = {}
        for number, program in enumerate(self._started, 1):
            text = f"{program.output.rstrip()}\n[{self._endings.get(program, 'stopped with its episode')}]"
            notes["program" if number == 1 else f"program_{number}"] = hide(text.lstrip("\n"))
        return notes

    @property
    def metrics(self) -> dict[str, float]:
        return {"program_errors": float(self._errors)} if self._started else {}

    @property
    def shell_pids(self) -> list[int]:
        """Those of the idle shells that started programs in a container."""
        return [pid for one in self._started if isinstance(one, ContainerProgram) for pid in one.shell.pids]

    async def run(
        self,
        command: Command,
        endpoint: Endpoint,
        env: Mapping[str, str],
        cwd: str | None,
        seconds: float,
        container: Container | None,
        user: str | None,
    ) -> CommandResult:
        arguments = ["bash", "-c", command] if isinstance(command, str) else list(map(str, command))
        variables = {**_variables_for(endpoint), **env}
        check_variables(variables)
        if not command or any("\0" in argument for argument in arguments):
            raise InputError(f"{command!r:.80} is no command")
        program: Program
        if container is None:
            program = HostProgram(arguments, variables, cwd)
        else:
            await self._relay_into(container, URL(endpoint.url))
            program = ContainerProgram(container, user, arguments, variables, cwd)
        self._started.append(program)
        self.requests.model_has_key = True
        watching = asyncio.create_task(self._watch(program, self._now() + seconds))
        self._running.add(watching)
        return CommandResult(await watching, program.output.encode())

    async def disconnect(self) -> None:
        """Stop the programs that still run, and cut the containers off from the endpoint."""
        relays, self._relays = list(self._relays.values()), {}
        await cancel_all([*self._running, *relays])
        for relay in relays:
            if not (relay.cancelled() or relay.exception()):
                await relay.result().aclose()

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for program in self._started:
                stack.push_async_callback(program.aclose)
            await self.disconnect()

    async def _relay_into(self, container: Container, url: URL) -> None:
        if url.host != LOOPBACK or url.port is None:
            raise InputError("a program in a container reaches its endpoint by a relay; leave `host` unset")
        if container not in self._relays:
            self._relays[container] = asyncio.create_task(Relay.open(container, url.port))
        try:
            await asyncio.shield(self._relays[container])
        except ContainerBroken as error:
            if self.requests.has_asked:
                raise
            raise Refused(str(error)) from None

    async def _watch(self, program: Program, ends_at: float) -> int | None:
        """The program's exit status, or None if it had to be stopped."""
        running, requests, started = asyncio.create_task(program.run()), self.requests, self._now()
        limit_at = math.inf
        try:
            while not (await asyncio.wait([running], timeout=_POLL_SECONDS))[0]:
                now = self._now()
                if requests.limit:
                    limit_at = min(limit_at, now)
                is_idle = min(requests.idle_seconds, now - started) > IDLE_SECONDS
                if is_idle or now > min(ends_at, limit_at + GRACE_SECONDS):
                    self._endings[program] = f"stopped after {now - started:.0f} s"
                    if requests.has_asked:  # or else the program is at fault, and the episode fails
                        requests.cut_short = requests.cut_short or "deadline"
                    await program.kill()
                    await asyncio.wait([running], timeout=GRACE_SECONDS)
                    return None
            status = running.result()
            self._endings[program], self._errors = f"exit status {status}", self._errors + bool(status)
            return status
        except asyncio.CancelledError:
            with suppress(RollgymError):  # the container has gone, and the program with it
                await program.kill()
            raise
        finally:
            await cancel_all([running])


def _variables_for(endpoint: Endpoint) -> dict[str, str]:
    """Under the names that OpenAI's and Anthropic's clients and LiteLLM read."""
    return {
        "OPENAI_BASE_URL": endpoint.url,
        "OPENAI_API_BASE": endpoint.url,
        "OPENAI_API_KEY": endpoint.key,
        "OPENAI_MODEL": endpoint.model,
        "ANTHROPIC_BASE_URL": endpoint.url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": endpoint.key,
        "ANTHROPIC_MODEL": endpoint.model,
        "no_proxy": URL(endpoint.url).host or "",
    }
