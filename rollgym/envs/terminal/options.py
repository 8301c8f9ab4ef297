"""The options of the `terminal` environment."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from rollgym.errors import InputError


class TerminalOptions(Struct, frozen=True):
    """The options of the `terminal` environment."""

    engine: str | None = None
    network: Literal["task", "none"] | None = None
    reward: str | None = None
    grade_in_place: bool = False
    variables: str | tuple[str, ...] = ()
    mounts: dict[str, str] = {}
    cpus: Annotated[float, Meta(gt=0)] | None = None
    memory_mb: Annotated[int, Meta(ge=16)] | None = None
    max_containers: Annotated[int, Meta(ge=1)] | None = None
    build_args: tuple[str, ...] = ()
    engine_options: dict[str, Any] = {}
    skip_unsupported: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.variables, str):
            force_setattr(self, "variables", tuple(self.variables.replace(",", " ").split()))


class TerminalAgentOptions(TerminalOptions, frozen=True):
    """The options of the `terminal-agent` environment."""

    command: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine not in (None, "podman", "docker") and ":" not in str(self.engine):
            raise InputError(f"a program in a container needs podman or docker, and not {self.engine}")
