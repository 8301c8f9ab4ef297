"""Passages: read from a user's corpus, and kept on disk behind an offset table."""

import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollgym.errors import InputError
from rollgym.tasks.columns import ID, pick, to_name
from rollgym.tasks.rows import read_rows


def contents_of(fields: Mapping[str, Any]) -> str:
    """A passage in Search-R1's layout: the quoted title, a newline, the text."""
    if (contents := pick(fields, ("contents",))) is not None:
        return str(contents)
    if (text := pick(fields, ("text",))) is not None:
        return f'"{pick(fields, ("title",), "")}"\n{text}'
    raise InputError(f"a passage needs `contents`, or `title` and `text`; found {', '.join(fields)}")


def read_corpus(path: Path) -> Iterator[dict[str, str]]:
    for index, row in enumerate(read_rows(path)):
        with row.blame():
            passage = {"id": to_name(pick(row.fields, ID, index)), "contents": contents_of(row.fields)}
        yield passage


class PassageStore:
    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        with (folder / "passages.jsonl").open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(self._data) != self._offsets[-1]:
            raise ValueError("passages.jsonl does not match offsets.npy")

    @staticmethod
    def write(passages: Iterable[dict[str, str]], folder: Path) -> int:
        offsets = [0]
        with (folder / "passages.jsonl").open("wb") as file:
            for passage in passages:
                offsets.append(offsets[-1] + file.write(json.dumps(passage).encode() + b"\n"))
        np.save(folder / "offsets.npy", np.array(offsets, dtype=np.int64))
        return len(offsets) - 1

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: int) -> str:
        start, end = self._offsets[position : position + 2]
        return str(json.loads(self._data[start:end])["contents"])

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
