"""Reads and joins Python source without running it."""

import ast
import re
import warnings
from types import CodeType

from rollgym.errors import InputError

_FUTURE = re.compile(r"^from __future__ import (?:\([\w\s,]*\)|.*)", re.M)
_SOLUTION = re.compile(r"^class Solution\b", re.M)
_METHOD = re.compile(r"^[ \t]+def ([^\W_]\w*)\( *self\b", re.M)
_FUNCTION = re.compile(r"^def ([^\W_]\w*)", re.M)


def parse(source: str) -> ast.Module | None:
    """For a row's source only: the policy's is never parsed outside the sandbox."""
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
        raise InputError(f"the checker does not compile: {error}") from None
    if "check" not in names:
        raise InputError("the checker must be Python source that defines check(input, expected, output)")
    return str(source)


def _compile(source: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(source, "source", "exec", dont_inherit=True)
