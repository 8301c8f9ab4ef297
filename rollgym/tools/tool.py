"""Declares tools: a function, or a server that provides several."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, Protocol, Self, overload

from typing_extensions import ParamSpec, TypeVar

from rollgym.concurrency.limiter import Limiter
from rollgym.errors import InputError, ToolError
from rollgym.tools.arguments import (
    Arguments,
    BadArguments,
    SchemaArguments,
    UncheckedArguments,
    signature_arguments,
    split_docstring,
)

#: Tags with a meaning of their own, which a tool may be named only under native calls.
RESERVED_TAGS = {"think": "a thought", "answer": "the final answer", "result": "a tool's result"}
RESULT_TAGS = ("\n<result>", "</result>\n")
P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
AfterSelf = ParamSpec("AfterSelf")


class Result(NamedTuple):
    text: str
    ok: bool


class ToolSession(Protocol):
    """One episode's use of a tool that has a service. It keeps its work within `seconds` itself."""

    async def call(self, arguments: dict[str, Any], seconds: float | None) -> Result: ...

    @property
    def holds_state(self) -> bool: ...

    def close(self) -> None: ...


class ToolService(NamedTuple):
    """What a tool keeps open for all of a pool's episodes."""

    new_session: Callable[[], ToolSession]
    #: Gives a digest of the data behind the tool, for a resume to compare.
    identity: Callable[[], str | None] = lambda: None


@dataclass(frozen=True)
class Tool(Generic[P, R]):
    """A function that a model can call, with its name, description and limits. `@tool` makes one.

    It only declares the limits. Each open environment keeps its own count against them.
    """

    #: A coroutine function, or a plain one. That runs in a thread, which a timeout abandons but cannot stop.
    function: Callable[P, R]
    #: By default, the function's. `think`, `answer` and `result` can be names only under native calls.
    name: str
    #: What the model is told of the tool. By default, the function's docstring.
    description: str
    #: Seconds for a call, not counting a wait under `concurrency` or `rate`. `--max-tool-seconds` applies if
    #: it is shorter. With neither, a call has 600 seconds.
    timeout: float | None = None
    #: How many calls may run at once, over all of an engine's episodes. An abandoned thread counts until it
    #: returns. If such threads take up the whole limit for 30 seconds, the calls that wait are outages.
    concurrency: int | None = None
    #: How many calls may start each second, over all of an engine's episodes.
    rate: float | None = None
    #: Set it for a tool that calls a service. A timeout is then an outage, and not an error for the model.
    remote: bool = False
    #: Opened once for a pool. It then makes a session for each episode, and `function` is only the signature.
    service: Callable[[], AbstractAsyncContextManager[ToolService]] | None = None
    #: A turn that calls this tool runs all its calls one after another, in the order written.
    ordered: bool = False
    #: A JSON Schema that declares the arguments, in place of the function's annotations. The function gets
    #: them as keywords, and the schema's defaults are not filled in.
    parameters: dict[str, Any] | None = field(default=None, hash=False)
    _arguments: Arguments = field(init=False, repr=False, compare=False)
    _is_method: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not is_valid_name(self.name):
            raise InputError(f"{self.name!r} cannot be a tool's name; choose another with @tool(name=...)")
        check_limits(f"tool {self.name}", timeout=self.timeout, concurrency=self.concurrency, rate=self.rate)
        object.__setattr__(self, "_arguments", self._read_arguments())
        object.__setattr__(self, "_is_method", "self" in inspect.signature(self.function).parameters)

    def _read_arguments(self) -> Arguments:
        if self.parameters is None:
            return signature_arguments(self.function, self.name)
        return SchemaArguments(self.parameters, self.function, self.name)

    @overload
    def __get__(self, env: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[Any, AfterSelf], R]", env: object, owner: type
    ) -> "Tool[AfterSelf, R]": ...
    def __get__(self, env: object, owner: type) -> Any:
        return BoundTool.of(self, env) if env is not None and self._is_method else self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        return self._arguments.schema

    @property
    def text_argument(self) -> str | None:
        """The name of the argument, if the tool takes exactly one string."""
        return self._arguments.text_argument

    def bind(self, arguments: dict[str, Any], env: object = None) -> partial[Any]:
        """Check the model's arguments against the signature. A method gets `env` as its `self`."""
        try:
            keywords = self._arguments.check(arguments)
        except BadArguments as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None
        function: Callable[..., Any] = self.function
        return partial(function, env, **keywords) if self._is_method else partial(function, **keywords)


class BoundTool(partial[Any]):
    """What `self.method` gives for a tool. It is called as a method, and stands for the tool otherwise."""

    tool: Tool

    @classmethod
    def of(cls, tool: Tool[Any, Any], env: object) -> "BoundTool":
        bound = cls(tool.function, env)
        bound.tool = tool
        return bound

    def __getattr__(self, name: str) -> Any:
        if name == "tool" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tool, name)

    def __eq__(self, other: object) -> bool:
        return self.tool == (other.tool if isinstance(other, BoundTool) else other)

    def __hash__(self) -> int:
        return hash(self.tool)


@dataclass(frozen=True)
class SelfTimedTool(Tool):
    """It keeps to the episode's time limit itself, as it must to stop its work, or to wait in a queue."""


@dataclass(frozen=True)
class BuiltInTool(SelfTimedTool):
    """A built-in environment's own tool, whose wording under tags is fixed, since models are trained on it.

    The environment's prompt describes it. It gets a tag's body as it was written, or "" if the tag was never
    opened.
    """


class ToolDecorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: dict[str, Any] | None = None,
    timeout: float | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    remote: bool = False,
    ordered: bool = False,
) -> Tool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: dict[str, Any] | None = None,
    timeout: float | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    remote: bool = False,
    ordered: bool = False,
) -> ToolDecorator: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: dict[str, Any] | None = None,
    **limits: Any,
) -> Any:
    """Make a tool from a function's name, docstring and signature, or from a JSON Schema as `parameters`.

    It takes the keywords `name`, `description`, `parameters`, `timeout`, `concurrency`, `rate`, `remote` and
    `ordered`, which set those fields of the `Tool`.

    An argument with no annotation is a string. Its description comes from the docstring (in Google's,
    NumPy's or Sphinx's style), `Annotated` text, pydantic's `Field` or `msgspec.Meta`. The rules of the last
    two are checked too. A `msgspec.Struct` and pydantic cannot share one signature.

    The model reads returned text as it is, and anything else as JSON. Dataclasses, pydantic models and
    `sqlite3.Row`s become objects, but a row that repeats a column's name becomes a list. NumPy values become
    numbers and lists, and a value with no JSON form becomes its `str()`. It is a bug to return bytes, or an
    object whose `str()` holds a memory address, such as a cursor or a generator.
    """
    if function is None:
        return partial(tool, name=name, description=description, parameters=parameters, **limits)
    name = name or function.__name__
    if description is not None:
        return Tool(function, name, description, parameters=parameters, **limits)
    made = Tool(function, name, inspect.getdoc(function) or "", parameters=parameters, **limits)
    # The schema repeats the docstring's arguments, but no schema is shown for a tag that holds plain text.
    if parameters is not None or made.text_argument:
        return made
    return replace(made, description=split_docstring(function).rest)


def is_valid_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][\w.-]*", name))


def check_limits(owner: str, **limits: float | None) -> None:
    for limit, value in limits.items():
        if value is not None and not value > 0:
            raise InputError(f"{owner}: {limit} must be positive, not {value}")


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
    """A tool that a server provides, and that is known only once the server is up."""

    #: What the server calls it, which need not be a valid tag.
    own_name: str
    #: These two are the same for all the tools of a server.
    new_session: Callable[[], ServerSession]
    limiter: Limiter

    def _read_arguments(self) -> Arguments:
        return UncheckedArguments(self.parameters or {}, self.name)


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
