"""Writes a file so that it appears only when it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def atomic_write(path: Path, *, locked: bool = False) -> Iterator[IO[bytes]]:
    """Open a hidden draft beside `path`, which takes its place if the block ends without an error.

    Each process has its own draft. A caller that is the only writer says `locked`: its draft has a fixed
    name, so the next attempt overwrites one that a kill left behind.
    """
    owner = "" if locked else f".{os.getpid()}"
    draft = path.with_name(f".{path.name}{owner}.new")
    file = draft.open("wb")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
