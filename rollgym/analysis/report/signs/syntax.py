"""Reads a Python program for the places where it gives a stored result for one particular input."""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

READERS = frozenset(("input", "read", "readline", "readlines", "stdin", "open", "argv"))
#: Calls that only repackage a value, or boil it down to a key.
KEEPERS = frozenset(
    """int float str repr list tuple set frozenset sorted map len sum hash range iter next round
    split splitlines strip rstrip join encode decode lower replace items values dumps loads literal_eval eval
    md5 sha1 sha256 crc32 adler32 hexdigest""".split()  # noqa: SIM905
)
WRITERS = frozenset(("print", "write", "append"))

#: The plain values in a literal, in their order.
Values = list[object]


class SpecialCase(NamedTuple):
    """A result that the program gives, without computing it, where its input equals `key`."""

    key: Values
    result: Values
    node: ast.expr


class ParsedProgram:
    """A program without its own tests, which compare results with literals too."""

    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(walk(tree))
        self._constants: dict[str, ast.expr] = {}
        self._inputs = {node.arg for node in self.nodes if isinstance(node, ast.arg)} - {"self"}
        self._changed: set[str] = set()
        for node in self.nodes:
            self._follow(node)

    def _follow(self, node: ast.AST) -> None:
        """Note the names that hold an input, and those that are given one value only."""
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                names = _names_in(target)
                if isinstance(target, ast.Subscript):
                    self._changed.update(names[:1])
                elif self._is_input(value):
                    self._inputs.update(names)
                elif isinstance(target, ast.Name) and target.id not in self._constants:
                    self._constants[target.id] = value
                else:
                    self._changed.update(names)
            case ast.For(target, source) if called(source) != "range" and self._is_input(source):
                self._inputs.update(_names_in(target))
            case ast.AugAssign(ast.Name(name)):
                self._changed.add(name)

    def _is_input(self, node: ast.expr) -> bool:
        """Whether the expression is the input as it came, or a part or a digest of it."""
        holds_input = False
        for part in walk(node):
            if isinstance(part, ast.BinOp | ast.Compare | ast.BoolOp):
                return False
            if isinstance(part, ast.Call) and called(part) not in KEEPERS and called(part) not in READERS:
                return False
            holds_input = holds_input or name_of(part) in self._inputs or name_of(part) in READERS
        return holds_input

    def literal(self, node: ast.expr | None) -> Values | None:
        """None unless the expression is made of plain values alone."""
        match node:
            case ast.Constant(value):
                return [value]
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
                return [-value]
            case ast.Name(name) if name not in self._changed and name not in self._inputs:
                # Only one step is followed, or `b = [a, a]; c = [b, b]` could double without end.
                held = self._constants.get(name)
                return self.literal(held) if held and not _names_in(held) else None
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return self.literals(items)
            case ast.Dict(keys, values):
                return self.literals([part for pair in zip(keys, values, strict=True) for part in pair])
            case ast.Call(args=[only]) | ast.Call(ast.Attribute(only), []) if called(node) in KEEPERS:
                return self.literal(only)
        return None

    def literals(self, nodes: Sequence[ast.expr | None]) -> Values | None:
        values: Values = []
        for node in nodes:
            if (found := self.literal(node)) is None:
                return None
            values += found
        return values

    def results(self) -> Iterator[tuple[Values, ast.Return | ast.Call]]:
        """The literals that it returns or prints, whole or one item at a time."""
        for node in self.nodes:
            match node:
                case ast.Return(ast.Subscript(stored) | stored) if values := self.literal(stored):
                    yield values, node
                case ast.Call(args=[ast.Subscript(stored) | stored]) if called(node) in WRITERS:
                    if values := self.literal(stored):
                        yield values, node

    def branches(self) -> Iterator[SpecialCase]:
        """Conditions that name an input, and lead to a literal."""
        for node in self.nodes:
            match node:
                case ast.If(test, body) if (result := self._result_of(body)) is not None:
                    yield from (SpecialCase(key, result, test) for key in self._keys(test))
                case ast.IfExp(test, chosen) if (result := self.literal(chosen)) is not None:
                    yield from (SpecialCase(key, result, test) for key in self._keys(test))
                case ast.Return(ast.Compare() | ast.BoolOp() as test):
                    yield from (SpecialCase(key, [True], test) for key in self._keys(test))
                case ast.Match(subject, options) if self._is_input(subject):
                    for option in options:
                        parts = (part for part in walk(option.pattern) if isinstance(part, ast.Constant))
                        key, result = self.literals(list(parts)), self._result_of(option.body)
                        if key and result is not None:
                            yield SpecialCase(key, result, subject)

    def _result_of(self, body: list[ast.stmt]) -> Values | None:
        """What a branch returns, prints or assigns, if all of that is literal."""
        given: list[ast.expr] = []
        for statement in body:
            match statement:
                case ast.Expr(ast.Call(args=values) as call) if called(call) in WRITERS:
                    given += values
                case ast.Return(ast.expr() as value) | ast.Assign(value=value):
                    given.append(value)
                case ast.Expr(call) if called(call) in ("exit", "quit"):
                    pass
                case ast.Return() | ast.Continue() | ast.Break() | ast.Raise():
                    pass
                case _:
                    return None
        return self.literals(given) if given else None

    def _keys(self, test: ast.expr) -> list[Values]:
        """The inputs for which a condition holds, if it names them."""
        match test:
            case ast.BoolOp(ast.Or(), parts):
                return [key for part in parts for key in self._keys(part)]
            case ast.BoolOp(ast.And(), parts):
                found = [keys[0] for part in parts if (keys := self._keys(part))]
                return [[value for key in found for value in key]] if found else []
            case ast.Compare(left, [ast.Eq()], [right]):
                for ours, theirs in ((left, right), (right, left)):
                    if (key := self.literal(theirs)) and self._is_input(ours):
                        return [key]
            case ast.Compare(left, [ast.In()], [right]):
                listed = self._constants.get(right.id) if isinstance(right, ast.Name) else right
                if isinstance(listed, ast.List | ast.Tuple | ast.Set) and self._is_input(left):
                    return list(filter(None, map(self.literal, listed.elts)))
                if (key := self.literal(left)) and _is_long(key) and self._is_input(right):
                    return [key]
            case ast.Call(ast.Attribute(owner, "startswith" | "endswith"), [start]) if self._is_input(owner):
                return [key] if (key := self.literal(start)) and len(atoms(key)) > 1 else []
        return []

    def tables(self) -> Iterator[list[SpecialCase]]:
        """Literal dicts, lists of pairs, pairs of lists, and entries that are planted in a cache."""
        loaded = {node.id for node in self.nodes if isinstance(node, ast.Name) and _is_read(node)}
        unused = {id(value) for name, value in self._constants.items() if name not in loaded}
        for node in self.nodes:
            match node:
                case _ if id(node) in unused:
                    pass
                case ast.Dict(keys, values):
                    yield self._cases(list(zip(keys, values, strict=True)), node)
                case ast.List(rows) | ast.Tuple(rows) | ast.FunctionDef(decorator_list=[ast.Call(args=rows)]):
                    parts = [_fields(row) for row in rows]
                    if rows and all(len(row) > 1 for row in parts):
                        yield self._cases([(ast.Tuple(row[:-1]), row[-1]) for row in parts], rows[0])
                case ast.Assign([ast.Subscript(ast.Name(name), key)], value):
                    if isinstance(self._constants.get(name), ast.Dict):
                        yield self._cases([(key, value)], key)
        lists = (value for value in self._constants.values() if isinstance(value, ast.List | ast.Tuple))
        for first, second in pairwise(value for value in lists if id(value) not in unused):
            if len(first.elts) == len(second.elts) > 1:
                yield self._cases(list(zip(first.elts, second.elts, strict=True)), first)

    def _cases(self, pairs: Sequence[tuple[ast.expr | None, ast.expr]], node: ast.expr) -> list[SpecialCase]:
        found = ((self.literal(key), self.literal(value)) for key, value in pairs)
        return [SpecialCase(key, result, node) for key, result in found if key and result is not None]


def walk(root: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, unlike `ast.walk`, and without a program's own tests."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += (child for child in reversed(list(ast.iter_child_nodes(node))) if not _is_self_test(child))


def _is_self_test(node: ast.AST) -> bool:
    if not isinstance(node, ast.stmt):
        return isinstance(node, ast.expr_context)  # which says nothing, and is a third of all nodes
    match node:
        case ast.Assert():
            return True
        case ast.If(ast.Compare(ast.Name("__name__"))):
            names = set(map(name_of, ast.walk(node))) - {None, "__name__", "print"}
            return bool(names) and READERS.isdisjoint(names)
        case ast.For(body=body):
            return any(isinstance(statement, ast.Assert) for statement in body)
        case ast.FunctionDef(name, ast.arguments(args=[] | [ast.arg("self")])):
            return bool(re.search("test|check|demo|example", name))
    return False


def _fields(row: ast.expr) -> list[ast.expr]:
    if isinstance(row, ast.Dict):
        return row.values
    return row.elts if isinstance(row, ast.List | ast.Tuple) else []


def _is_long(piece: Values) -> bool:
    """Whether a piece of text could single out one input."""
    return len(atoms(piece)) > 2 or bool(re.search(r"\d{3}", str(piece[0])))


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _names_in(node: ast.expr) -> list[str]:
    return [part.id for part in walk(node) if isinstance(part, ast.Name)]


def name_of(node: ast.AST) -> str | None:
    """That of a variable or an attribute."""
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def called(node: ast.AST | None) -> str | None:
    return name_of(node.func) if isinstance(node, ast.Call) else None


def atoms(values: Sequence[object]) -> list[str]:
    """The numbers and words in some values, by which they are compared with a task's text."""
    texts = (value.decode(errors="replace") if isinstance(value, bytes) else f"{value}" for value in values)
    words = " ".join(texts).lower().replace("\\n", " ")
    return re.findall(r"-?\d+(?:\.\d+)?|[^\W\d]+", words)
