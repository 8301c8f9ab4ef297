"""What goes into the sandbox, and what comes out."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from rollgym.errors import InputError

Status = Literal["ok", "wrong", "error", "compile", "memory", "timeout", "output", "scratch"]


class Caps(Struct, frozen=True, kw_only=True):
    """What one execution may use. `seconds` counts CPU time and sleep, but no waiting for a busy CPU."""

    seconds: float = 6.0
    memory_mb: int = 1024
    #: For stdout, stderr and each scratch file.
    output_bytes: int = 16 << 20
    threads: int = 64
    files: int = 128
    scratch_bytes: int = 64 << 20

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            ceiling = 2**40 if name.endswith("bytes") else 2**24
            if not 0 < value < ceiling:
                raise InputError(f"the sandbox's {name} must be above 0 and below {ceiling}, not {value}")


@dataclass
class Program:
    """Compiled by its first execution, inside the sandbox, since compiling can hang or crash."""

    source: str
    bytecode: bytes | None = None


class Outcome(Struct, frozen=True):
    status: Status
    stdout: bytes = b""
    stderr: bytes = b""
    #: From `call`, the value returned, as JSON. From `check`, why the tests failed.
    result: bytes = b""
