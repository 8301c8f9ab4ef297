"""Streams the rows of a JSONL, JSON, Parquet, CSV or TSV file."""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from rollgym.errors import InputError, first_line

_MAX_CELL = 2**31 - 1
_BATCH_ROWS, _BATCH_BYTES = 64, 4 << 20


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Put the file and line in front of any complaint about this row."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from None


def stem(path: Path) -> str:
    """The file's name without its format and compression suffixes."""
    return Path(path.name.removesuffix(".gz")).stem


def read_rows(path: Path) -> Iterator[Row]:
    if not path.is_file():
        raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    reader = {".parquet": _parquet, ".csv": _table, ".tsv": _table}.get(suffix, _json)
    try:
        for place, fields in reader(path):
            if not isinstance(fields, dict):
                raise InputError(f"{path}, {place}: a row is an object with named fields, not {fields!r:.60}")
            yield Row(f"{path}, {place}", fields)
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, RecursionError) as error:
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as raw:
        data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with io.TextIOWrapper(data, encoding="utf-16" if wide else "utf-8-sig", newline="") as text:
            yield text


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    with _open_text(path) as text:
        first = True
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            whole_file = first and (line.lstrip().startswith("[") or line.strip() == "{")
            first = False
            try:
                value = json.loads(line + text.read() if whole_file else line.rstrip())
            except json.JSONDecodeError as error:
                place = f"line {number + error.lineno - 1}, column {error.colno}"
                raise InputError(f"{path}, {place}: not valid JSON: {error.msg}") from None
            if whole_file and isinstance(value, list):
                yield from ((f"item {n}", item) for n, item in enumerate(value, 1))
            else:
                yield f"line {number}", value


def _table(path: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_MAX_CELL)
    with _open_text(path) as text:
        top = next((line for line in text if line.strip()), "")
        text.seek(0)
        reader = csv.reader(text, delimiter=max(",\t;", key=top.count), skipinitialspace=True, strict=True)
        try:
            lines = (cells for cells in reader if any(map(str.strip, cells)))
            header = [name.strip() for name in next(lines, [])]
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise csv.Error(f"the header names {twice[0]!r} twice")
            for cells in lines:
                if any(cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}: {header}")
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer, a whole row group is read at once, and a row may hold 100 MB of tests.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for group in range(file.num_row_groups) for row in _row_group(file, group))
            yield from ((f"row {n}", row) for n, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file: {first_line(error)}") from None


def _row_group(file: Any, group: int) -> Iterator[Any]:
    sizes = file.metadata.row_group(group)
    fitting = _BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)
    for batch in file.iter_batches(min(max(fitting, 1), _BATCH_ROWS), [group], use_threads=False):
        yield from batch.to_pylist()
