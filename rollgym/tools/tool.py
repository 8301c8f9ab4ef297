"""Declares a function as a tool."""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, get_type_hints, overload

import msgspec

from rollgym.errors import InputError, ToolError

RESULT_TAGS = ("\n<result>", "</result>\n")


class Result(NamedTuple):
    text: str
    ok: bool


class ToolSession(Protocol):
    """One episode's use of a tool that has a service. It keeps its work within `seconds` itself."""

    async def call(self, arguments: dict[str, Any], seconds: float | None) -> Result: ...

    @property
    def holds_state(self) -> bool: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Tool:
    """A declaration only: each open environment pool keeps its own limiters. Made by `@tool`."""

    function: Callable[..., Any]
    name: str
    description: str
    timeout: float | None = None
    concurrency: int | None = None
    rate: float | None = None
    remote: bool = False
    #: Opened once for a pool. It then makes a session for each episode, and `function` is only the signature.
    service: Callable[[], AbstractAsyncContextManager[Callable[[], ToolSession]]] | None = None
    _arguments: type[msgspec.Struct] = field(init=False, repr=False, compare=False)
    _is_method: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", self.name) or self.name in ("think", "answer", "result"):
            raise InputError(f"{self.name!r} cannot be a tool's tag; choose another with @tool(name=...)")
        for limit in ("timeout", "concurrency", "rate"):
            if (value := getattr(self, limit)) is not None and not value > 0:
                raise InputError(f"tool {self.name}: {limit} must be positive, not {value}")
        object.__setattr__(self, "_arguments", _arguments_type(self.function, self.name))
        object.__setattr__(self, "_is_method", "self" in inspect.signature(self.function).parameters)

    def __get__(self, env: object, owner: type) -> Any:
        return partial(self.function, env) if env is not None and self._is_method else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments."""
        definitions = msgspec.json.schema(self._arguments)["$defs"]
        schema = definitions.pop(self._arguments.__name__)
        ours = {key: schema[key] for key in ("type", "properties", "required")}
        return ours | ({"$defs": definitions} if definitions else {})

    @cached_property
    def text_argument(self) -> str | None:
        """The name of the argument, if the tool takes exactly one string."""
        fields = msgspec.structs.fields(self._arguments)
        return fields[0].name if len(fields) == 1 and fields[0].type is str else None

    def bind(self, arguments: dict[str, Any], env: object = None) -> partial[Any]:
        """Check the model's arguments against the signature. A method gets `env` as its `self`."""
        try:
            checked = msgspec.convert(arguments, self._arguments, strict=False)
        except msgspec.ValidationError as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None
        return partial(self.function, *[env] * self._is_method, **msgspec.structs.asdict(checked))


@dataclass(frozen=True)
class BuiltInTool(Tool):
    """A built-in environment's own tool, whose wording under tags is fixed, since models are trained on it.

    The environment's prompt describes it. It gets a tag's body as it was written, or "" if the tag was never
    opened. It keeps to the episode's time limit itself, so that a wait in a queue is not held against it.
    """

    #: The markup before and after a result.
    result_tags: tuple[str, str] = RESULT_TAGS


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    timeout: float | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    remote: bool = False,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, *, name: str | None = None, **limits: Any) -> Any:
    """Make a tool from a function's name, docstring and signature.

    `timeout` is in seconds, `concurrency` caps the calls in flight and `rate` the calls per second.
    A timeout is shown to the model, unless the tool is `remote`: then it is an outage.
    """
    if function is None:
        return partial(tool, name=name, **limits)
    return Tool(function, name or function.__name__, inspect.getdoc(function) or "", **limits)


def _arguments_type(function: Callable[..., Any], name: str) -> type[msgspec.Struct]:
    hints = get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for p in inspect.signature(function).parameters.values():
        if p.name == "self":
            continue
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise InputError(f"tool {name}: a model passes arguments by name, so `{p}` cannot be one")
        default = () if p.default is p.empty else (p.default,)
        fields.append((p.name, hints.get(p.name, str), *default))
    return msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)
