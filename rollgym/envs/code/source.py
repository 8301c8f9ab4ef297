"""Reads and joins Python source without running it."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType

from rollgym.envs.code.suite import Script, Suite
from rollgym.errors import InputError
from rollgym.tools.python.packages import Packages, is_installed

_FUTURE = re.compile(r"^from __future__ import (?:\([\w\s,]*\)|.*)", re.M)
_SOLUTION = re.compile(r"^class Solution\b", re.M)
_METHOD = re.compile(r"^[ \t]+def ([^\W_]\w*)\( *self\b", re.M)
_FUNCTION = re.compile(r"^def ([^\W_]\w*)", re.M)
#: The sandbox gives the model's program these names.
_THE_PROGRAM = ("solution", "__main__")
_IMPORTERS = ("import_module", "__import__", "importorskip")


def parse(source: str) -> ast.Module | None:
    """None if it is no Python. A grade parses the policy's source only in the sandbox."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def compiles(source: str) -> bool:
    """Stricter than `parse`: many of APPS's solutions have a `return` outside any function."""
    try:
        _compile(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def defined(source: str) -> list[str]:
    """The top-level functions and classes."""
    tree = parse(source)
    return [n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)] if tree else []


def entry_point(source: str) -> str | None:
    """The first public method of `Solution` that no other calls, or else the last function."""
    _, *classes = _SOLUTION.split(source)
    methods: list[str] = _METHOD.findall(classes[-1]) if classes else []
    helpers = set(re.findall(r"\bself\.(\w+)", source))
    ranked = sorted(methods, key=helpers.__contains__) or _FUNCTION.findall(source)[::-1]
    return ranked[0] if ranked else None


def after_prelude(prelude: str, code: str) -> str:
    """The two as one module, in which imports from `__future__` have to come first."""
    if not prelude:
        return code
    return "\n".join([*_FUTURE.findall(code), prelude.rstrip(), _FUTURE.sub("", code)])


def valid_checker(source: object) -> str:
    try:
        names = _compile(str(source)).co_names
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the checker does not compile as Python 3: {error}") from None
    if "check" not in names:
        raise InputError(
            "the checker must be Python source that defines check(input, expected, output). "
            "A script in open-r1's form goes in the column `generated_checker`"
        )
    return str(source)


def _compile(source: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(source, "source", "exec", dont_inherit=True)


def own_code(suite: Suite) -> Iterator[str]:
    """The task's own code, to find imports that the sandbox lacks, for which no solution is to blame.

    That goes by the source and not by a failure, which a solution could fake.
    """
    checker = suite.rules.checker
    yield from (suite.rules.prelude, suite.rules.fixture)
    yield checker.source if isinstance(checker, Script) else checker or ""
    if suite.rules.kind == "asserts":
        yield from (case.input.decode() for case in suite.cases if b"import" in case.input)


def missing_import(texts: Iterable[str], packages: Packages) -> str | None:
    """The first such module, and what to do about it."""
    for module, conditional in (found for text in texts if "import" in text for found in _imports(text)):
        if packages.has(module) or module in _THE_PROGRAM:
            continue
        if is_installed(module):
            return f"{module}, which the sandbox may not read; set the option packages={module}"
        if not conditional:
            return f"{module}, which is not installed; install it, and set the option packages={module}"
    return None


@lru_cache(256)
def _imports(text: str) -> list[tuple[str, bool]]:
    tree = parse(text)
    found = []
    waiting: list[tuple[ast.AST, bool]] = [(tree, False)] if tree else []
    while waiting:
        node, conditional = waiting.pop()
        found += [(name.partition(".")[0], conditional) for name in _imported_by(node)]
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Try) and node.handlers:
            # The code copes without these, and its fallback may never run.
            children = [child for child in children if child not in node.body]
        branches = conditional or isinstance(node, ast.If | ast.ExceptHandler)
        waiting += [(child, branches) for child in reversed(children)]
    return found


def _imported_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=names):
            return [each.name for each in names]
        case ast.ImportFrom(module=str(module), level=0):
            return [module]
        case ast.Call(
            func=ast.Name(id=name) | ast.Attribute(attr=name), args=[ast.Constant(str(module)), *_]
        ):
            return [module] if name in _IMPORTERS else []
    return []
