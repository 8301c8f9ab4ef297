"""The tests' side of a function test: it runs the asserts, and reaches the solution only by messages."""

import builtins
import os
import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from .. import wire
from . import running, values
from .link import Link
from .proxies import ProxyClass

_REAL_BUILTINS = frozenset(vars(builtins))
_ON_ATTRIBUTES = ("get", "set", "delete")
_OF_FUNCTIONS = ("__name__", "__qualname__", "__doc__")
_GIVING_RESULTS = ("__call__", "get", "__getitem__", "__len__")


class _Solution(Link):
    """The solution, as the tests see it. Whatever comes from it may be forged."""

    guarded = True

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False
        #: What it last gave the tests. Empty if that was an exception.
        self.last_result: list[Any] = []

    def look_up(self, name: str) -> Any:
        found = super().ask("look_up", name)
        if isinstance(found, ProxyClass) and name[0].isupper():
            self.built_by_tests.add(id(found))
        # After `f = Counter`, calls to `f` need no message.
        self.was_used |= type(found) is type
        return found

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.was_used = True
        if operation not in _GIVING_RESULTS:
            return super().ask(operation, *arguments, **keywords)
        self.last_result = []  # first, so that the message can release it
        result = super().ask(operation, *arguments, **keywords)
        self.last_result = [result]
        return result

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """The solution may use what the tests passed to it, but not as a way to reach anything else."""
        if not (self.codec.is_lent(arguments[0]) and _may(operation, *arguments)):
            refusal = AttributeError if operation in _ON_ATTRIBUTES else TypeError
            raise refusal(f"a solution cannot use this part of the tests' {type(arguments[0]).__name__}")
        return super().perform(operation, arguments, keywords)

    def screen(self, error: Any, operation: str) -> BaseException:
        """StopIteration comes only from iterators, since it would quietly end a loop in the tests."""
        kind = type(error)
        if issubclass(kind, StopIteration | StopAsyncIteration):
            allowed = operation == "__next__"
        else:
            allowed = issubclass(kind, Exception | SystemExit | KeyboardInterrupt)
        return error if allowed else RuntimeError(f"the solution raised {kind.__name__}")


def _may(operation: str, target: Any, name: Any = None, *_: Any) -> bool:
    kind = target if isinstance(target, type) else type(target)
    is_the_tests = kind.__module__ == "__main__"
    if operation not in _ON_ATTRIBUTES:
        return is_the_tests or kind is not target
    if type(name) is not str:
        return False
    if operation == "get":
        is_data = isinstance(target, tuple | int | str | BaseException)
        return name in _OF_FUNCTIONS or ((is_the_tests or is_data) and not name.startswith("__"))
    return is_the_tests and kind is not target and values.may_set(target, name)


class _Builtins(dict[str, Any]):
    """Supplies the names that the tests use and never define, where a row does not list the solution's."""

    def __init__(self, solution: _Solution, helpers: dict[str, str]) -> None:
        super().__init__({name: vars(builtins)[name] for name in _REAL_BUILTINS})
        self._solution, self._helpers = solution, helpers

    def __missing__(self, name: str) -> Any:
        if name not in self._helpers:
            return self._solution.look_up(name)
        module, _, attribute = self._helpers[name].partition(":")
        return getattr(import_module(module), attribute) if attribute else import_module(module)


def main(
    tests: str, names: tuple[str, ...], helpers: dict[str, str], setup: str | bytes, compiled: str | bytes
) -> NoReturn:
    """`helpers` has the `module` or `module:name` of each standard name that the tests forgot to import."""
    solution = _Solution()
    scope: dict[str, Any] = {"__name__": "__main__", "__file__": f"{os.getcwd()}/tests.py", **running.HELPERS}
    if not names:
        scope["__builtins__"] = _Builtins(solution, helpers)
    sys.modules["solution"] = _module_for(solution)
    try:
        exec(running.code(setup), scope)
        scope |= {name: solution.look_up(name) for name in names}
        running.run_file(compiled, tests, scope)
        assert solution.was_used, "the tests never called the solution"
    except BaseException as error:
        running.fail(error, tests, got=solution.last_result)
    os._exit(wire.PASSED)


def _module_for(solution: _Solution) -> ModuleType:
    def attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return solution.look_up(name)

    module = ModuleType("solution")
    vars(module)["__getattr__"] = attribute
    return module
