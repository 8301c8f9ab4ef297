"""Results that are costly to get, kept in a run folder as JSON lines."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from rollgym.errors import InputError
from rollgym.runs.json_lines import read_json_lines

log = logging.getLogger(__name__)
FORMAT = 1


class CacheLine(msgspec.Struct):
    format: int


LineT = TypeVar("LineT", bound=CacheLine)


class CacheFile:
    """`holds` names the results in a warning. With `replace`, the first new line empties the file."""

    def __init__(self, path: Path, holds: str, *, replace: bool = False) -> None:
        self._path, self._holds, self._replace = path, holds, replace
        self._is_writable = True

    def read(self, kind: type[LineT]) -> Iterator[LineT]:
        """A torn line is left out, so its result is computed again."""
        for _, _, line in read_json_lines(self._path, msgspec.json.Decoder(kind).decode, torn_anywhere=True):
            if line is None:
                continue
            if line.format != FORMAT:
                raise InputError(f"{self._path} has format {line.format}, and this rollgym reads {FORMAT}")
            yield line

    def append(self, line: CacheLine) -> None:
        try:
            if self._is_writable:
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("wb" if self._replace else "ab") as file:
                    self._replace = False
                    # The newline comes first, to end whatever a kill left.
                    file.write(b"\n" + msgspec.json.encode(line))
        except OSError as error:
            self._is_writable = False
            log.warning("%s are not being cached in %s: %s", self._holds, self._path.parent, error.strerror)
