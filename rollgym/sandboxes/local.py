"""podman and Docker, through their command line."""

import asyncio
import logging
import os
import resource
import sys
from collections.abc import Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rollgym.core.seeds import short_digest
from rollgym.errors import InputError, Refused, Unavailable
from rollgym.sandboxes.container import (
    Container,
    ContainerBroken,
    ContainerEngine,
    ContainerLost,
    ContainerSpec,
    Pipe,
)
from rollgym.sandboxes.images import RACE_TRIES, STORAGE_RACE, Image, Images
from rollgym.sandboxes.leases import Lease, Leases, Size
from rollgym.sandboxes.process import Finished, Process, run_process

log = logging.getLogger(__name__)

PROGRAMS = ("podman", "docker")
#: The share of the machine's memory that containers may claim. The rest is for the model and the trainer.
_MEMORY_SHARE = 0.75
#: An episode mostly waits for its model, so this many containers share a CPU.
_CONTAINERS_PER_CPU = 16
_ENGINE_SECONDS = 300.0
_PREFIX = "rollgym-"
_KILLED = 137
#: Where servers keep their sockets and their logs.
_SHARED_WITH_CLONES = ("/run", "/var/log")
# podman lowers its own limit on processes to the kernel's pid_max, which is at least this.
_ULIMITS = {"nofile": (resource.RLIMIT_NOFILE, 1 << 20), "nproc": (resource.RLIMIT_NPROC, 32768)}

# Nothing in a container can signal a first process that has no handlers, so no command can end the
# container. With SIGCHLD ignored, orphans leave no zombies to fill the cap on processes.
_FIRST_PROCESS = '[ $# = 0 ] || "$@" &>/dev/null & trap "" CHLD; exec sleep infinity'
_READY = "/dev/shm/.ready"
_AFTER_ENTRYPOINT = ("sh", "-c", f": > {_READY}; exec sleep infinity")
# An entrypoint need not run its arguments.
_AWAIT_ENTRYPOINT = f"until rm {_READY} 2>/dev/null || ((SECONDS > 10)); do sleep 0.05; done"


class Machine(NamedTuple):
    """What an engine says of itself."""

    identity: str
    memory_mb: int
    cpus: int
    #: The limits that it would accept and not enforce.
    unenforced: list[str]


class LocalEngine(ContainerEngine):
    """`build_args` are further flags for each build. `max_containers` replaces the estimate of what fits."""

    has_own_pids = True

    def __init__(
        self, program: str, build_args: Sequence[str] = (), max_containers: int | None = None
    ) -> None:
        self.program, self._build_args, self._max_containers = program, build_args, max_containers
        self.is_podman = program == "podman"
        self._live: set[LocalContainer] = set()
        self._chores: set[asyncio.Task[Any]] = set()

    async def open(self) -> None:
        machine = self._machine = await self._ask_about_machine()
        if machine.unenforced:
            raise InputError(
                f"{self.program} cannot limit {' or '.join(machine.unenforced)} here. Without root, it needs "
                "cgroups v2, with the cpu, memory and pids controllers delegated to your user"
            )
        self._leases = Leases(short_digest(machine.identity.encode()))
        build = [self.program, "build", "--force-rm", *(self._defaults if self.is_podman else ())]
        self._images = Images(self.program, build, self._build_args, self._leases, machine.cpus)
        if left := list(self._leases.abandoned(_PREFIX)):
            log.info("removing %d container%s that a killed run left", len(left), "s" * (len(left) > 1))
            await asyncio.gather(*(self.remove(lease, snapshot=True) for lease in left))

    async def aclose(self) -> None:
        await self._images.aclose()
        await asyncio.gather(
            *(each.stop() for each in list(self._live)), *self._chores, return_exceptions=True
        )

    async def prepare(self, spec: ContainerSpec) -> None:
        machine = self._machine
        if spec.cpus > machine.cpus or spec.memory_mb > machine.memory_mb:
            raise Refused(
                f"a container with {spec.cpus:g} CPUs and {spec.memory_mb} MB does not fit this machine's "
                f"{machine.cpus} and {machine.memory_mb} MB; set `cpus` or `memory_mb` lower"
            )
        await self._images.get(spec)

    def room_for(self, spec: ContainerSpec) -> AbstractAsyncContextManager[None]:
        memory_mb, cpus = self._machine.memory_mb, self._machine.cpus
        most = Size(int(memory_mb * _MEMORY_SHARE), cpus * 1000 * _CONTAINERS_PER_CPU, sys.maxsize)
        if self._max_containers:
            most = Size(sys.maxsize, sys.maxsize, self._max_containers)
        return self._leases.room(Size(int(spec.memory_mb), int(spec.cpus * 1000)), most)

    async def start(self, spec: ContainerSpec) -> Container:
        image = await self._images.get(spec)
        container = self.new_container(replace(spec, workdir=spec.workdir or image.workdir))
        flags = [
            "--hostname=sandbox",
            *(f"--volume={folder}" for folder in _SHARED_WITH_CLONES),
            *([] if spec.network else ["--network=none"]),
        ]
        flags += [f"--volume={Path(host).absolute()}:{inside}:ro" for inside, host in spec.mounts.items()]
        await container.launch(container.start_from(image, flags))
        return container

    def new_container(
        self, spec: ContainerSpec, original: "LocalContainer | None" = None
    ) -> "LocalContainer":
        container = LocalContainer(self, self._leases.take(_PREFIX + os.urandom(8).hex()), spec, original)
        self._live.add(container)
        return container

    def run_flags(self, spec: ContainerSpec) -> list[str]:
        return [
            *self._defaults,
            *(["--pid=private"] if self.is_podman else []),
            "--pull=never",
            "--stop-timeout=0",
            f"--cpus={spec.cpus:g}",
            f"--memory={spec.memory_mb}m",
            f"--memory-swap={spec.memory_mb}m",
            f"--pids-limit={spec.processes}",
            f"--ulimit=fsize={spec.storage_mb << 20}:{spec.storage_mb << 20}",
            "--ulimit=core=0:0",
            "--log-driver=none",
            "--no-healthcheck",
            "--label=rollgym",
        ]

    def uncancelled(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Work that must finish even if its episode is cancelled. `aclose` waits for it."""
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    async def call(self, *arguments: str) -> Finished:
        try:
            async with asyncio.timeout(_ENGINE_SECONDS):
                for _ in range(RACE_TRIES):
                    done = await run_process([self.program, *arguments])
                    if not (done.status and STORAGE_RACE.search(done.complaint)):
                        break
                return done
        except TimeoutError:
            raise Unavailable(f"{self.program} {arguments[0]} took over {_ENGINE_SECONDS:g} s") from None

    async def remove(self, lease: Lease, *, snapshot: bool) -> None:
        """The lease outlasts a failure, so that the next start tries again."""
        name = lease.path.name
        with suppress(Unavailable):
            # A container cannot go before its clone, which may be on its way out too.
            for pause in (0, 1, 3, 10):
                await asyncio.sleep(pause)
                removed = await self.call("rm", "--force", "--volumes", name)
                if not removed.status or "no such container" in removed.complaint.lower():
                    if snapshot:
                        await self.call("rmi", f"localhost/{name}")
                    lease.release()
                    return
        log.warning("%s did not remove the container %s; the next start will try again", self.program, name)
        lease.abandon()

    def forget(self, container: "LocalContainer") -> None:
        self._live.discard(container)

    @property
    def _defaults(self) -> list[str]:
        """podman's own would pass on the host's proxy passwords, and may be above the host's hard limits."""
        flags = ["--http-proxy=false"] if self.is_podman else []
        for name, (kind, most) in _ULIMITS.items():
            hard = resource.getrlimit(kind)[1]
            limit = most if hard == resource.RLIM_INFINITY else min(hard, most)
            flags.append(f"--ulimit={name}={limit}:{limit}")
        return flags

    async def _ask_about_machine(self) -> Machine:
        try:
            answer = await self.call("info", "--format", "{{json .}}")
            info = msgspec.json.decode(answer.output) if not answer.status else {}
        except (Unavailable, msgspec.DecodeError) as error:
            raise InputError(f"{self.program} does not work here: {error}") from None
        if host := info.get("host"):  # which may be podman under the name docker
            self.is_podman, controllers = True, host.get("cgroupControllers") or ()
            unenforced = [name for name in ("cpu", "memory", "pids") if name not in controllers]
            return Machine(info["store"]["graphRoot"], host["memTotal"] >> 20, host["cpus"], unenforced)
        if not info.get("MemTotal"):
            raise InputError(
                f"{self.program} does not work here: {answer.complaint or info.get('ServerErrors')}"
            )
        keys = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit", "pids": "PidsLimit"}
        unenforced = [name for name, key in keys.items() if not info.get(key)]
        return Machine(
            f"{info['Name']} {info['DockerRootDir']}", info["MemTotal"] >> 20, info["NCPU"], unenforced
        )


class LocalContainer(Container):
    """A clone has an `original`."""

    def __init__(
        self, engine: LocalEngine, lease: Lease, spec: ContainerSpec, original: "LocalContainer | None"
    ) -> None:
        self._engine, self._lease, self._spec, self._original = engine, lease, spec, original
        self.name = lease.path.name
        self._launching: asyncio.Task[Any] | None = None
        self._removing: asyncio.Task[Any] | None = None

    async def launch(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work of starting. If that fails or is cancelled, the container is removed once it ends."""
        self._launching = self._engine.uncancelled(work)
        try:
            await asyncio.shield(self._launching)
        except BaseException:
            await self.stop()
            raise

    async def start_from(self, image: Image, flags: Sequence[str]) -> None:
        spec, engine = self._spec, self._engine
        flags = [*engine.run_flags(spec), *flags, f"--name={self.name}", "--entrypoint=bash"]
        # Any user of the host can read a command line. But a file of variables cannot hold a line break.
        pairs = [f"{name}={value}" for name, value in spec.env.items()]
        flags += [f"--env={pair}" for pair in pairs if not pair.isprintable()]
        self._lease.path.write_text("\n".join(pair for pair in pairs if pair.isprintable()))
        first = [*image.entrypoint, *_AFTER_ENTRYPOINT] if image.entrypoint else []
        command = [image.name, "-c", _FIRST_PROCESS, "init", *first]
        started = await engine.call("run", "--detach", f"--env-file={self._lease.path}", *flags, *command)
        if "executable file" in started.complaint:
            raise Refused(f"the image {image.name} has no bash")
        if started.status:
            raise Unavailable(f"{engine.program} could not start {image.name}: {started.complaint}")
        if image.entrypoint:
            await self.run(_AWAIT_ENTRYPOINT, user="root")

    async def execute(self, command: str, user: str | None, stdin: bytes) -> tuple[int, bytes]:
        # The dot tells a command that failed from one that the engine could not start.
        arguments = self._exec(f"printf .; exec 2>&1; {command}", user)
        for pause in (0.2, 1.0, 0.0):
            done = await run_process(arguments, stdin)
            began = done.output.startswith(b".")
            if not began or done.status >= 125 or (done.status and done.complaint):
                await asyncio.sleep(pause)  # An engine takes a moment to notice that a container has died.
                await self._raise_if_gone()
            if began:
                return done.status, done.output[1:]
        raise ContainerBroken(
            f"no command can start in the container: {done.complaint or done.output[:200]!r}"
        )

    async def attach(self, command: str, user: str | None) -> Pipe:
        return await Process.start(self._exec(command, user))

    async def stop(self) -> None:
        self._removing = self._removing or self._engine.uncancelled(self._remove())
        await asyncio.shield(self._removing)

    async def clone(self, *, network: bool, sees_processes: bool) -> Container | None:
        clone = self._engine.new_container(replace(self._spec, network=network), self)
        flags = [f"--volumes-from={self.name}"]
        flags += [f"--uts=container:{self.name}"] if self._engine.is_podman else []
        if network == self._spec.network:
            flags.append(f"--network=container:{self.name}")
        elif not network:
            flags.append("--network=none")
        if sees_processes:
            # No process can trace, or reach the files of, one that has a capability which it lacks itself.
            flags += [f"--pid=container:{self.name}", "--cap-add=WAKE_ALARM"]
        try:
            await clone.launch(clone.copy(self.name, flags))
        except (Unavailable, Refused, ContainerBroken) as error:
            await self._raise_if_gone()
            log.warning("could not copy a container: %s", error)
            return None
        return clone

    async def copy(self, name: str, flags: Sequence[str]) -> None:
        snapshot = Image(f"localhost/{self.name}")
        if (committed := await self._engine.call("commit", "--pause=true", name, snapshot.name)).status:
            raise Unavailable(committed.complaint)
        await self.start_from(snapshot, flags)

    def _exec(self, command: str, user: str | None) -> list[str]:
        # An engine starts nothing in a folder that has been removed.
        flags = ["--workdir=/", *([f"--user={user}"] if user else [])]
        command = self._spec.in_workdir(command)
        return [self._engine.program, "exec", "--interactive", *flags, self.name, "bash", "-c", command]

    async def _remove(self) -> None:
        if self._launching:
            await asyncio.gather(self._launching, return_exceptions=True)
        await self._engine.remove(self._lease, snapshot=self._original is not None)
        self._engine.forget(self)

    async def _raise_if_gone(self) -> None:
        """A container can end from within only by running out of memory, or by tracing its first process."""
        found = await self._engine.call("container", "inspect", "--format", "{{json .State}}", self.name)
        if found.status:
            raise Unavailable(f"the container has gone: {found.complaint}")
        state = msgspec.json.decode(found.output)
        if state["Status"] == "running":
            return
        if self._original:
            await self._original._raise_if_gone()  # noqa: SLF001
            raise ContainerBroken("a process that was left running has ended the tests' container")
        if state["OOMKilled"]:
            raise ContainerBroken("the container ran out of memory, and has stopped")
        # podman does not always notice when memory was the cause.
        if state["ExitCode"] == _KILLED:
            raise ContainerLost("the container was killed")
        if state["ExitCode"] in (0, 255, -1):
            raise Unavailable(f"the container was stopped from outside; it is {state['Status']}")
        raise ContainerBroken(f"the container's first process ended with status {state['ExitCode']}")
