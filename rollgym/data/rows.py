"""The one reader of users' data: tasks, corpora, catalogues, responses and settings."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rollgym.data import bounds
from rollgym.data.columns import KNOWN, plain_name, renamed
from rollgym.data.json_rows import JsonRows
from rollgym.data.paths import as_text, expand, open_bytes, read_text, suffix
from rollgym.data.table_rows import TableRows
from rollgym.errors import InputError, first_line

log = logging.getLogger(__name__)
#: For each of our names, the user's column to read it from.
Columns = Mapping[str, str]
_OTHER_FORMATS = {
    b"PK\3\4": "a zip or Excel file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"\x28\xb5\x2f\xfd": "zstd data",
}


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


def read_rows(path: Path, columns: Columns | None = None) -> Iterator[Row]:
    """From a file, a folder or a glob."""
    for file in expand(path):
        with open_bytes(file) as data:
            reader = _reader_for(file, data, columns or {})
            try:
                for fields in reader:
                    if not isinstance(fields, dict):
                        raise InputError(f"a row is an object with named fields, not {fields!r:.60}")
                    if titles := getattr(reader, "titles", 0):
                        _note_titles(file, titles)
                    yield Row(f"{file}, {reader.place}", renamed(fields, columns) if columns else fields)
            except InputError as error:
                raise InputError(f"{file}, {reader.place}: {error}") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """Settings, as YAML or JSON."""
    import yaml

    text = read_text(path)
    try:
        value = None
        with suppress(ValueError):
            value = json.loads(text)  # YAML refuses JSON that is indented with tabs
        value = value or yaml.safe_load(text) or {}
    except RecursionError:
        raise InputError(f"{path}: {bounds.too_deep()}") from None
    except (ValueError, yaml.YAMLError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(
            f"{path}{line}: not valid YAML: {getattr(error, 'problem', first_line(error))}"
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must be a mapping of names to values")
    return value


def _reader_for(path: Path, data: Any, columns: Columns) -> Any:
    start = data.peek(4)[:4]
    if start == b"PAR1" or suffix(path) == ".parquet":
        from rollgym.data.parquet_rows import ParquetRows

        return ParquetRows(data)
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
