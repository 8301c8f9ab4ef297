"""Output files that appear only when they are whole."""

import gzip
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from rollgym.errors import InputError
from rollgym.runs.folder import CHOICES, SETTINGS, SUMMARY, TRAJECTORIES


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    if path.name in (SETTINGS, TRAJECTORIES, SUMMARY, CHOICES) and (path.parent / SETTINGS).exists():
        raise InputError(f"{path} is part of the run; name another file")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file")
    draft = path.with_name(f".{path.name}.{os.getpid()}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("wb")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def zipped_as_named(file: IO[bytes], path: Path) -> AbstractContextManager[Any]:
    """With no name or time in the gzip header, so that the same content gives the same bytes."""
    return (
        gzip.GzipFile("", "wb", 6, file, mtime=0) if path.name.lower().endswith(".gz") else nullcontext(file)
    )
