"""Finds the program in a reply, without running or even parsing it, in time linear in the reply's length.

Models follow a program with its output, an example of its use, or a line of it to explain. Those are passed
over. A later block that could be another attempt is not, so a reply never gets two chances.
"""

import builtins
import keyword
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from textwrap import dedent

from rollgym.core.records import Action
from rollgym.core.text import blocks
from rollgym.envs.code.suite import Suite
from rollgym.tools.python.free_names import solution_names
from rollgym.tools.python.guest.preamble import predefined

_PYTHON = re.compile(r"|(?:i?python|py|pypy)[23]?")
# A string that is never closed runs to the end of its line or of the block, so that no text is read twice.
_STRING_OR_COMMENT = re.compile(
    r"""\#[^\n]*+|'''(?:[^'\\]++|\\.|'(?!''))*+(?:''')?|\"\"\"(?:[^"\\]++|\\.|"(?!""))*+(?:\"\"\")?"""
    r"""|'(?:[^'\\\n]++|\\.)*+'?|"(?:[^"\\\n]++|\\.)*+"?""",
    re.S,
)
_THOUGHT_TAG = re.compile(r"</?think>")
_QUOTED_TAG = re.compile(r"""(?<![\w`])(['"`])</?think>(?:[^\n'"`]{0,40}</think>)?\1(?!`)""")
_TRANSCRIPT = re.compile(r"\s*+(?:>>>|\$ |Traceback \(|In \[\d)")

_BUILT_IN = frozenset({*vars(builtins), *keyword.kwlist})
_NAME = r"[^\W\d]\w*+"
_DEFINITION = re.compile(rf"^[ \t]*+(?:async +)?(?:def|class) +({_NAME})", re.M)
_ASSIGNMENT = re.compile(r"(?:^|;)[ \t]*+([\w \t,*()\[\]]++)(?::[^=\n;]*+)?=(?!=)", re.M)
_WALRUS = re.compile(rf"(?<![\w.])({_NAME}) *+:=")
_GLOBAL = re.compile(rf"^({_NAME})[ \t]*+(?::[^=\n]*+)?=(?!=)", re.M)
_IMPORT = re.compile(r"^[ \t]*+from +(\w+)[\w.]*+ +import ([^\n]*+)", re.M)
_OTHER_BINDING = re.compile(
    r"\b(?:for|as|lambda|import) +([\w, ()*]{1,200}?)(?: in\b|:|$)|\bdef ([^\n]*+)", re.M
)
_USE = re.compile(rf"(?<![\w.]){_NAME}")
_CALL = re.compile(rf"(?<![\w.])({_NAME})\(")
_READS = re.compile(
    r"\b(?:raw_)?input[ \t]*+[(),]|\bstdin\b(?![ \t]*+[:=])|\bopen\(0|\bos\.read\(|\bfileinput\b"
)
_WRITES = re.compile(r"\bprint\b(?:[ \t]*+\(|$)|\bstdout\.|\bopen\(1|\bos\.write\(|= *+print\b", re.M)


def reply_of(actions: Sequence[Action]) -> str:
    """What the last turn says after its thought. A tag that the code or the prose quotes is only text."""
    *earlier, last = [_without_quoted_tags(action.text) for action in actions]
    thinking = actions[-1].thinking
    if thinking and not actions[0].thinking and any("<think>" in action.text for action in actions[:-1]):
        # An earlier turn opened the thought, unless it only quoted the tag.
        thinking = not Action("".join(earlier) + " ").reply
    length = len(Action(last, thinking=thinking).reply)
    return actions[-1].text[len(last) - length :]


def program_in(reply: str, suite: Suite) -> str:
    """The last block that is a program for these tests. Failing that, the last in Python, or the last."""
    found = blocks(reply)
    python = [block for block in found if _PYTHON.fullmatch(block.language)]
    if len(python) < 2:
        return (python or found)[-1].body if found else ""
    earlier = _Earlier()
    chosen = None
    for block in python:
        code = _STRING_OR_COMMENT.sub('""', block.body)
        if not _TRANSCRIPT.match(block.body) and _is_program(code, suite, earlier):
            chosen = block
        earlier.add(code)
    labelled = [block for block in python if block.language]
    return (chosen or (labelled or python)[-1]).body


@lru_cache(64)
def _names_in(tests: bytes) -> list[str]:
    return solution_names(tests.decode())


def wanted_names(suite: Suite) -> list[str]:
    """What a solution must define, as far as the row or its first few tests tell."""
    if suite.rules.names or suite.rules.kind != "asserts":
        return list(suite.rules.names)
    fixture = f"{suite.rules.fixture}\n".encode()
    return list(dict.fromkeys(name for case in suite.cases[:8] for name in _names_in(fixture + case.input)))


class _Earlier:
    """What the blocks so far hold. A block that needs something from them is not a whole program."""

    def __init__(self) -> None:
        self._functions: set[str] = set()
        self._variables: set[str] = set()
        self._lines: set[str] = set()

    def add(self, code: str) -> None:
        self._functions.update(_DEFINITION.findall(code))
        self._variables |= _bound(code)
        self._lines |= _lines(code)

    def functions_lent_to(self, code: str) -> set[str]:
        return (self._functions & set(_CALL.findall(code))) - _bound(code) - _BUILT_IN

    def lends_variable_to(self, code: str) -> bool:
        return not self._variables.isdisjoint(set(_USE.findall(code)) - _bound(code) - _BUILT_IN)

    def has_every_line_of(self, code: str) -> bool:
        return _lines(code) <= self._lines


def _is_program(code: str, suite: Suite, earlier: _Earlier) -> bool:
    if suite.rules.kind == "stdin":
        reads, writes = _READS.search(code), _WRITES.search(code)
        lent = earlier.functions_lent_to(code)
        if reads and writes:
            # A new attempt may use the standard `gcd` where the last one wrote its own.
            return not lent or lent <= predefined().keys()
        if reads:
            return not (lent or earlier.has_every_line_of(code))
        return bool(writes) and not earlier.lends_variable_to(code)
    if code.rstrip().endswith(":") and earlier.has_every_line_of(code):
        return False  # a signature, quoted
    if suite.rules.prelude and _is_body(code):
        return not earlier.has_every_line_of(code)
    if wanted := wanted_names(suite):
        return not _defined(code).isdisjoint(wanted)
    names = [name for name in _DEFINITION.findall(code) if not name.lower().startswith("test")]
    return "Solution" in names or (bool(names) and not earlier.functions_lent_to(code))


def _is_body(code: str) -> bool:
    """Whether it goes on from a prompt that ends inside a function."""
    return code.lstrip("\n").startswith((" ", "\t")) and bool(re.search(r"\b(?:return|yield)\b", code))


def _defined(code: str) -> set[str]:
    """An example imports the function from the model's own file, which does not define it."""
    imported = [names for module, names in _IMPORT.findall(code) if module in sys.stdlib_module_names]
    return {*_DEFINITION.findall(code), *_GLOBAL.findall(dedent(code)), *_USE.findall(" ".join(imported))}


def _bound(code: str) -> set[str]:
    """Roughly, and erring towards too many, which makes a block count as a program."""
    targets = [
        *_ASSIGNMENT.findall(code),
        *_WALRUS.findall(code),
        *map(" ".join, _OTHER_BINDING.findall(code)),
    ]
    # What comes before an unclosed bracket, as in `solve(n=1)`, is a call.
    names = " ".join(target for target in targets if target.count("(") <= target.count(")"))
    return {*_DEFINITION.findall(code), *_USE.findall(names)}


def _lines(code: str) -> set[str]:
    return {line.strip().removesuffix('""').rstrip() for line in code.split("\n")} - {""}


def _without_quoted_tags(text: str) -> str:
    """The text, as long as before, with those thought tags blanked that are quoted or are in a comment."""
    if "think>" not in text:
        return text
    lines = text.split("\n")
    for block in blocks(text):
        span = slice(block.lines.start, block.lines.stop)
        if "think>" in block.body:
            lines[span] = _STRING_OR_COMMENT.sub(_blanked, "\n".join(lines[span])).split("\n")
    return _QUOTED_TAG.sub(_blanked, "\n".join(lines))


def _blanked(match: re.Match[str]) -> str:
    return _THOUGHT_TAG.sub(lambda tag: "_" * len(tag[0]), match[0])
