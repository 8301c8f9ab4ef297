"""Tools that a server provides, which are known only once it is up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rollgym.tools.arguments import Arguments, UncheckedArguments
from rollgym.tools.limiter import Limiter
from rollgym.tools.tool import Result, Tool


class ServerSession(Protocol):
    """One episode's use of a server, which all of that server's tools share."""

    async def start(self) -> None:
        """Wait until calls can be made. This does not count towards a call's time limit."""

    async def call(self, name: str, arguments: dict[str, Any]) -> Result: ...

    @property
    def holds_state(self) -> bool: ...

    async def aclose(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ServerTool(Tool):
    #: What the server calls it, which need not be a valid tag.
    own_name: str
    #: These two are the same for all the tools of a server.
    new_session: Callable[[], ServerSession]
    limiter: Limiter

    def _read_arguments(self) -> Arguments:
        return UncheckedArguments(self.parameters or {})


class ToolServer(ABC):
    """An entry of `tools` that stands for several. It holds no resource, so it can be pickled."""

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Sequence[ServerTool]]:
        """Reach the server, for as long as a pool is open."""

    @property
    @abstractmethod
    def files(self) -> list[Path]:
        """The user's source files that the server runs, for a run's fingerprint."""


ToolEntry = Tool | ToolServer
