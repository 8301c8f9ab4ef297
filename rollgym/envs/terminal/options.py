"""The options of the `terminal` environment."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from rollgym.errors import InputError


class TerminalOptions(Struct, frozen=True):
    """The options of the `terminal` environment."""

    #: What runs the containers: `podman`, `docker`, a Harbor provider or `file.py:Class`. By default, podman
    #: if it works, and else Docker.
    engine: str | None = None
    #: `task` gives each task the network that it asks for, and `none` gives it none. While this is unset, a
    #: task that asks for the network is refused.
    network: Literal["task", "none"] | None = None
    #: The named reward to train on. By default, the one named `reward`, or else the mean of them all.
    reward: str | None = None
    #: Runs the tests beside the model's processes, and never in a clone. A process can then reach the reward.
    grade_in_place: bool = False
    #: The names of this machine's variables that a task may ask for with `${NAME}`, separated by commas.
    #: A task that asks for another is refused, unless it has a fallback, as in `${NAME:-fallback}`.
    variables: str | tuple[str, ...] = ()
    #: Files or folders to show read-only, by their path in the container, as in
    #: `--set 'mounts={"/data": "/srv/data"}'`.
    mounts: dict[str, str] = {}
    #: The limit on CPUs for every task, in place of its own.
    cpus: Annotated[float, Meta(gt=0)] | None = None
    #: The limit on memory for every task, in place of its own.
    memory_mb: Annotated[int, Meta(ge=16)] | None = None
    #: How many episodes may have a container at once. By default, as many as fit this machine.
    max_containers: Annotated[int, Meta(ge=1)] | None = None
    #: Further flags for `podman build` or `docker build`, as in `--set 'build_args=["--network", "host"]'`.
    build_args: tuple[str, ...] = ()
    #: Keywords for a Harbor provider, or for an engine of your own.
    engine_options: dict[str, Any] = {}
    #: Leaves out the tasks that need what rollgym cannot give, and names each. Otherwise they are refused.
    skip_unsupported: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.variables, str):
            force_setattr(self, "variables", tuple(self.variables.replace(",", " ").split()))


class TerminalAgentOptions(TerminalOptions, frozen=True):
    """The options of the `terminal-agent` environment. Its `engine` cannot be a Harbor provider's name."""

    #: The program to run, as a line for bash. It starts in the task's working folder, as the task's user,
    #: with the instruction in `$PROMPT`. It is required, unless a subclass overrides `work`.
    command: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine not in (None, "podman", "docker") and ":" not in str(self.engine):
            raise InputError(f"a program in a container needs podman or docker, and not {self.engine}")
