"""Reads a table's numeric answers by the decimal mark that their whole column uses."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rollgym.data.columns.answers import answer_column
from rollgym.data.columns.choices import options_of
from rollgym.data.rows import Columns, Row, read_rows
from rollgym.errors import InputError

_FIXED_SPACES = "\u00a0\u2009\u202f"
_NUMBER = re.compile(
    rf"""(?P<sign>(?:[A-Za-z]\ ?=\ ?)?[-+\u2212]?)
    (?P<whole> [1-9]\d{{0,2}} (?:[.\ {_FIXED_SPACES}]\d{{3}})+ | \d+ )
    (?: ,(?P<fraction>\d++) )?
    (?P<rest> [eE][-+]?\d+ | [^\d,]* )""",
    re.VERBOSE,
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WITH_POINT = re.compile(r"[-+\u2212]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)\.\d+[^\d,.]*")


def may_mark_thousands(number: Any) -> bool:
    """As 1,250 and 1.250 may."""
    return isinstance(number, str) and bool(_THOUSANDS.fullmatch(number.strip()))


def read_task_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """A file's rows, with a point as the decimal mark of their answers. A grader reads 2,5 as two values."""
    column = _AnswerColumn(path, columns)
    for row in read_rows(path, columns):
        if row.delimiter:
            with row.blame():
                row = column.respelled(row)
        yield row


class _AnswerColumn:
    def __init__(self, path: Path, columns: Columns) -> None:
        self._path, self._columns = path, columns

    def respelled(self, row: Row) -> Row:
        key = answer_column(row.fields)
        number = _NUMBER.fullmatch(row.fields[key].strip()) if key else None
        if key is None or number is None or (number["whole"].isdecimal() and not number["fraction"]):
            return row
        if options_of(row.fields):  # it must match one of them as typed
            return row
        if not row.decimal_commas:
            self._refuse_if_commas_may_be_points(number)
            return row
        return row._replace(fields=row.fields | {key: self._with_point(number) or row.fields[key]})

    def _with_point(self, number: re.Match[str]) -> str | None:
        """None for a number that stays as it was typed."""
        sign, whole, fraction, rest = number.groups()
        digits = re.sub(r"\D", "", whole)
        if fraction is not None:
            marks_thousands = may_mark_thousands(f"{whole},{fraction}") and self._mark(number) == "."
            return f"{sign}{digits}{'' if marks_thousands else '.'}{fraction}{rest}"
        if may_mark_thousands(whole):
            is_grouped = self._mark(number) == ","
        elif "." in whole:
            is_grouped = self._marks.keys() == {","}
        else:
            is_grouped = any(space in whole for space in _FIXED_SPACES)
        return f"{sign}{digits}{rest}" if is_grouped else None

    def _mark(self, number: re.Match[str]) -> str:
        """The column's decimal mark, for a number such as 1.250 or 1,250."""
        if len(self._marks) == 1:
            return next(iter(self._marks))
        if self._marks:
            raise _ambiguous(number, f"the column has both {self._marks[',']} and {self._marks['.']}")
        raise _ambiguous(number, "no other answer in this table with semicolons shows which")

    def _refuse_if_commas_may_be_points(self, number: re.Match[str]) -> None:
        """Without semicolons, 2,5 is usually two values. So it takes both signs to raise a doubt."""
        if _is_round(number) and not number["fraction"] and self._marks.keys() == {","}:
            raise _ambiguous(number, f"the column also has {self._marks[',']}")

    @cached_property
    def _marks(self) -> dict[str, str]:
        """For each decimal mark, the first answer that can only be read with it, and its place."""
        marks: dict[str, str] = {}
        with suppress(InputError):  # a row is refused when its own turn comes
            for row in read_rows(self._path, self._columns):
                key = answer_column(row.fields)
                answer = row.fields[key].strip() if key else ""
                if (mark := _mark_shown(answer)) and mark not in marks and not options_of(row.fields):
                    marks[mark] = f"{answer!r} ({row.location})"
        return marks


def _mark_shown(answer: str) -> str | None:
    number = _NUMBER.fullmatch(answer)
    if number is None:
        return "." if _WITH_POINT.fullmatch(answer) else None
    whole, fraction = number["whole"], number["fraction"]
    return "," if fraction and not may_mark_thousands(f"{whole},{fraction}") else None


def _is_round(number: re.Match[str]) -> bool:
    """People seldom end a fraction with a zero, so 1.250 is likelier to have thousands than 3.142 is."""
    return may_mark_thousands(number["whole"]) and number["whole"].endswith("0")


def _ambiguous(number: re.Match[str], why: str) -> InputError:
    whole, fraction = re.findall(r"\d+", number[0])[:2]
    return InputError(
        f"the answer {number[0]!r:.40} could be {whole}.{fraction} or {whole}{fraction}, and {why}. "
        f"Write it as {whole}.{fraction}0 or {whole}{fraction}"
    )
