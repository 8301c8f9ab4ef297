"""Runs the tests that a file leaves for pytest or unittest to find. One that cannot be run raises."""

import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import product
from types import CoroutineType, FunctionType, GeneratorType
from typing import Any

FILE = "<tests>"


def disarm_runners(tests: str) -> None:
    """A file's own call to a runner would find no tests, and might exit."""
    for runner in ("pytest", "unittest"):
        if f"{runner}.main(" in tests:
            vars(import_module(runner))["main"] = lambda *_, **__: None


def run_all(scope: dict[str, Any], tests: str) -> None:
    for name, value in list(scope.items()):
        if isinstance(value, type):
            if value.__module__ == "__main__":
                _run_class(name, value)
        elif name.startswith("test") and _is_test(name, value, tests):
            for arguments in _parameters(value):
                _run(value, arguments)


def _is_test(name: str, value: Any, tests: str) -> bool:
    while hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    if not (isinstance(value, FunctionType) and value.__code__.co_filename == FILE):
        return False
    # One that takes arguments is a helper, if the file calls it.
    return not value.__code__.co_argcount or len(re.findall(rf"\b{name}\(", tests)) < 2


def _run_class(name: str, kind: Any) -> None:
    methods = [each for each in dir(kind) if each.startswith("test") and callable(getattr(kind, each))]
    if "unittest" in sys.modules and issubclass(kind, sys.modules["unittest"].TestCase):
        _run_unittest(kind, methods)
    elif name.startswith("Test"):
        _set_up(kind, "setup_class", kind)
        for method in methods:
            for arguments in _parameters(kind, getattr(kind, method)):
                test = getattr(instance := kind(), method)
                _set_up(instance, "setup_method", test)
                _run(test, arguments)
                _set_up(instance, "teardown_method", test)


def _run_unittest(kind: Any, methods: list[str]) -> None:
    """With unittest's own machinery, so that clean-ups undo patches, and raise the first failure."""
    unittest = sys.modules["unittest"]
    errors: list[BaseException] = []

    def note(_: Any, error: Any) -> None:
        if error:  # a subtest reports its success too
            errors.append(error[1])
            result.stop()

    def skip(test: Any, reason: str) -> None:
        # Only a decorator may skip a test. While it runs, the solution could be the cause.
        method = getattr(kind, test.id().rpartition(".")[2], None)
        if not any(getattr(each, "__unittest_skip__", False) for each in (kind, method)):
            errors.append(unittest.SkipTest(reason))

    result = unittest.TestResult()
    result.addError = result.addFailure = note
    result.addSubTest = lambda test, _, error: note(test, error)
    result.addSkip = skip
    unittest.TestSuite(map(kind, methods)).run(result)
    if errors:
        raise errors[0]
    assert result.wasSuccessful(), "a test that was expected to fail passed"


def _set_up(owner: Any, name: str, subject: Any) -> None:
    if hook := getattr(owner, name, None):
        hook(*[subject][: hook.__code__.co_argcount - hasattr(hook, "__self__")])


def _parameters(*marked: Any) -> Iterator[dict[str, Any]]:
    marks = [mark for each in marked for mark in getattr(each, "pytestmark", ())]
    tables = [list(_rows(*mark.args)) for mark in marks if mark.name == "parametrize"]
    for rows in product(*tables):
        yield {name: value for row in rows for name, value in row.items()}


def _rows(names: Any, rows: Any) -> Iterator[dict[str, Any]]:
    alone = isinstance(names, str) and "," not in names
    names = names.replace(",", " ").split() if isinstance(names, str) else names
    for row in rows:
        values = row.values if type(row).__name__ == "ParameterSet" else [row] if alone else row
        yield dict(zip(names, values, strict=True))


def _run(test: Callable[..., Any], arguments: dict[str, Any]) -> None:
    if isinstance(test(**arguments), CoroutineType | GeneratorType):
        raise TypeError(f"{test.__name__} is asynchronous or a generator, and cannot be run")
