"""Passages: read from a user's corpus, and kept on disk behind an offset table."""

import json
import os
from array import array
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollgym.core.task import valid_text
from rollgym.data.columns import ID, pick, plain_name, to_name
from rollgym.data.json_rows import load_json
from rollgym.data.paths import atomic_write
from rollgym.data.rows import Columns, read_rows
from rollgym.errors import InputError

PASSAGES, OFFSETS = "passages.jsonl", "offsets.npy"
_REPORT_EVERY = 10_000


class Passage(msgspec.Struct, frozen=True):
    id: str
    #: In Search-R1's layout: the quoted title, a newline, the text.
    contents: str


def contents_of(fields: Mapping[str, Any]) -> str:
    """A passage in Search-R1's layout, whose first line is its title."""
    title = pick(fields, ("title",))
    if (contents := pick(fields, ("contents",))) is not None:
        first_line = str(contents).partition("\n")[0]
        if title is None or _bare(first_line) == _bare(str(title)):
            return str(contents)
        return f'"{title}"\n{contents}'
    text = pick(fields, ("text",))
    # An empty passage keeps its place, since an index's vectors go by position.
    if text is None and not {"contents", "text"} & set(map(plain_name, fields)):
        raise InputError(f"a passage needs `contents`, or `title` and `text`; found {', '.join(fields)}")
    return f'"{"" if title is None else title}"\n{"" if text is None else text}'


def _bare(title: str) -> str:
    return title.strip().strip('"')


def to_passage(fields: Mapping[str, Any], position: int) -> Passage:
    return Passage(to_name(pick(fields, ID, position)), valid_text(contents_of(fields)))


def copy_passages(corpus: Path, columns: Columns, folder: Path, progress: Callable[[int], None]) -> None:
    offsets = array("q", [0])
    with (folder / PASSAGES).open("wb") as file:
        for position, row in enumerate(read_rows(corpus, columns)):
            with row.blame():
                line = msgspec.json.encode(to_passage(row.fields, position))
            offsets.append(offsets[-1] + file.write(line + b"\n"))
            if position % _REPORT_EVERY == 0:
                progress(position)
        file.flush()
        os.fsync(file.fileno())
    save_array(folder / OFFSETS, offsets)


def is_plain_lines(corpus: Path) -> bool:
    """Whether passages can be read from the file itself, by offset."""
    if not corpus.is_file():
        return False
    with corpus.open("rb") as file:
        first = file.readline(1 << 20)
    return first.startswith(b"{") and first.rstrip().endswith(b"}")


def locate_passages(corpus: Path, folder: Path, progress: Callable[[int], None]) -> None:
    """The offset table alone. Each line is checked now, so that none can fail a search later."""
    offsets, at = array("q"), 0
    with corpus.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                try:
                    to_passage(_fields(load_json(line)), 0)
                except ValueError as error:
                    raise InputError(f"{corpus}, line {number}: {error}") from None
                offsets.append(at)
            at += len(line)
            if number % _REPORT_EVERY == 0:
                progress(number)
    save_array(folder / OFFSETS, offsets + array("q", [at]))


def save_array(path: Path, values: Any) -> None:
    """The file appears only when it is whole."""
    with atomic_write(path, locked=True) as file:
        np.save(file, np.asarray(values))


class PassageStore:
    """Reads and does not map, so that the corpus is never part of the process's resident memory."""

    def __init__(self, folder: Path, corpus: Path | None = None) -> None:
        self._offsets = np.load(folder / OFFSETS, mmap_mode="r")
        path = corpus or folder / PASSAGES
        if path.stat().st_size != self._offsets[-1]:
            raise ValueError(f"{path} does not match {OFFSETS}")
        self._file = path.open("rb", buffering=0)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: int) -> Passage:
        """From one thread at a time."""
        start, end = self._offsets[position : position + 2].tolist()
        self._file.seek(start)
        return to_passage(_fields(json.loads(self._file.read(end - start))), position)

    def texts(self, start: int, count: int) -> Iterator[str]:
        return (self[position].contents for position in range(start, min(start + count, len(self))))

    def close(self) -> None:
        self._file.close()


def _fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError("a row is an object with named fields")
    return row
