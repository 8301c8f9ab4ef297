"""Streams the rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from rollgym.data import bounds
from rollgym.data.columns import plain_name
from rollgym.errors import InputError

_DELIMITERS = ",\t;|"
_TOP_LINES = 20
_HINT = re.compile(r'"?sep=(.)"?\s*')


class TableRows:
    """`location` is the current row's line. `titles` counts the lines that stood above the header."""

    def __init__(self, text: IO[str], names: Collection[str]) -> None:
        """`names` are columns to know the header by."""
        self._lines = bounds.bounded_lines(text)
        self._names = names
        self.location = "line 1"
        self.titles = 0
        self.delimiter = ","

    def __iter__(self) -> Iterator[dict[str, str]]:
        csv.field_size_limit(max(csv.field_size_limit(), bounds.ROW_CHARACTERS))
        top = list(islice(self._lines, _TOP_LINES))
        start, delimiter = self._find_header(top)
        self.delimiter = delimiter
        self.titles = sum(
            bool(line.strip(f"{delimiter} \r\n")) and not _HINT.fullmatch(line) for line in top[:start]
        )
        # Spaces that start a cell belong to it, as in indented code, unless the header has them too.
        spaced = f"{delimiter} " in "".join(top[start : start + 1])
        header: list[str] = []
        names: set[str] = set()
        for cells in self._cells(chain(top[start:], self._lines), start, delimiter, spaced):
            if not any(map(str.strip, cells)) and (len(header), cells) != (1, [""]):
                continue
            if not header:
                header = _header(cells)
                names = set(map(plain_name, header))
            elif not _repeats(header, names, cells):
                yield _row(header, cells)

    def _cells(self, lines: Iterable[str], before: int, delimiter: str, spaced: bool) -> Iterator[list[str]]:
        """Many TSV files quote nothing, so that a quote in them may be only text."""
        held: list[str] = []

        def holding() -> Iterator[str]:
            for line in lines:
                held.append(line)
                yield line

        reader, tabs = _reader(holding(), delimiter, spaced), 0
        while True:
            self.location = f"line {before + reader.line_num + 1}"
            held.clear()
            try:
                if (cells := next(reader, None)) is None:
                    return
            except csv.Error as error:
                if not (len(held) == 1 and _are_rows(held, tabs)):
                    raise InputError(
                        f"{error}. Is a quote left open, or one inside a cell not doubled?"
                    ) from None
                cells = held[0].rstrip("\r\n").split("\t")
            if len(held) > 1 and _are_rows(held, tabs):
                raise InputError(
                    f"a quote joins {len(held)} lines that each look like a row. "
                    "If they are rows, put that cell in quotes and double its own; or else use JSON lines."
                )
            if delimiter == "\t" and not tabs:
                tabs = max(len(cells) - 1, 0)
            yield cells

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """Its line and delimiter: by known names, or else the first line of several cells."""
        hint = _HINT.fullmatch(top[0]) if top else None
        best, passed = _Guess(0, 0, 0, 0, ","), 0
        for number, line in list(enumerate(top))[bool(hint) :]:
            guesses = (self._guess(number, line, mark) for mark in (hint[1] if hint else _DELIMITERS))
            guess = max(guesses, key=lambda guess: (guess.known, guess.filled))
            if guess.outranks(best, adjacent=not passed):
                best, passed = guess, 0
            elif best.known and line.count('"') % 2:
                break  # what follows lies inside a cell
            else:
                passed += guess.filled > 1
        # Under a lone name, commas are text.
        lone = best.width == 1 and not hint and set(_DELIMITERS).isdisjoint(top[best.line])
        return best.line, "\t" if lone else best.delimiter

    def _guess(self, number: int, line: str, delimiter: str) -> "_Guess":
        cells: list[str] = []
        with suppress(csv.Error):
            cells = next(_reader([line], delimiter), [])
        filled = [column for column, cell in enumerate(cells, 1) if cell.strip()]
        known = sum(plain_name(cell) in self._names for cell in cells)
        return _Guess(known, len(filled), max(filled, default=0), number, delimiter)


class _Guess(NamedTuple):
    """A line, read as a header."""

    known: int
    filled: int
    width: int
    line: int
    delimiter: str

    def outranks(self, earlier: "_Guess", adjacent: bool) -> bool:
        """A row may hold words such as "title" too, but it is no wider than its header."""
        if self.known <= earlier.known:
            return not earlier.known and earlier.filled < min(self.filled, 2)
        if self.width > earlier.width:
            return True
        return adjacent and self.known == self.filled if earlier.known else adjacent or self.known > 1


def _reader(lines: Iterable[str], delimiter: str, spaced: bool = True) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)


def _are_rows(lines: list[str], tabs: int) -> bool:
    """A line that starts with a tab is more likely to be indented code."""
    return tabs > 0 and all(line.count("\t") == tabs and line[0] != "\t" for line in lines)


def _header(cells: list[str]) -> list[str]:
    header = list(map(str.strip, cells))
    if twice := [name for name, count in Counter(map(plain_name, header)).items() if name and count > 1]:
        raise InputError(f"the header names {twice[0]!r} twice")
    return header


def _repeats(header: list[str], names: set[str], cells: list[str]) -> bool:
    """Whether this is the header again, as where files were joined. Under one column it may be a value."""
    if len(header) == 1 or len(cells) != len(header):
        return False
    spelled = []
    for cell in cells:
        spelled.append(plain_name(cell[:200].removeprefix("\ufeff").strip('"')))
        if spelled[-1] not in names:
            return False
    if set(spelled) != names:
        return False
    if spelled != list(map(plain_name, header)):
        raise InputError(f"a second header has the columns in another order than {header}")
    return True


def _row(header: list[str], cells: list[str]) -> dict[str, str]:
    if any(map(str.strip, cells[len(header) :])):
        raise InputError(f"{len(cells)} cells under a header of {len(header)}: {header}")
    named = enumerate(zip(header, cells, strict=False), 1)
    return {name or f"column {number}": cell for number, (name, cell) in named if name or cell}
