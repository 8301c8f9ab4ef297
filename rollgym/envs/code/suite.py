"""A task's tests, in the one form that every row format is read into."""

import hashlib
import heapq
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct

Kind = Literal["stdin", "call", "asserts"]


class Case(NamedTuple):
    """By kind: stdin and stdout; a JSON array of arguments and a JSON result; or source and nothing."""

    input: bytes
    expected: bytes = b""
    public: bool = False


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
    checker: str | None = None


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
