"""Files that grow by one JSON line at a time.

A writer that is killed, or is still at work, leaves a torn line: one with no newline that does not decode.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Generic, NamedTuple, TypeVar

import msgspec

from rollgym.errors import InputError

T = TypeVar("T")
_DECODING_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)
_READ_BUFFER = 1 << 20
_SEARCH_BLOCK = 1 << 16


class Damaged(InputError):
    """A file's lines are not as they were written: one is whole yet wrong, or some are missing."""


class Line(NamedTuple, Generic[T]):
    number: int
    #: Where the line starts in the file, in bytes.
    offset: int
    #: None for a torn line.
    value: T | None


def read_json_lines(
    path: Path, decode: Callable[[bytes], T], *, torn_anywhere: bool = False, start: int = 0
) -> Iterator[Line[T]]:
    """Decode each line that is not blank. A missing file has no lines.

    Only the last line may be torn, unless `torn_anywhere` says that writers go on after one.
    `start` is the offset of the first line to read, from which the lines are then numbered.
    """
    if not path.exists():
        return
    with path.open("rb", buffering=_READ_BUFFER) as file:
        offset = file.seek(start)
        for number, data in enumerate(file, 1):
            if not data.isspace():
                try:
                    value = decode(data)
                except _DECODING_ERRORS as error:
                    if data.endswith(b"\n") and not torn_anywhere:
                        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
                        raise Damaged(f"{path}, line {number}: {why}") from None
                    value = None
                yield Line(number, offset, value)
            offset += len(data)


def mend_last_line(file: IO[bytes], decode: Callable[[bytes], object]) -> None:
    """Make a file that is open as "a+b" end in a newline, so that the next line stands alone.

    A torn line is cut off. One that lacks only its newline is kept.
    """
    start = file.seek(_after_last_newline(file))
    if not (tail := file.read()):
        return
    try:
        decode(tail)
    except _DECODING_ERRORS:
        file.truncate(start)
    else:
        file.write(b"\n")
        file.flush()


def _after_last_newline(file: IO[bytes]) -> int:
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _SEARCH_BLOCK))
        newline = file.read(end - start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        end = start
    return 0
