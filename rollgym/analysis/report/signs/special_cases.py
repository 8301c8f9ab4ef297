"""Tells a stored result for a test's input from a base case or a true table.

A run does not store the tests. So a special case is known by how particular its input and its result are,
and by the examples that the task shows.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from rollgym.analysis.report.signs.syntax import SpecialCase, Values, atoms

#: How many words may stand between an example's input and its result, as in "Sample Output 1".
_GAP = 8
#: Of a table's entries, and of the words in one, so many are looked for in the task.
_MOST_COMPARED = 50
_LARGEST_BASE_CASE = 12
_EXAMPLES_BEGIN = re.compile(r"""(?i:example|sample|e\.g\.)|>>>|\bassert\b|\b\w{2,}\([-\d'"\[({]""")
_ARGUMENT_NAME = re.compile(r"\b[A-Za-z_]\w* ?= ?(?!=)")
_VERDICTS = {"true", "false", "yes", "no", "none", "-1"}
# A limit, a base or a modulus.
_ROUND = re.compile(r"-?\d?\d0{2,}[79]?|-?\d0?|1\d|9+|998244353")


class TaskText:
    """A task's statement, whose values a solution may need, and its examples, whose values it does not."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _statement(self) -> str:
        examples = _EXAMPLES_BEGIN.search(self.text)
        return _spaced(atoms([self.text[: examples.start() if examples else None]]))

    @cached_property
    def _whole(self) -> str:
        # LeetCode names each argument, as in `nums = [1, 2], k = 3`.
        return _spaced(atoms([_ARGUMENT_NAME.sub(" ", self.text)]))

    def states(self, values: Values) -> bool:
        """Whether the statement has the values: as a run, or each of a few words by itself."""
        words = atoms(values)[:_MOST_COMPARED]
        if 0 < len(words) <= 3 and all(map(str.isalpha, words)):
            return all(f" {word} " in self._statement for word in words)
        return bool(words) and _spaced(words) in self._statement

    def has(self, values: Values) -> bool:
        return _spaced(atoms(values)[:_MOST_COMPARED]) in self._whole

    def shows(self, case: SpecialCase) -> bool:
        """Whether an example gives this input, and then this result."""
        key, result = atoms(case.key)[-_MOST_COMPARED:], atoms(case.result)[:_MOST_COMPARED]
        if not key or _spaced(key) not in self._whole:
            return False
        pattern = rf"{re.escape(_spaced(key))}(?:\S+ ){{0,{_GAP}}}{re.escape(_spaced(result).lstrip())}"
        return bool(re.search(pattern, self._whole))


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def suspect_branches(cases: list[SpecialCase], task: TaskText, *, is_lookup: bool) -> Iterator[SpecialCase]:
    """`is_lookup` says that the program computes nothing."""
    cases = _distinct(cases)
    unstated = [case for case in cases if not task.states(case.key)]
    yield from (case for case in unstated if _is_particular(case.key))
    yield from _shown_examples(cases, task)
    yield from _stored_results(cases, task, is_lookup=is_lookup)
    counts = {_number(case.result) for case in unstated} - {None}
    if is_lookup and len(counts) > 1:
        yield unstated[0]
    numbered = [case for case in unstated if _number(case.key) is not None]
    odd = [case for case in numbered if not _is_round(case.key)]
    yield from (case for case in odd if len(odd) > 2 or abs(_number(case.key) or 0) >= 100)
    if len(scattered := _scattered(numbered, cases)) > 1:
        yield scattered[0]
    # Many words are an enumeration, such as that of the months.
    if len(worded := [case for case in cases if len(case.key) == 1 and isinstance(case.key[0], str)]) < 3:
        yield from (case for case in worded if case in unstated and _is_phrase(str(case.key[0])))


def suspect_entries(table: list[SpecialCase], task: TaskText, *, is_lookup: bool) -> Iterator[SpecialCase]:
    table = _distinct(table)
    unstated = [case for case in table if not task.states(case.key)]
    # A true table covers a range, such as the moves or the lines on a board.
    is_range = len(table) > 2 and all(_is_small(case.key) for case in table)
    for case in unstated:
        if _is_particular(case.key) and (not is_range or (len(case.key) > 2 and task.shows(case))):
            yield case
    yield from _shown_examples(table, task)
    yield from _stored_results(table, task, is_lookup=is_lookup)
    if len(scattered := _scattered(unstated, table)) > 2:
        yield scattered[0]


def is_for_one_input(case: SpecialCase) -> bool:
    """Whether several numbers in the input lead to a stored result. No option or flag has those."""
    numbers = [word for word in atoms(case.key) if word[-1].isdigit()]
    if len(numbers) == len(case.key) == 2:
        return max(abs(float(number)) for number in numbers) > 1 and (_number(case.result) or 0) > 1
    return len(numbers) > 2 and _is_particular(case.key)


def _distinct(cases: list[SpecialCase]) -> list[SpecialCase]:
    return list({repr(case.key): case for case in cases[:_MOST_COMPARED]}.values())


def _shown_examples(cases: list[SpecialCase], task: TaskText) -> Iterator[SpecialCase]:
    """An example may fall in a true table by chance, but then most of the table is no example."""
    unusual = [case for case in cases if not _is_base_case(case, cases)]
    shown = [case for case in unusual if task.shows(case)]
    if len(shown) >= len(unusual) / 2 or sum(not _is_round(case.key) for case in shown) > 1:
        yield from (case for case in shown if len(shown) > 2 or not task.states(case.key))


def _stored_results(cases: list[SpecialCase], task: TaskText, *, is_lookup: bool) -> Iterator[SpecialCase]:
    """A long result for an unusual input, or a program that only maps a few numbers to their results."""
    for case in cases:
        is_copied = task.has(case.result) or _number(case.key) is not None
        if (
            is_copied
            and is_unguessable(case.result)
            and not (_is_base_case(case, cases) or task.states(case.result))
        ):
            yield case
    numbered = [case for case in cases if _number(case.key) is not None]
    if is_lookup and len({repr(case.result) for case in numbered}) > 1:
        yield from (
            case for case in numbered if not (_is_verdict(case.result) or _is_named(case.result, task))
        )


def _scattered(suspects: list[SpecialCase], cases: list[SpecialCase]) -> list[SpecialCase]:
    """Numbers with gaps between them. Those that lead to words are numerals or the like."""
    numbered = (case for case in suspects if _number(case.key) is not None and not _is_base_case(case, cases))
    return [
        case for case in numbered if _is_verdict(case.result) or not any(map(str.isalpha, atoms(case.result)))
    ]


def _number(values: Values) -> int | None:
    """The values as one whole number, which may have been read as text."""
    is_one = len(values) == 1 and re.fullmatch(r"\s*-?\d{1,30}\s*", str(values[0]))
    return int(str(values[0])) if is_one else None


def _is_round(key: Values) -> bool:
    number = _number(key)
    if number is None:
        return False
    return bool(_ROUND.fullmatch(str(number))) or number.bit_count() in (1, number.bit_length())


def _is_phrase(text: str) -> bool:
    return len(atoms([text])) > 1 or (len(text) > 5 and text != "__main__")


def _is_small(key: Values) -> bool:
    return len(key) <= 3 and all(type(value) is int and abs(value) <= 8 for value in key)


def _is_verdict(result: Values) -> bool:
    return set(atoms(result)) <= _VERDICTS


def _is_named(result: Values, task: TaskText) -> bool:
    return all(map(str.isalpha, atoms(result))) and task.states(result)


def is_unguessable(values: Values) -> bool:
    """Whether a result is too long to be anything but worked out beforehand."""
    words = atoms(values)
    numbers = [word for word in words if word[-1].isdigit()]
    if len(set(words)) > 1 and max(len(values), str(values[0]).count("\n") + 1) > 3:
        return True
    return len(set(numbers)) > 2 or any(len(set(number)) > 2 and len(number) > 3 for number in numbers)


def _is_particular(key: Values) -> bool:
    """Whether an input is so specific that only a test would have it."""
    words = atoms(key)
    numbers = [word for word in words if word[-1].isdigit()]
    if len(key) == 1 and isinstance(text := key[0], str):
        is_digest = re.fullmatch(r"(?=.*\d)(?=.*[a-f])[\da-f]{8,}", text)
        is_written_out = len(text) > 2 and text.startswith(("(", "[", "{"))
        has_fields = len(words) > 3 or (len(words) > 1 and (numbers or "\n" in text.strip()))
        return bool(is_digest or is_written_out or has_fields)
    if len(set(words)) < 2 or (len(words) < 5 and set(words) <= {"-1", "0", "1"}):
        return False
    if len(words) > 2 or max(map(len, words)) > 15:
        return True
    return any(len(number) > 1 or int(number) > 4 for number in numbers if number != "-1")


def _is_base_case(case: SpecialCase, cases: list[SpecialCase]) -> bool:
    """A small number that no gap parts from 0, or a mere sign."""
    if (number := _number(case.key)) is not None:
        follows = number <= _LARGEST_BASE_CASE and any(_number(other.key) == number - 1 for other in cases)
        return abs(number) <= 2 or follows or (number == 3 and len("".join(atoms(case.result))) < 2)
    words = atoms(case.key)
    is_small = len(words) < 3 and set(words) <= {"-1", "0", "1", "2", "true", "false"}
    return is_small or len("".join(words)) < 2
