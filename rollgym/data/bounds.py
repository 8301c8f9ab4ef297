"""The limits on one row. They lie well above real data, where 200 MB of tests is a large row."""

from collections.abc import Iterator
from typing import IO, Any

from rollgym.errors import InputError

ROW_CHARACTERS = 512 << 20
DEPTH = 100
#: Of a file that is read whole, such as settings.
SMALL_FILE_CHARACTERS = 1 << 20


def too_large() -> InputError:
    return InputError(f"the row is over the limit of {ROW_CHARACTERS:,} characters")


def too_deep() -> InputError:
    return InputError(f"the row is nested over the limit of {DEPTH} levels")


def bounded_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(ROW_CHARACTERS + 1):
        if len(line) > ROW_CHARACTERS:
            raise too_large()
        yield line


def is_too_deep(value: Any, levels: int = DEPTH) -> bool:
    level = [value]
    for _ in range(levels):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inside if isinstance(item, dict | list | tuple)]):
            return False
    return True
