"""A task's tests, in the one form that every row format is read into."""

import hashlib
import heapq
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

from rollgym.envs.code import compare

Kind = Literal["stdin", "call", "asserts"]
_LABEL = re.compile(r"[-#*\s]*(?:(?:sample|example) )?(input|output)(?: ?#?\d+)?[-*\s]*(?::\**(.*))?", re.I)
# LiveCodeBench runs these into the line before them, and so does a chat template with its markers.
_RUN_IN = re.compile(r"(?=Sample Input \d+:|### Format:|<\|)")
_PARAMETER = re.compile(r"(^|,)\s*[A-Za-z_]\w*\s*=")


class Case(NamedTuple):
    """By kind: stdin and stdout; a JSON array of arguments and a JSON result; or source and nothing."""

    input: bytes
    expected: bytes = b""
    public: bool = False


class Script(Struct, frozen=True):
    """A checker that is a whole program, where the usual one is source that defines `check`."""

    source: str


class Rules(Struct, frozen=True, kw_only=True):
    """How a suite's cases are run and judged."""

    kind: Kind
    #: The function that calls go to, or the solution's names that asserts use. Empty if the row has none.
    names: tuple[str, ...] = ()
    #: Source that goes before the solution.
    prelude: str = ""
    #: Source that goes before each assert.
    fixture: str = ""
    #: Whether an expected result may be the only item of a list.
    wrapped: bool = False
    ignore_case: bool | None = None
    checker: str | Script | None = None


class Suite:
    """Not a Struct, so that whatever prints or fingerprints a task sees a digest and not 100 MB of tests."""

    def __init__(self, cases: Sequence[Case], rules: Rules) -> None:
        self.cases, self.rules = tuple(cases), rules

    def longest(self, count: int) -> Sequence[Case]:
        """The cases with the longest inputs, in their own order."""
        chosen = heapq.nlargest(count, range(len(self.cases)), key=lambda n: len(self.cases[n].input))
        return [self.cases[n] for n in sorted(chosen)]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.rules).encode())
        for case in self.cases:
            digest.update(b"%d %d %d " % (len(case.input), len(case.expected), case.public))
            digest.update(case.input)
            digest.update(case.expected)
        return digest.hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Suite({len(self.cases)} {self.rules.kind}, {self.digest})"

    def __str__(self) -> str:
        return f"the task's tests ({len(self.cases):,}, {self.rules.kind})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Suite) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def public_cases(suite: Suite, statement: str) -> list[Case]:
    """Those that the row marks as public, or else those that the statement shows in full."""
    if marked := [case for case in suite.cases if case.public]:
        return marked
    short = [case for case in suite.cases if len(case.input) + len(case.expected) <= 4 * len(statement)]
    lines = _lines(_RUN_IN.sub("\n", statement))
    if suite.rules.kind == "asserts":
        whole = "\n".join(["", *lines, ""])
        return [case for case in short if "\n".join(["", *_lines(case.input.decode()), ""]) in whole]
    shows = _shows_stream if suite.rules.kind == "stdin" else _shows_call
    examples = list(_examples(lines))
    return [case for case in short if any(shows(*example, case, suite) for example in examples)]


def _lines(text: str) -> list[str]:
    return [" ".join(words) for line in text.splitlines() if (words := line.split()) and line[:3] != "```"]


def _examples(lines: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """The lines between an input label and an output label, and those that follow up to the next label."""
    sections: list[tuple[str, list[str]]] = [("", [])]
    for line in lines:
        if label := _LABEL.fullmatch(line):
            sections.append((label[1].lower(), _lines(label[2] or "")))
        else:
            sections[-1][1].append(line)
    for (first, given), (second, following) in pairwise(sections):
        if (first, second) == ("input", "output") and following:
            yield given, following


def _shows_stream(given: list[str], following: list[str], case: Case, suite: Suite) -> bool:
    expected = _lines(case.expected.decode())
    return following[: len(expected)] == expected and given == _lines(case.input.decode())


def _shows_call(given: list[str], following: list[str], case: Case, suite: Suite) -> bool:
    """LeetCode's form: `Input: nums = [1,2], k = 3`."""
    try:
        arguments = compare.loads("[" + _PARAMETER.sub(r"\1", " ".join(given)) + "]")
    except (ValueError, RecursionError):
        return False
    shown = following[0].encode(errors="surrogatepass")
    same = compare.same_result(shown, case.expected, wrapped=suite.rules.wrapped)
    return same and compare.dumps(arguments) == case.input
