"""The tests' side of a function test: it runs the asserts, and reaches the solution only by messages."""

import builtins
import marshal
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from . import collecting, nodes, plain, wire

_REAL_BUILTINS = frozenset(vars(builtins))
_HELPERS = ("ListNode", "TreeNode", "list_node", "tree_node", "is_same_list", "is_same_tree")


class _Link:
    def __init__(self) -> None:
        self._replies = open(wire.CHANNEL, "rb")  # noqa: SIM115
        self._requests = open(wire.CHANNEL, "wb", closefd=False)  # noqa: SIM115
        self.calls = 0

    def look_up(self, name: str) -> Any:
        return self.ask("call", Handle(self, 0), name)

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        request = plain.encode([operation, list(arguments), keywords], _number_of)
        try:
            self._requests.write(request + b"\n")
            self._requests.flush()
            ending, value, more = plain.decode(self._replies.readline(), lambda n: Handle(self, int(n)))
            if ending == "returned":
                for ours, theirs in zip((*arguments[1:], *keywords.values()), more, strict=False):
                    _update(ours, theirs)
                return value
            error = _exception(value, str(more))
        except Exception:
            # Not an exception, which a test that expects one would take for a pass.
            os._exit(wire.SOLUTION_LOST)
        raise error


class Handle:
    """An object that lives in the solution's process. It equals nothing but itself."""

    def __init__(self, link: _Link, number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        self._link.calls += 1
        return self._link.ask("call", self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._link.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("set", self, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._link.ask("iterate", self)))

    def __bool__(self) -> bool:
        return self._link.ask("truth", self) is True

    def __len__(self) -> int:
        return int(self._link.ask("length", self))

    def __str__(self) -> str:
        return str(self._link.ask("text", self))


class _Fallback(dict[str, Any]):
    """For tests that do not say which names are the solution's. It cannot replace builtins or modules."""

    link: _Link

    def __missing__(self, name: str) -> Any:
        if name == "inf":
            return float("inf")
        if isinstance(vars(builtins).get(name), ModuleType):
            return import_module(name)
        try:
            return self.link.look_up(name)
        except NameError:
            return vars(builtins)[name]


def main(tests: str, names: tuple[str, ...], setup: str | bytes, compiled: str | bytes) -> NoReturn:
    link = _Link()
    scope: dict[str, Any] = {"__name__": "__main__", **{name: getattr(nodes, name) for name in _HELPERS}}
    if not names:
        fallback = scope["__builtins__"] = _Fallback({name: vars(builtins)[name] for name in _REAL_BUILTINS})
        fallback.link = link
    solution = sys.modules["solution"] = ModuleType("solution")
    vars(solution)["__getattr__"] = _importer(link)
    try:
        exec(_code(setup), scope)
        scope |= {name: link.look_up(name) for name in names}
        collecting.disarm_runners(tests)
        exec(_code(compiled), scope)
        collecting.run_all(scope, tests)
        assert link.calls, "the tests never called the solution"
    except BaseException as error:
        _fail(error, tests)
    os._exit(wire.PASSED)


def _code(given: str | bytes) -> Any:
    """Source comes only if it does not compile, so that the error is reported as any other."""
    return marshal.loads(given) if isinstance(given, bytes) else given


def _importer(link: _Link) -> Any:
    def attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return link.look_up(name)

    return attribute


def _fail(error: BaseException, tests: str) -> NoReturn:
    frames, line = error.__traceback__, ""
    while frames:
        if frames.tb_frame.f_code.co_filename == collecting.FILE:
            line = "".join(tests.split("\n")[frames.tb_lineno - 1 :][:1]).strip()
        frames = frames.tb_next
    os.write(2, f"{line[:1000]}\n{type(error).__name__}: {str(error)[:1000]}".encode(errors="replace"))
    if isinstance(error, MemoryError):
        os._exit(wire.OUT_OF_MEMORY)
    os._exit(wire.FAILED if isinstance(error, AssertionError) else wire.RAISED)


def _number_of(value: Any) -> int:
    if not isinstance(value, Handle):
        raise TypeError(f"a {type(value).__name__} cannot be passed to the solution: it is not plain data")
    return int(value._number)


def _exception(name: str, message: str) -> Exception:
    """Never SystemExit or StopIteration, which would quietly end the tests or a loop in them."""
    kind = ValueError if name.startswith("Unicode") else vars(builtins).get(name)
    if isinstance(kind, type) and issubclass(kind, Exception) and not name.startswith("Stop"):
        return kind(message)
    return RuntimeError(f"{name}: {message}")


def _update(ours: Any, theirs: Any) -> None:
    if type(ours) is not type(theirs):
        return
    if isinstance(ours, list):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)
    elif isinstance(ours, nodes.ListNode | nodes.TreeNode):
        vars(ours).update(vars(theirs))
