"""Turns the usual slips in a new environment into one line that names the class and the cure."""

import ast
import inspect
import math
import textwrap
from collections.abc import Awaitable, Iterable, Iterator
from functools import lru_cache
from numbers import Real
from typing import Any, TypeVar

import gymnasium

from rollgym.core.records import Observation
from rollgym.errors import InputError
from rollgym.tools.tool import Tool

T = TypeVar("T")
_COROUTINES = ("areset", "astep", "agrade", "aend", "arestore", "same_answer")
_PLAIN_CALLS = {"bool", "float", "int", "max", "min", "round", "sum", "Observation", "Reward"}
_PLAIN_EXPRESSIONS = ast.Constant | ast.Compare | ast.BinOp | ast.UnaryOp | ast.JoinedStr


@lru_cache(64)
def check_class(kind: type[Any]) -> None:
    """Refuse, before any episode, what can be seen in the class itself."""
    graded_by_us = _is_ours(kind.agrade) and hasattr(kind, "grade")
    for method in (*_COROUTINES, "grade") if graded_by_us else _COROUTINES:
        if _cannot_be_awaited(getattr(kind, method)):
            raise _not_async(kind, method)
    _check_connect(kind)
    if inspect.iscoroutinefunction(kind.depends_on):
        raise InputError(f"{kind.__name__}.depends_on is not awaited, so write it with a plain `def`")
    forfeit = kind.forfeit_reward
    if forfeit is not None and not (isinstance(forfeit, Real) and math.isfinite(forfeit)):
        raise InputError(f"{kind.__name__}.forfeit_reward must be a finite number, not {forfeit!r:.60}")
    if _is_ours(kind.tools_for) and not isinstance(kind.tools, Iterable):
        raise InputError(
            f"{kind.__name__}.tools must be a list; write tools = [...], and for one task's tools "
            "set self.tools in areset"
        )
    _check_tool_methods(kind)
    if getattr(kind, "grades_state", False) and any(map(_is_built_in, kind.__mro__)):
        raise InputError(
            f"{kind.__name__} sets grades_state, but a built-in grades answers; subclass ToolEnv"
        )
    for hook in ("answer_in", "answer_as_written") if any(map(_is_built_in, kind.__mro__)) else ():
        if not _is_ours(getattr(kind, hook)):
            raise InputError(
                f"{kind.__name__} overrides {hook}, but a built-in reads its own answers; subclass ToolEnv"
            )


def uses_own_tools(kind: type) -> bool:
    """Whether a user's class mentions `self.tools`, as it must to offer a tool that it does not list."""
    return "tools" in _members_used(kind)


def has_tools(kind: Any) -> bool:
    """Whether a class lists tools, or has a `tools_for` that may."""
    return bool(kind.tools) or not _is_ours(kind.tools_for)


@lru_cache(64)
def texts_in(kind: type) -> frozenset[str]:
    """The single words that stand in quotes in the user's own methods of a class."""
    members = (getattr(member, "fget", member) for _, member in inspect.getmembers_static(kind))
    wrapped = (member.function if isinstance(member, Tool) else member for member in members)
    methods = [*_own_methods(kind), *(inspect.unwrap(each) for each in wrapped if inspect.isfunction(each))]
    codes = (method.__code__ for method in methods if not _is_ours(method))
    return frozenset(text for code in codes for text in _constants_in(code) if len(text.split()) == 1)


def has_own_snapshot(env: Any) -> bool:
    """Whether the user wrote the environment's `snapshot`."""
    return not _is_ours(type(env).snapshot)


def keeps_own_state(env: object) -> bool:
    """Whether an instance has attributes that none of the library's classes declares."""
    return not vars(env).keys() <= _declared_attributes(type(env))  # type: ignore[arg-type]


@lru_cache(64)
def _declared_attributes(kind: type) -> set[str]:
    bases = [base for base in kind.__mro__ if _is_ours(base) or base is gymnasium.Env]
    return {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}


def awaitable(env: object, method: str, returned: Awaitable[T]) -> Awaitable[T]:
    """What a method of the environment returned, if it can be awaited."""
    if not inspect.isawaitable(returned):
        raise _not_async(type(env), method)
    return returned


def check_observation(env: object, method: str, returned: object) -> None:
    if not isinstance(returned, Observation):
        ending = ", or None to end the episode" if method == "astep" else ""
        raise InputError(
            f"{type(env).__name__}.{method} returned {returned!r:.60}; return Observation(text){ending}"
        )


def _not_async(kind: type, method: str) -> InputError:
    return InputError(f"{kind.__name__}.{method} must be a coroutine; write `async def {method}`")


def _cannot_be_awaited(method: Any) -> bool:
    """A plain method may return an awaitable, so one whose result is unclear is judged once it has run."""
    if inspect.iscoroutinefunction(method) or hasattr(method, "__wrapped__"):
        return False
    match _parse(method):
        case ast.FunctionDef(decorator_list=[]) as function:
            results = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
            return bool(results) and all(map(_is_plain, results))
    return False


def _is_plain(result: ast.expr | None) -> bool:
    match result:
        case ast.IfExp(body=first, orelse=second):
            return _is_plain(first) and _is_plain(second)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _PLAIN_CALLS
    return result is None or isinstance(result, _PLAIN_EXPRESSIONS)


def _check_connect(kind: type[Any]) -> None:
    on_instances = inspect.isfunction(inspect.getattr_static(kind, "connect"))
    takes_two = on_instances and len(inspect.signature(kind.connect).parameters) > 1
    if takes_two or inspect.isasyncgenfunction(kind.connect) or inspect.iscoroutinefunction(kind.connect):
        raise InputError(
            f"{kind.__name__}.connect must yield its resources, under @classmethod and @asynccontextmanager"
        )


def _check_tool_methods(kind: type[Any]) -> None:
    """A base class's list counts too, since a subclass may leave tools out on purpose."""
    lists = [vars(base).get("tools") for base in kind.__mro__]
    listed = [tool for tools in lists if isinstance(tools, list | tuple) for tool in tools]
    functions = [tool.function for tool in listed if isinstance(tool, Tool)]
    for name, member in inspect.getmembers_static(kind):
        if name == "tools" or not isinstance(member, Tool) or member.function in functions:
            continue
        if _is_ours(kind.tools_for) and name not in _members_used(kind):
            raise InputError(
                f"{kind.__name__}.{name} is a @tool that `tools` leaves out, so the model could never "
                f"call it; add {name} to `tools`, which must stand below it"
            )


def _members_used(kind: type) -> set[str]:
    """The class's own members that its methods mention, as `areset` would to offer a tool."""
    methods = _own_methods(kind)
    owners = {"type", "super", "__class__", *(base.__name__ for base in kind.__mro__)}
    used: set[str] = set()
    for method in methods:
        names, source = set(_names_in(method.__code__)), _parse(method)
        # Without the source, or with a look-up by name, any mention may be of a member.
        if source is None or names & {"getattr", "attrgetter", "vars", "__dict__"}:
            return {name for each in methods for name in _names_in(each.__code__)}
        selves = owners.union(method.__code__.co_varnames[:1])
        for node in ast.walk(source):
            if isinstance(node, ast.Attribute) and _last_name(node.value) in selves:
                used.add(node.attr)
        used.update(name for name in names if isinstance(method.__globals__.get(name), Tool))
    return used


def _own_methods(kind: type) -> list[Any]:
    inherited = {parent for base in kind.__mro__ if _is_ours(base) for parent in base.__mro__}
    written = [base for base in kind.__mro__ if base not in inherited]
    members = (getattr(member, "__func__", member) for base in written for member in vars(base).values())
    return [inspect.unwrap(each) for each in members if inspect.isfunction(each) and not _is_ours(each)]


def _last_name(expression: ast.expr) -> str | None:
    match expression:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Call(func=ast.Name(id=name)):
            return name
    return None


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    yield from _constants_in(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _constants_in(code: Any) -> Iterator[str]:
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _constants_in(constant)
        elif isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from (item for item in constant if isinstance(item, str))


def _is_built_in(kind: type) -> bool:
    """Whether it is one of the built-ins that grade an answer."""
    grades_answers = hasattr(kind, "grade") and not getattr(kind, "grades_state", False)
    return _is_ours(kind) and grades_answers and not inspect.isabstract(kind)


def _is_ours(part: Any) -> bool:
    return str(getattr(part, "__module__", "")).startswith("rollgym.")


def _parse(function: Any) -> ast.stmt | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # it has no file, or is no statement of its own
        return None
