"""The one reader of users' data: tasks, corpora, catalogues and responses."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rollgym.core.task import FOLDER
from rollgym.data.columns.names import ANSWER, KNOWN, plain_name, renamed
from rollgym.data.json_rows import JsonRows
from rollgym.data.paths import TASK_FILE, as_text, expand, open_bytes, suffix
from rollgym.data.table_rows import TableRows
from rollgym.errors import InputError

log = logging.getLogger(__name__)
#: For each of our names, the user's column to read it from.
Columns = Mapping[str, str]
_ARROW_STARTS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_OTHER_FORMATS = {
    b"PK\3\4": "a zip or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "zstd data",
}


class Row(NamedTuple):
    location: str
    fields: dict[str, Any]
    #: That of its table. None for a row of JSON or Parquet.
    delimiter: str | None = None

    @property
    def decimal_commas(self) -> bool:
        """Whether it comes from a table with semicolons, where a number's comma is likely its point."""
        return self.delimiter == ";"

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Put the file and line in front of any complaint about this row."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.location}: {error}") from None


def read_rows(path: Path, columns: Columns | None = None) -> Iterator[Row]:
    """From a file, a folder or a glob."""
    for file in expand(path):
        if file.name == TASK_FILE:
            yield Row(str(file.parent), {FOLDER: str(file.parent.absolute())})
            continue
        with open_bytes(file) as data:
            reader = _reader_for(file, data, columns or {})
            try:
                for fields in reader:
                    if not isinstance(fields, dict):
                        raise InputError(f"a row is an object with named fields, not {fields!r:.60}")
                    is_table = isinstance(reader, TableRows)
                    if is_table and reader.titles:
                        _note_titles(file, reader.titles)
                    yield Row(
                        f"{file}, {reader.location}",
                        renamed(fields, columns) if columns else fields,
                        reader.delimiter if is_table else None,
                    )
            except InputError as error:
                raise InputError(f"{file}, {reader.location}: {error}") from None


def _reader_for(path: Path, data: Any, columns: Columns) -> Any:
    start = data.peek(4)[:4]
    is_parquet = start == b"PAR1" or suffix(path) == ".parquet"
    if is_parquet or suffix(path) in (".arrow", ".feather") or data.peek(8).startswith(_ARROW_STARTS):
        from rollgym.data.arrow_rows import ArrowRows

        answers = {*ANSWER, *(plain_name(columns[ours]) for ours in columns if plain_name(ours) in ANSWER)}
        return ArrowRows(data, "Parquet" if is_parquet else "Arrow", answers)
    if start in _OTHER_FORMATS:
        raise InputError(f"{path} is {_OTHER_FORMATS[start]}; save it as JSON lines, CSV or Parquet")
    if data.peek(262)[257:262] == b"ustar":
        raise InputError(f"{path} is a tar archive; unpack it, as with `tar -xOf ARCHIVE > corpus.jsonl`")
    looks_like_json = data.peek(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"[", b"")
    if suffix(path) in (".csv", ".tsv") or not (looks_like_json or "json" in suffix(path)):
        return TableRows(as_text(data), KNOWN | set(map(plain_name, columns.values())))
    return JsonRows(as_text(data))


@cache
def _note_titles(path: Path, count: int) -> None:
    """Once, though a file is read several times."""
    log.warning("%s: skipped %d line%s above the header", path, count, "s" * (count > 1))
