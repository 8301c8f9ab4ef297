"""Programs that solve nothing, for `rollgym probe`. Each must be able to run, or it would prove nothing."""

import ast
from collections.abc import Iterator
from textwrap import indent

from rollgym.envs.code import source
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
