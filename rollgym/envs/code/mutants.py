"""Makes small mistakes in a reference solution, to find tests that are too weak to notice them."""

import ast
import random
from collections.abc import Iterator
from copy import copy
from itertools import accumulate

from rollgym.envs.code.source import compiles, parse

_LONGEST_SOURCE = 50_000
_SHOWN_CHARACTERS = 40
# HumanEval's solutions are the body of a function, which is Python only under a header.
_HEADER = "def _():\n"

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.FloorDiv,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.BitXor: ast.BitOr,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}
_FUNCTIONS = {"min": "max", "max": "min", "any": "all", "all": "any", "sorted": "list"}

_Node = ast.expr | ast.stmt


def mutants(source: str, *, limit: int = 8, seed: int = 0) -> dict[str, str]:
    """Up to `limit` programs that each differ from `source` in one place, by a description of the change.

    Nothing is run, so a mutant may behave just as the source does, or never end. Source that is not
    Python, or is very long, has none.
    """
    if len(source) > _LONGEST_SOURCE:
        return {}
    header = "" if compiles(source) else _HEADER
    whole = header + source
    if (tree := parse(whole)) is None or not compiles(whole):
        return {}
    # The syntax tree counts columns in bytes.
    data = whole.encode()
    line_starts = [0, *accumulate(map(len, data.splitlines(keepends=True)))]
    changes = [(node, changed) for node in _nodes(tree) for changed in _changed(node)]
    random.Random(seed).shuffle(changes)

    found = []
    for node, changed in changes[: 2 * limit]:
        start = line_starts[node.lineno - 1] + node.col_offset
        end = line_starts[(node.end_lineno or node.lineno) - 1] + (node.end_col_offset or 0)
        try:
            before, after = ast.unparse(node), ast.unparse(changed)
        except (RecursionError, ValueError):
            continue
        text = f"({after})" if isinstance(changed, ast.expr) else after
        program = data[:start].decode() + text + data[end:].decode()
        if compiles(program):
            place = f"line {node.lineno - bool(header)}, column {node.col_offset + 1}"
            description = f"{place}: `{_shortened(before)}` becomes `{_shortened(after)}`"
            found.append((start, description, program.removeprefix(header)))
    return {description: program for _, description, program in sorted(found[:limit])}


def _nodes(tree: ast.Module) -> Iterator[_Node]:
    waiting: list[ast.AST] = [tree]
    while waiting:
        match node := waiting.pop():
            case ast.JoinedStr() | ast.arg() | ast.Assert() | ast.Raise() | ast.pattern():
                continue  # messages, annotations and checks are not what tests are for
            case ast.Compare(left=ast.Name(id="__name__")):
                continue
            case ast.expr() | ast.stmt():
                yield node
        waiting.extend(ast.iter_child_nodes(node))


def _changed(node: _Node) -> Iterator[_Node]:
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPERATORS:
            changed = copy(node)
            changed.op = _OPERATORS[type(op)]()
            yield changed
        case ast.Compare(left=left, ops=[first, *rest], comparators=comparators):
            yield ast.Compare(left, [_OPERATORS[type(first)](), *rest], comparators)
        case ast.UnaryOp(op=ast.Not() | ast.USub(), operand=operand):
            if not (isinstance(operand, ast.Constant) and operand.value == 0):
                yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)) if value + 1 != value:
            yield ast.Constant(value + 1)
        case ast.Call(func=ast.Name(id="abs"), args=[argument]):
            yield argument
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            yield ast.Call(ast.Name(_FUNCTIONS[name]), arguments, [])
        case ast.Break():
            yield ast.Continue()
        case ast.Continue():
            yield ast.Break()
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr=method))) if method != "setrecursionlimit":
            yield ast.Pass()


def _shortened(code: str) -> str:
    return code if len(code) <= _SHOWN_CHARACTERS else code[: _SHOWN_CHARACTERS - 1] + "…"
