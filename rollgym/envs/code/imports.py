"""Finds what a task's own code imports that the sandbox lacks, so that no solution is blamed for it.

It goes by the source and not by a failure, which a solution could fake.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import lru_cache

from rollgym.envs.code import source
from rollgym.envs.code.suite import Suite
from rollgym.tools.python.packages import Packages, is_installed

#: The sandbox gives the model's program these names.
_THE_PROGRAM = ("solution", "__main__")
_IMPORTERS = ("import_module", "__import__", "importorskip")


def own_code(suite: Suite) -> Iterator[str]:
    yield from (suite.rules.prelude, suite.rules.fixture, suite.rules.checker or "")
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
    tree = source.parse(text)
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
