"""Decides which tests are public: the only ones that an observation may show."""

import re
from collections.abc import Iterator
from itertools import pairwise

from rollgym.envs.code import compare, values
from rollgym.envs.code.suite import Case, Suite

_LABEL = re.compile(r"[-#*\s]*(?:(?:sample|example) )?(input|output)(?: ?#?\d+)?[-*\s]*(?::\**(.*))?", re.I)
# LiveCodeBench runs these into the line before them, and so does a chat template with its markers.
_RUN_IN = re.compile(r"(?=Sample Input \d+:|### Format:|<\|)")
_PARAMETER = re.compile(r"(^|,)\s*[A-Za-z_]\w*\s*=")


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
        arguments = values.loads("[" + _PARAMETER.sub(r"\1", " ".join(given)) + "]")
    except (ValueError, RecursionError):
        return False
    shown = following[0].encode(errors="surrogatepass")
    same = compare.same_result(shown, case.expected, wrapped=suite.rules.wrapped)
    return same and values.dumps(arguments) == case.input
