"""Decides whose each name is that a file of tests uses and never defines: the solution's, or a helper.

In `assert isclose(f(1), 2.0)`, the solution must not get to say what `isclose` means. But in
`assert gcd(4, 6) == 2`, `gcd` is the function under test. Only the tests are read, never the solution.
"""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from rollgym.tools.python.guest.asserts.running import HELPERS
from rollgym.tools.python.guest.preamble import predefined

# Beyond those that every program has, the names that tests are known to use without an import.
_ALSO_STANDARD = {
    "datetime": ("date", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "numpy": ("allclose", "array_equal", "array"),
    "pathlib": ("Path",),
    "pytest": ("approx", "raises"),
    "statistics": ("mean", "median", "stdev", "variance"),
}
_PACKAGES = {"np": "numpy", "numpy": "numpy", "pd": "pandas", "pytest": "pytest"}
# Tests wrap a result in these, so they are under test only where nothing else is.
_WRAPPERS = frozenset(
    {"isclose", "allclose", "array_equal", "approx", "raises", "eq", "fabs", "isnan", "isinf", "isfinite"}
    | {"Counter", "OrderedDict", "defaultdict", "deque", "deepcopy", "array", "Decimal", "Fraction"}
)
# Tasks often give these names to functions of their own, and tests seldom mean the standard ones.
_EVERYDAY = frozenset(
    {"add", "sub", "mul", "concat", "contains", "count", "index", "merge", "search", "split"}
)


class _Use(NamedTuple):
    """What an expression is made of: the standard functions that it calls, outermost first."""

    calls: tuple[str, ...] = ()
    #: Whether it uses anything that can only be the solution's.
    has_solution: bool = False


@lru_cache(256)
def helpers_of(tests: str, setup: str = "") -> dict[str, str]:
    """The `module` or `module:name` of each free name that is not the solution's."""
    tree = ast.Module([*_parse(setup).body, *_parse(tests).body], [])
    nodes = list(ast.walk(tree))
    defined = {*_bound(nodes), *vars(builtins), *HELPERS}
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - defined
    helpers = {name: _standard()[name] for name in free & _standard().keys()} | _modules(nodes, free)
    for name in [name for name, place in helpers.items() if place.startswith("typing:")]:
        if _is_called(name, nodes):
            del helpers[name]  # `Set()` cannot be the alias in `typing`
    theirs = (free - helpers.keys()) | set(_imported_from_solution(nodes))
    candidates = {name for name in helpers if ":" in helpers[name] or _is_called(name, nodes)}
    tested = _under_test(tree, candidates, theirs)
    # A name can be a variable in one function and free in another.
    shadowed = {name: _standard()[name] for name in _standard().keys() & defined - vars(builtins).keys()}
    return shadowed | {name: place for name, place in helpers.items() if name not in tested}


def solution_names(tests: str) -> list[str]:
    """The names that the tests take from the solution, and the methods that they call on its `Solution`."""
    helpers = helpers_of(tests)
    nodes = list(ast.walk(_parse(tests)))
    others = {*_bound(nodes), *vars(builtins), *HELPERS, *helpers}
    names = []
    for node in nodes:
        match node:
            case ast.Name(id=name) if name not in others:
                names.append(name)
            case ast.Attribute(
                value=ast.Call(func=ast.Name(id="Solution")) | ast.Name(id="solution"), attr=name
            ):
                names.append(name)
            case ast.ImportFrom(module="solution", names=imported):
                names += [each.name for each in imported if each.name != "*"]
    return list(dict.fromkeys(names))


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])  # such tests will not run


@cache
def _standard() -> dict[str, str]:
    places = {name: f"{home}:{name}" for home, names in _ALSO_STANDARD.items() for name in names}
    # `A` is one of the flags in `re`, but in a test it is a class.
    return {
        name: at for name, at in (places | predefined()).items() if not (len(name) == 1 and name.isupper())
    }


def _bound(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                yield name
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.alias(name=name, asname=alias):
                yield alias or name.partition(".")[0]


def _imported_from_solution(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.ImportFrom(module="solution", names=names):
                yield from (each.asname or each.name for each in names if each.name != "*")
            case ast.alias(name="solution", asname=alias):
                yield alias or "solution"


def _modules(nodes: list[ast.AST], free: set[str]) -> dict[str, str]:
    """The free names that are used as modules."""
    found = {}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="datetime"), attr=attribute) if "datetime" in free:
                if attribute in (*_ALSO_STANDARD["datetime"], "time"):
                    found["datetime"] = "datetime"
            case ast.Attribute(value=ast.Name(id=name)) if name in free:
                if name in _PACKAGES or name in sys.stdlib_module_names:
                    found[name] = _PACKAGES.get(name, name)
    return found


def _is_called(name: str, nodes: list[ast.AST]) -> bool:
    return any(isinstance(node, ast.Call) and _name_of(node.func) == name for node in nodes)


def _name_of(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _under_test(tree: ast.Module, candidates: set[str], theirs: set[str]) -> set[str]:
    """The standard names that a check calls for its result, with nothing of the solution's beside them."""
    variables = dict.fromkeys(theirs, _Use(has_solution=True))
    tested: set[str] = set()
    wrappers: set[str] = set()
    for node in _in_order(tree):
        for target, value in _assignments(node):
            use = _Use(has_solution=True) if value is None else _use(value, candidates, variables)
            for name in filter(None, map(_name_of, ast.walk(target))):
                if use != _Use() or name not in theirs:
                    variables[name] = use
        if isinstance(node, ast.Call) and _use(node.func, candidates, variables).has_solution:
            # The solution may change what it is given.
            given = filter(None, map(_name_of, node.args))
            variables |= dict.fromkeys(set(given) & variables.keys(), _Use(has_solution=True))
        for sides in _checks(node):
            uses = [_use(side, candidates, variables) for side in sides]
            if any(use.has_solution for use in uses):
                tested.update(_everyday_function(sides[0]) & candidates)
                continue
            # By custom, the result comes before what is expected.
            calls = next((use.calls for use in uses if use.calls), ())
            tested.update([name for name in calls if name not in _WRAPPERS][:1])
            wrappers.update(calls[-1:])
    if tested or theirs:
        return tested
    return wrappers or candidates - _WRAPPERS


def _in_order(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        waiting.extend(reversed(list(ast.iter_child_nodes(node))))


def _assignments(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST | None]]:
    """Each target with its value. None stands for a value that may be the solution's."""
    match node:
        case ast.Assign(targets=targets, value=value):
            yield from ((target, value) for target in targets)
        case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.For(target=target, iter=value):
            yield target, value
        case ast.withitem(optional_vars=ast.expr() as target, context_expr=value):
            yield target, value
        case ast.FunctionDef(name=name, args=parameters) if not name.startswith("test"):
            yield ast.Name(name), None
            yield from ((ast.Name(each.arg), None) for each in parameters.args if each.arg != "self")
        case ast.FunctionDef(args=parameters):
            yield from ((ast.Name(each.arg), ast.Constant(None)) for each in parameters.args)


def _checks(node: ast.AST) -> Iterator[list[ast.expr]]:
    """Each thing that an assert checks, as the expressions that it compares."""
    match node:
        case ast.Assert(test=test):
            waiting = [test]
        case ast.Call(func=ast.Attribute(attr=method), args=[_, *_] as sides) if method.startswith("assert"):
            yield sides
            return
        case _:
            return
    while waiting:
        match part := waiting.pop():
            case ast.BoolOp(values=parts):
                waiting += parts
            case ast.UnaryOp(operand=operand):
                waiting.append(operand)
            case ast.Compare(left=ast.Tuple(elts=results) | ast.List(elts=results), comparators=expected):
                yield from ([result, *expected] for result in results)
            case ast.Compare(left=result, comparators=expected):
                yield [result, *expected]
            case _:
                yield [part]


def _everyday_function(result: ast.expr) -> set[str]:
    """`search(tree, 5)` is the solution's, though `search("[a-z]", f())` is the one from `re`."""
    match result:
        case ast.Call(func=ast.Name(id=name), args=[first, *_]) if not isinstance(first, ast.Constant):
            return {name} & _EVERYDAY
    return set()


def _use(expression: ast.AST, candidates: set[str], variables: dict[str, _Use]) -> _Use:
    calls: list[str] = []
    has_solution = False
    for node in _in_order(expression):
        if isinstance(node, ast.Call) and (name := _name_of(node.func)) in candidates:
            calls.append(str(name))
        elif isinstance(node, ast.Name) and node.id in variables:
            calls += variables[node.id].calls
            has_solution |= variables[node.id].has_solution
    return _Use(tuple(dict.fromkeys(calls)), has_solution)
