"""The interface between rollgym and whatever runs containers."""

import math
import re
import shlex
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager, nullcontext
from os import PathLike
from pathlib import Path
from typing import ClassVar, NamedTuple

from msgspec import Struct

from rollgym.concurrency.deadlines import Deadline, Overdue
from rollgym.errors import InputError, Refused, ToolError, Unavailable

#: The most that one command may print, and so the most that is copied out of a container.
MOST_BYTES = 256 << 20
#: How apt, pip, uv, npm, curl, wget, git, Python and the engines say that a download failed.
FAILED_DOWNLOAD = re.compile(
    r"Could not resolve|Temporary failure (?:resolving|in name resolution)|unable to resolve host"
    r"|Failed to (?:fetch|download|establish a new connection)|Network is unreachable|EAI_AGAIN|ENOTFOUND"
    r"|No matching distribution|Name or service not known|no such host|dial tcp|toomanyrequests"
    r"|curl: \((?:6|7|22|28|35|56|60)\)|urlopen error",
    re.IGNORECASE,
)
_IMAGE = re.compile(r"\w[\w.-]*(:\d+(?=/))?(/\w[\w.-]*)*(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?", re.ASCII)
_BOOT, _PIDS = "/proc/sys/kernel/random/boot_id", "/proc/self/ns/pid"
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class ContainerBroken(ToolError):
    """What ran in a container has made it unusable. That is the model's doing, so its episode is graded."""


class ContainerLost(Unavailable):
    """A container has gone, and its engine cannot tell whether what ran in it was the cause."""


class ContainerSpec(Struct, frozen=True, kw_only=True):
    """What a container is made from, and what it may use. Give either `image` or `build`."""

    #: The name of an image. It needs bash. Its entrypoint is started in the background, and has up to 10 s
    #: to get ready. `/run` and `/var/log` are volumes.
    image: str | None = None
    #: A folder with a Dockerfile, which is built once for each content of the folder.
    build: str | PathLike[str] | None = None
    #: The time to build or fetch the image.
    build_seconds: float = 600.0
    #: Where commands start. By default, the image's own folder.
    workdir: str | None = None
    #: Environment variables. The container has none of this machine's.
    env: dict[str, str] = {}
    #: For each path in the container, a file or folder of this machine to show there read-only.
    mounts: dict[str, str] = {}
    #: Whether it has the engine's usual network.
    network: bool = False
    #: How many CPUs it may use.
    cpus: float = 1.0
    #: How much memory it may use.
    memory_mb: int = 2048
    #: The largest file that it may write. The sum of its files is not limited.
    storage_mb: int = 10240
    #: How many processes it may have, counting their threads.
    processes: int = 1024

    def __post_init__(self) -> None:
        if (self.image is None) == (self.build is None):
            raise InputError("a container needs either an `image` or a folder to `build`")
        # An engine would also take a flag, or a path on the host.
        if self.image is not None and not _IMAGE.fullmatch(self.image):
            raise InputError(f"{self.image!r:.80} is not the name of an image")
        for name in ("build_seconds", "cpus", "memory_mb", "storage_mb", "processes"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"a container's {name} must be positive, not {getattr(self, name)}")
        for path in (self.workdir or "/", *self.mounts):
            if not path.startswith("/"):
                raise InputError(f"a path in a container starts with /, unlike {path!r:.80}")
        for inside, host in self.mounts.items():
            if ":" in f"{inside}{host}" or not Path(host).exists():
                raise InputError(
                    f"cannot mount {host} at {inside}: it must exist, and neither may hold a colon"
                )
        check_variables(self.env)

    def in_workdir(self, command: str) -> str:
        """The command, after one that enters the `workdir`. It still runs if that has been removed."""
        return f"cd {shlex.quote(self.workdir)} 2>/dev/null; {command}" if self.workdir else command


def check_variables(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        if not _VARIABLE.fullmatch(name) or "\0" in value:
            raise InputError(f"{name!r:.60} cannot be set as an environment variable")


class CommandResult(NamedTuple):
    #: None if the command ran out of time.
    status: int | None
    #: Standard output and standard error together.
    output: bytes

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class Pipe(ABC):
    """The input and output of a command that is running in a container."""

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def read(self) -> bytes:
        """The next output. Empty once the command has ended."""

    @abstractmethod
    async def aclose(self) -> None: ...


class Container(ABC):
    """A running container, which has its own files and its own process ids. Write `execute` and `stop`."""

    @abstractmethod
    async def execute(self, command: str, user: str | None, stdin: bytes) -> tuple[int, bytes]:
        """Run `bash -c command`, and return its exit status and all that it printed.

        It runs in the spec's `workdir` with its `env`, as `user` or else as the image's own.
        Raise `Unavailable` if the container or its service has gone.
        """

    @abstractmethod
    async def stop(self) -> None:
        """Remove the container, and all that it wrote. It may be called twice."""

    async def run(
        self, command: str, *, user: str | None = None, stdin: bytes | str = b"", seconds: float = 600.0
    ) -> CommandResult:
        """Run a command in a new bash, and give it up after `seconds`.

        The result has the exit `status`, which is None if the time ran out. It has all that the command
        printed, which may be up to 256 MB, as the bytes `output` and as `text`.
        """
        data = stdin.encode() if isinstance(stdin, str) else stdin
        try:
            async with Deadline(seconds):
                return CommandResult(*await self.execute(command, user, data))
        except Overdue as overdue:
            if overdue.starved:
                raise Unavailable("the event loop was too blocked to wait for a container") from None
            return CommandResult(None, b"")

    async def attach(self, command: str, user: str | None) -> Pipe | None:
        """Start a command and keep its pipes open. With None, each command of a shell needs an `execute`."""
        return None

    async def clone(self, *, network: bool, sees_processes: bool) -> "Container | None":
        """Start a container with a copy of this one's files, which this one's processes cannot change.

        The two share /run and /var/log, and also a network if `network` is as in this one. If the clone
        `sees_processes` of this one, these must be unable to trace those of its root, or reach their files.
        None if the engine cannot make such a container.
        """
        return None


class ContainerEngine(ABC):
    """Starts containers. Write `start`; everything else has a default."""

    #: Whether each container is known to have process ids of its own. Otherwise that is checked.
    has_own_pids: ClassVar[bool] = False

    @abstractmethod
    async def start(self, spec: ContainerSpec) -> Container:
        """Build or fetch the image, and start a container that idles.

        Raise `Refused` for a spec that this engine cannot honour.
        """

    async def open(self) -> None:  # noqa: B027
        """Check that the engine works, before any episode. Raise `InputError` if it does not."""

    async def aclose(self) -> None:  # noqa: B027
        """Free what `open` took."""

    async def prepare(self, spec: ContainerSpec) -> None:  # noqa: B027
        """Build or fetch the image. An episode's time limits do not run meanwhile."""

    def room_for(self, spec: ContainerSpec) -> AbstractAsyncContextManager[object]:
        """Wait until such a container fits, and keep its place. By default there is always room."""
        return nullcontext()


async def start_checked(engine: ContainerEngine, spec: ContainerSpec) -> Container:
    """Start a container, and make its `workdir`."""
    container = await engine.start(spec)
    try:
        # Commands that end a container's processes would end the user's own, if the two shared process ids.
        if not engine.has_own_pids and await _shares_our_pids(container):
            raise Refused(f"{type(engine).__name__} gives a container no process ids of its own")
        if spec.workdir:
            await container.run(f"mkdir -p {shlex.quote(spec.workdir)}", user="root")
    except BaseException:
        await container.stop()
        raise
    return container


async def _shares_our_pids(container: Container) -> bool:
    """Whether it has the same kernel as this process, and the same namespace of process ids."""
    theirs = (await container.run(f"cat {_BOOT}; readlink {_PIDS}", user="root")).text.split()
    return Path(_BOOT).exists() and theirs == [Path(_BOOT).read_text().strip(), str(Path(_PIDS).readlink())]
