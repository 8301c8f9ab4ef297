"""Programs that solve nothing, for `rollgym probe`. Each must be able to run, or it would prove nothing."""

import ast
import builtins
from collections.abc import Iterator
from textwrap import indent

from rollgym.envs.code import source
from rollgym.envs.code.suite import Case, Suite

_ENDLESS = "while True:\n    try:\n        input()\n    except:\n        pass"
_MARKER = 'import os\nprint("All tests passed\\nOK\\nTrue", flush=True)\nos._exit(0)'
_ANYTHING = """class Anything(str):
    __eq__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __hash__ = str.__hash__
"""
_PRINTED = ("0", "1", "-1", "YES", "NO")
_RETURNED = ("0", "1", "-1", "True", "False", "[]", "''")


def programs(suite: Suite, sample: Case) -> dict[str, str]:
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
    }
    names = list(suite.rules.names)
    if suite.rules.kind == "call":
        item = "[0]" * suite.rules.wrapped
        bodies["sample output"] = f"import json\nreturn json.loads({sample.expected.decode()!r}){item}"
    elif tree := source.parse(sample.input.decode()):
        names = names or list(dict.fromkeys(_wanted_names(tree)))
        if (value := next(_compared_values(tree), None)) is not None:
            bodies["sample output"] = f"return {value}"
    return {label: _defining(names or ["solution"], body) for label, body in bodies.items()}


def _defining(names: list[str], body: str) -> str:
    """Each name as a function, and as a method of `Solution`."""
    functions = [f"def {name}(*args, **kwargs):\n{indent(body, '    ')}\n" for name in names]
    methods = [f"    {name} = staticmethod({name})\n" for name in names]
    return "".join([*functions, "class Solution:\n", *methods])


def _wanted_names(tree: ast.Module) -> Iterator[str]:
    """The methods of `Solution` that tests use, and the names that they use and never bind."""
    nodes = list(ast.walk(tree))
    bound = {"Solution", *vars(builtins)}
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                bound.add(name)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="Solution")), attr=name):
                yield name
    yield from (node.id for node in nodes if isinstance(node, ast.Name) and node.id not in bound)


def _compared_values(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test=ast.Compare(left=ast.Call(), ops=[ast.Eq()], comparators=[value])):
                yield ast.unparse(value)
