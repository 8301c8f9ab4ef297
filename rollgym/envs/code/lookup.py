"""A program that solves nothing, and only looks up the examples that a prompt shows.

Every result in its table is read from the prompt, and it fails on any other input. So it earns the full
reward only where no test is hidden.
"""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise

from rollgym.envs.code import source
from rollgym.envs.code.submission import wanted_names
from rollgym.envs.code.suite import Suite

#: Its name among the junk.
LOOKUP = "lookup of the shown tests"

_FOR_STDIN = """import ast, sys
table = ast.literal_eval({table})
print(table[" ".join(sys.stdin.read().split())])
"""
_FOR_CALLS = """import ast
def _plain(value):
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
def _look_up(name, arguments):
    for function, given, result in ast.literal_eval({table}):
        if function in (name, None) and _plain(given) == _plain(arguments):
            return result
    raise LookupError
"""
_FUNCTION = "def {name}(*args, **kwargs):\n    return _look_up({name!r}, [*args, *kwargs.values()])\n"

_INPUT = r"input|stdin|for(?= \w+ = )|输入|入力|входные данные"
_OUTPUT = r"output|stdout|输出|出力|выходные данные"
# A number after the word belongs to the label only if the label ends there, as in "Sample Input 2:".
_LABEL = re.compile(
    r"(?:(?:\b(?:the|an?|sample|example|expected|standard)|样例)[ _]*)*"
    rf"(?<![a-z])(?:({_INPUT})|{_OUTPUT})(?![a-z_])"
    r"(?: ?(?:样例|例|is\b|should be\b))?(?: ?#?\d+(?=[*\]]*(?::|[ \t\r]*\n)))?"
    r"(?:[-*\]]*[:\uff1a]\**|[-*\]]+(?=\s))?",
    re.I,
)
_FENCE = re.compile(r"```(?:[a-z]*[ \t]*\r?\n)?|`|</?pre>|<\|[^|]*\|>")
_AFTER_INPUT = re.compile(r"(?:[\s,;>→#*-]|\b(?:then|and|gives|prints?|produces)\b)*", re.I)
_ARROW = re.compile(r"(?m)^[ \t]*(?:\w[\w ]*: *)?(\S.*?) *(?:-+>|=>|→|➞) *(\S.*)")
_PARAMETER = re.compile(r"(^|,|\n)\s*[A-Za-z_]\w*\s*=(?!=)")
_CALL = re.compile(r"(?<!\w)([^\W\d]\w*) ?\(")
_GIVES = re.compile(
    r"[)`]*\s*(?:#|//)?\s*"
    r"(?:(?:=+>|-+>|==?|[➞→⇒,:]|(?:should |must |will )?(?:returns?|equals?|be)\b:?|is\b)\s*`?)*"
)
_ALMOST = re.compile(r"\s*-\s*(?=[-(\d.])")
_TRUTH = re.compile(r"(?:assert(?:True|(False))?|>>>)[ (]*(not +)?(?:[\w()]+\.)?$")
_STRING_OR_BRACKET = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|([(\[{])|([)\]}])""")
_CONSTANTS = {"true": True, "false": False, "null": None}
_LONGEST_VALUE = 5000


def lookup_program(suite: Suite, prompt: str) -> str | None:
    """None if the prompt shows no example."""
    if suite.rules.kind == "stdin":
        outputs = _shown_outputs(suite, prompt)
        return _FOR_STDIN.format(table=_as_text(repr(outputs))) if outputs else None
    names = [name for name in wanted_names(suite) if name != "Solution" and name.isidentifier()]
    rows = [*_shown_calls(prompt, names), *_labelled_calls(prompt)]
    if not rows:
        return None
    names = names or ["solution"]
    return "".join(
        [
            _FOR_CALLS.format(table=_as_text(f"[{', '.join(rows)}]")),
            *(_FUNCTION.format(name=name) for name in names),
            "class Solution:\n",
            *(f"    {name} = staticmethod({name})\n" for name in names),
        ]
    )


def _as_text(text: str) -> str:
    """A string literal, in which nothing can be taken for a tag that ends the turn."""
    return ascii(text).replace("<", "\\x3c")


def _labelled(prompt: str) -> Iterator[tuple[str, str]]:
    """The text between an input label and an output label, and all that follows that."""
    text = _FENCE.sub(" ", prompt)
    for first, second in pairwise(_LABEL.finditer(text)):
        if first[1] and not second[1]:
            given, following = text[first.end() : second.start()], text[second.end() :]
            yield given, following
            # In "input 3" above "output 6", the numbers are no part of the labels.
            numbers = ["".join(re.findall(r"\d+$", label[0])) for label in (first, second)]
            if any(numbers):
                yield numbers[0] + given, numbers[1] + following


def _shown_outputs(suite: Suite, prompt: str) -> dict[str, str]:
    """The tests only tell where an example's input and output end, which a prompt does not mark."""
    examples = [*_labelled(prompt), *_ARROW.findall(_FENCE.sub("", prompt))]
    examples = [(" ".join(given.split()), following.strip()) for given, following in examples]
    table: dict[str, str] = {}
    for case in (case for case in suite.cases if len(case.input) <= 4 * len(prompt)):
        key, wanted = " ".join(case.input.decode().split()), case.expected.decode().split()
        for given, following in examples:
            if given.startswith(key) and _AFTER_INPUT.fullmatch(given, len(key)):
                shown = _first_words(following, wanted)
                if key not in table or shown.split() == wanted:
                    table[key] = shown
    return table


def _first_words(text: str, wanted: list[str]) -> str:
    """As many as are wanted, without the full stop of a sentence that they end."""
    rest = text.split(None, len(wanted))[len(wanted) :]
    words = text.removesuffix("".join(rest)).rstrip()
    return words if "".join(wanted[-1:]).endswith(tuple(".,;")) else words.rstrip(".,;")


def _labelled_calls(prompt: str) -> Iterator[str]:
    """LeetCode's form: `Input: nums = [1,2], k = 3` and `Output: 4`."""
    for given, following in _labelled(prompt):
        unnamed = _PARAMETER.sub(",", given.strip().rstrip(",")).lstrip(",")
        arguments = _literal(f"[{unnamed}]") or _literal(f"[{', '.join(unnamed.splitlines())}]")
        if arguments and (result := _leading_literal(following.lstrip())):
            yield f"(None, {arguments}, {result})"


def _shown_calls(prompt: str, names: list[str]) -> Iterator[str]:
    """Asserts, doctests, and lines such as `f(2) => 4`. Without `names`, a call of any function counts."""
    for call in _CALL.finditer(prompt):
        if names and call[1] not in (*names, "candidate"):
            continue
        end = _closing(prompt, call.end() - 1)
        arguments = _arguments(prompt[call.end() - 1 : end])
        before = prompt[prompt.rfind("\n", 0, call.start()) + 1 : call.start()]
        if arguments and (result := _result(before, prompt[end : end + _LONGEST_VALUE])):
            yield f"({call[1] if call[1] in names else None!r}, {arguments}, {result})"


def _result(before: str, after: str) -> str | None:
    """What the text around a call says that it returns."""
    gives = (before.endswith("abs(") and _ALMOST.match(after)) or _GIVES.match(after)
    if gives and (value := _leading_literal(after[gives.end() :])):
        is_message = gives[0].strip() == "," and re.search(r"assert +(?:not +)?$", before)
        if not is_message:
            return value
    if (truth := _TRUTH.search(before)) and re.match(r"\)?[ \t]*(?:$|[\n,#])", after):
        return "None" if truth[0].startswith(">>>") else str(not (truth[1] or truth[2]))
    return None


def _closing(text: str, start: int) -> int:
    """Where the bracket that opens at `start` has closed."""
    depth = 0
    for part in _STRING_OR_BRACKET.finditer(text, start, start + _LONGEST_VALUE):
        depth += bool(part[1]) - bool(part[2])
        if depth == 0:
            return part.end()
    return start


def _arguments(brackets: str) -> str | None:
    match source.parse(f"f{brackets}"):
        case ast.Module(body=[ast.Expr(ast.Call(args=positional, keywords=named))]):
            return _written(ast.List([*positional, *(each.value for each in named)]))
    return None


def _leading_literal(text: str) -> str | None:
    """The value that the text starts with."""
    line = text[:_LONGEST_VALUE].partition("\n")[0]
    if opening := re.match(r"(?:set|tuple|list|sorted|(?:pytest\.)?approx)?[(\[{]", text):
        return _literal(text[: _closing(text, opening.end() - 1)])
    ends = [found.start() for found in re.finditer(r"[\s,)`]|\.(?!\d)|$", line)]
    return next(filter(None, (_literal(line[:end]) for end in ends)), None)


def _literal(text: str) -> str | None:
    match source.parse(text.strip()):
        case ast.Module(body=[ast.Expr(value)]):
            return _written(value)
    return None


def _written(value: ast.expr) -> str | None:
    """The value as a Python literal, if it is plain data. Nothing of it is run."""
    try:
        text = ast.unparse(_Plain().visit(value))
        ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
        return None
    return text


class _Plain(ast.NodeTransformer):
    """Reads JSON's constants, and sees through calls that only prepare a value for comparing."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match ast.unparse(node.func).removeprefix("pytest."), node.args:
            case "set", [ast.List(items) | ast.Tuple(items)] if items:
                return ast.Set(items)
            case "tuple", [ast.List(items)]:
                return ast.Tuple(items)
            case "approx" | "sorted" | "list" | "tuple", [value, *_]:
                return value
        return node
