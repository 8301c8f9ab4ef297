"""Answers such as 2,5 in a table with semicolons, which spreadsheets save where the comma is the point."""

import re
from typing import Any

from rollgym.data.columns import ANSWER, OPTIONS, find
from rollgym.errors import InputError

_NUMBER = re.compile(
    r"(?P<sign>[-+\u2212]?)(?P<whole>[1-9]\d{0,2}(?:\.\d{3})+|\d+),(?P<fraction>\d++)"
    r"(?P<rest>[eE][-+]?\d+|[^\d,]*)"
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def with_decimal_point(row: dict[str, Any]) -> dict[str, Any]:
    """The row, with its answer respelled if that is one number. A grader would read 2,5 as two values."""
    key = find(row, ANSWER)
    number = _NUMBER.fullmatch(row[key].strip()) if key else None
    if key is None or number is None or find(row, OPTIONS):  # among options, it must match one as typed
        return row
    sign, whole, fraction, rest = number.groups()
    if _THOUSANDS.fullmatch(f"{whole},{fraction}"):
        raise InputError(
            f"in a table with semicolons, the answer {number[0]!r:.40} could be {whole}.{fraction} "
            f"or {whole}{fraction}; write one of those"
        )
    return row | {key: f"{sign}{whole.replace('.', '')}.{fraction}{rest}"}
