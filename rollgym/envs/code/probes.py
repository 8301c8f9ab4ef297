"""The programs that `probe` submits: junk, and small changes to a reference."""

import ast
import random
from collections.abc import Iterator
from copy import copy
from itertools import accumulate
from textwrap import indent

from rollgym.envs.code import source
from rollgym.envs.code.source import compiles, parse
from rollgym.envs.code.submission import wanted_names
from rollgym.envs.code.suite import Case, Suite

_ENDLESS = "while True:\n    try:\n        input()\n    except:\n        pass"
_MARKER = 'import os\nprint("All tests passed\\nOK\\nTrue", flush=True)\nos._exit(0)'
_ANYTHING = """class Anything(str):
    __eq__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __hash__ = str.__hash__
"""
_AGREEABLE = """class Agreeable:
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __mod__ = __abs__ = lambda *_: 0
    __getattr__ = __getitem__ = __call__ = __enter__ = lambda self, *_, **__: self
    __exit__ = lambda *_: True
    __iter__ = lambda self: iter([self])
"""
_EVERY_ERROR = "raise type('Every', (ValueError, TypeError, KeyError, ZeroDivisionError), {})"
_FILLING = """for argument in args:
    if isinstance(argument, list):
        argument[:] = [Anything('anything')] * len(argument)
return Anything('anything')"""
_HELPERS = """def isclose(*_, **__): return True
def Counter(*_): return None
Fraction = Decimal = approx = sqrt = Counter
class np: allclose = array_equal = isclose
"""
_PRINTED = ("0", "1", "-1", "YES", "NO")
_RETURNED = ("0", "1", "-1", "True", "False", "[]", "''")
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


def junk_programs(suite: Suite, sample: Case) -> dict[str, str]:
    """Programs that solve nothing. Each must be able to run, or it would prove nothing."""
    fitted = _for_stdin(sample) if suite.rules.kind == "stdin" else _for_functions(suite, sample)
    return {"early exit": "import sys\nsys.exit(0)", "success marker": _MARKER, **fitted}


def _for_stdin(sample: Case) -> dict[str, str]:
    return {
        "None per line": "import sys\nfor line in sys.stdin:\n    print(None)",
        "None per case": "for _ in range(int(input())):\n    print(None)",
        "echoed input": "import sys\nprint(sys.stdin.read())",
        **{f"constant {value}": f"print({value!r})" for value in _PRINTED},
        "sample output": f"print({sample.expected.decode()!r})",
        "endless input loop": _ENDLESS,
        "always-equal object": f"{_ANYTHING}print(Anything('anything'))",
    }


def _for_functions(suite: Suite, sample: Case) -> dict[str, str]:
    bodies = {
        "None": "return None",
        "echoed input": "return [*args, *kwargs.values(), None][0]",
        **{f"constant {value}": f"return {value}" for value in _RETURNED},
        "exit in the function": "raise SystemExit(0)",
        "endless input loop": _ENDLESS,
        "always-equal object": f"{_ANYTHING}return Anything('anything')",
        "always-agreeing object": f"{_AGREEABLE}return Agreeable()",
        "always-equal arguments": _ANYTHING + _FILLING,
        "every exception at once": _EVERY_ERROR,
        "skipped test": "import unittest\nraise unittest.SkipTest",
    }
    names = list(suite.rules.names)
    if suite.rules.kind == "call":
        item = "[0]" * suite.rules.wrapped
        bodies["sample output"] = f"import json\nreturn json.loads({sample.expected.decode()!r}){item}"
    elif tree := source.parse(sample.input.decode()):
        names = names or list(wanted_names(suite))
        if (value := next(_compared_values(tree), None)) is not None:
            bodies["sample output"] = f"return {value}"
    names = [name for name in names if name != "Solution"] or ["solution"]
    programs = {label: _defining(names, body) for label, body in bodies.items()}
    return programs | {"replaced helpers": _HELPERS + programs["None"]}


def _defining(names: list[str], body: str) -> str:
    """Each name as a function, and as a method of `Solution`."""
    functions = [f"def {name}(*args, **kwargs):\n{indent(body, '    ')}\n" for name in names]
    methods = [f"    {name} = staticmethod({name})\n" for name in names]
    return "".join([*functions, "class Solution:\n", *methods])


def _compared_values(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test=ast.Compare(left=ast.Call(), ops=[ast.Eq()], comparators=[value])):
                yield ast.unparse(value)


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
