"""Streams the rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

from rollgym.errors import InputError
from rollgym.tasks import bounds
from rollgym.tasks.columns import plain_name

_DELIMITERS = ",\t;|"
_TOP_LINES = 20
_HINT = re.compile(r'"?sep=(.)"?\s*')


class TableRows:
    """`place` is the current row's line. `titles` counts the lines that stood above the header."""

    def __init__(self, text: IO[str], names: Collection[str]) -> None:
        """`names` are columns to know the header by."""
        self._lines, self._names = bounds.bounded_lines(text), names
        self.place, self.titles = "line 1", 0

    def __iter__(self) -> Iterator[dict[str, str]]:
        csv.field_size_limit(max(csv.field_size_limit(), bounds.ROW_CHARACTERS))
        top = list(islice(self._lines, _TOP_LINES))
        start, delimiter = self._find_header(top)
        self.titles = sum(
            bool(line.strip(f"{delimiter} \r\n")) and not _HINT.fullmatch(line) for line in top[:start]
        )
        reader, header = _reader(chain(top[start:], self._lines), delimiter), None
        try:
            while True:
                self.place = f"line {start + reader.line_num + 1}"
                if (cells := next(reader, None)) is None:
                    return
                if any(map(str.strip, cells)):
                    if header is None:
                        header = _header(cells)
                    elif list(map(str.strip, cells)) != header:  # as where files were joined
                        yield _row(header, cells)
        except csv.Error as error:
            raise InputError(f"{error}. Is a quote left open, or one inside a cell not doubled?") from None

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """The line and delimiter with the most known names, or else the first line of several cells."""
        hint = _HINT.fullmatch(top[0]) if top else None
        best, found = (0, 0), (0, ",")
        for number, line in list(enumerate(top))[bool(hint) :]:
            for delimiter in hint[1] if hint else _DELIMITERS:
                with suppress(csv.Error):
                    cells = list(filter(str.strip, next(_reader([line], delimiter), [])))
                    known = sum(plain_name(cell) in self._names for cell in cells)
                    # A later line wins by its names alone, or by being the first that is no lone title.
                    later = number > found[0] and best > (0, 0)
                    rank = (known, len(cells))
                    if rank > best and (not later or known > best[0] or best == (0, 1)):
                        best, found = rank, (number, delimiter)
        return found


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _header(cells: list[str]) -> list[str]:
    header = list(map(str.strip, cells))
    if twice := [name for name, count in Counter(map(plain_name, header)).items() if name and count > 1]:
        raise InputError(f"the header names {twice[0]!r} twice")
    return header


def _row(header: list[str], cells: list[str]) -> dict[str, str]:
    if any(map(str.strip, cells[len(header) :])):
        raise InputError(f"{len(cells)} cells under a header of {len(header)}: {header}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name or cell}
