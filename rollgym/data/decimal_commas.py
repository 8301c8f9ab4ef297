"""Numbers such as 2,5 in a table with semicolons, which spreadsheets save where the comma is the point."""

import logging
import re
from functools import cache
from pathlib import Path
from typing import Any

from rollgym.data.columns import ANSWER, OPTIONS, find
from rollgym.errors import InputError

log = logging.getLogger(__name__)
_FIXED_SPACES = "\u00a0\u2009\u202f"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+\u2212]?)
    (?P<whole> [1-9]\d{{0,2}} (?:[.\ {_FIXED_SPACES}]\d{{3}})+ | \d+ )
    (?: ,(?P<fraction>\d++) )?
    (?P<rest> [eE][-+]?\d+ | [^\d,]* )""",
    re.VERBOSE,
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def may_mark_thousands(number: Any) -> bool:
    """As 1,250 and 1.250 may."""
    return isinstance(number, str) and bool(_THOUSANDS.fullmatch(number.strip()))


def with_decimal_point(row: dict[str, Any], path: Path) -> dict[str, Any]:
    """The row, with its answer respelled if that is one number. A grader would read 2,5 as two values."""
    key = find(row, ANSWER)
    number = _NUMBER.fullmatch(row[key].strip()) if key else None
    if key is None or number is None or find(row, OPTIONS):  # among options, it must match one as typed
        return row
    sign, whole, fraction, rest = number.groups()
    digits = re.sub(r"\D", "", whole)
    if fraction is None:
        if may_mark_thousands(whole):
            _warn_of_points(path)
        is_grouped = any(space in whole for space in _FIXED_SPACES)
        return row | {key: f"{sign}{digits}{rest}"} if is_grouped else row
    if may_mark_thousands(f"{whole},{fraction}"):
        raise InputError(
            f"in a table with semicolons, the answer {number[0]!r:.40} could be {whole}.{fraction} "
            f"or {whole}{fraction}; write one of those"
        )
    return row | {key: f"{sign}{digits}.{fraction}{rest}"}


@cache
def _warn_of_points(path: Path) -> None:
    """Once for each file."""
    log.warning(
        "%s: an answer such as 1.250 is read as 1.25. If its point marks thousands, write it as 1250", path
    )
