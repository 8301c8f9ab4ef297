"""Opens the files that users name for a command's results."""

import gzip
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from rollgym.data.atomic import atomic_write
from rollgym.errors import InputError
from rollgym.runs.folder import CHOICES, SETTINGS, SUMMARY, TRAJECTORIES


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that appears only when it is whole. A run's own files are refused."""
    if path.name in (SETTINGS, TRAJECTORIES, SUMMARY, CHOICES) and (path.parent / SETTINGS).exists():
        raise InputError(f"{path} is part of the run; name another file")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(atomic_write(path))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        yield file


def gzip_if_named(file: IO[bytes], path: Path) -> AbstractContextManager[Any]:
    """Compress what is written to `file` if `path` ends in .gz.

    The gzip header holds no name or time, so the same content gives the same bytes.
    """
    if path.name.lower().endswith(".gz"):
        return gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0)
    return nullcontext(file)
