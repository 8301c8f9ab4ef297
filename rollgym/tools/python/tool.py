"""The Python tool, for any environment."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from rollgym.core.text import last_block
from rollgym.tools.python.guards import parse_names
from rollgym.tools.python.interpreter import Interpreter
from rollgym.tools.python.records import Caps
from rollgym.tools.python.sandbox import Sandbox
from rollgym.tools.tool import Result, Tool, ToolService


def python_tool(
    *,
    state: bool = False,
    seconds: float = 6.0,
    memory_mb: int = 1024,
    unguarded: str | Iterable[str] = (),
    packages: str | Iterable[str] = (),
    name: str = "python",
) -> Tool:
    """Make a tool that runs the model's Python in the sandbox.

    With `state`, variables and files last through an episode. `seconds` is the time limit for each call,
    which the engine's `tool_seconds` can lower. `memory_mb` is the address space that a program may use,
    beyond that of the interpreter when it starts.

    `unguarded` names the sandbox's guards that the machine may lack. `packages` names installed packages
    that the code may use besides the common ones, such as NumPy and SymPy. `name` is the tool's name, and
    so its tag.
    """
    caps, waived = Caps(seconds=seconds, memory_mb=memory_mb), parse_names(unguarded)
    named = packages if isinstance(packages, str) else tuple(packages)
    memory = "Variables are kept between calls." if state else "Each call starts afresh."
    description = f"Runs Python and shows what it prints. {memory}"
    return Tool(_signature, name, description, service=partial(_serve, caps, state, waived, named))


def _signature(code: str) -> str:
    raise TypeError("the Python tool runs only in an environment that lists it in `tools`")


@asynccontextmanager
async def _serve(
    caps: Caps, state: bool, waived: set[str], packages: str | Iterable[str]
) -> AsyncIterator[ToolService]:
    if state:
        from rollgym.net import raise_file_limit

        raise_file_limit()  # each episode keeps two descriptors
    async with Sandbox(waived, packages=packages) as sandbox:
        yield ToolService(lambda: _PythonSession(Interpreter(sandbox, caps, state)))


class _PythonSession:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._in_order = asyncio.Lock()

    async def call(self, arguments: dict[str, Any], seconds: float | None) -> Result:
        interpreter, code = self._interpreter, arguments["code"]
        if code.lstrip().startswith("```"):
            code = last_block(code) or code
        if seconds and seconds < interpreter.caps.seconds:
            interpreter.caps = replace(interpreter.caps, seconds=seconds)
        async with self._in_order:
            outcome = await interpreter.execute(code)
            return Result(interpreter.describe(outcome), outcome.status == "ok")

    @property
    def holds_state(self) -> bool:
        return self._interpreter.holds_state

    def close(self) -> None:
        self._interpreter.close()
