"""Opens the files that users name for a command's results. None may take the place of an input.

Each kind of result has its own suffixes, so code and settings are safe by their names too.
"""

import gzip
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from rollgym.data.paths import SUFFIXES, atomic_write, expand, fingerprint_of, suffix
from rollgym.data.rows import read_rows
from rollgym.errors import InputError
from rollgym.retrieval.index import MANIFEST, read_manifest
from rollgym.runs.description import RUN_FILE, read_description
from rollgym.runs.folder import CHOICES, SUMMARY, TRAJECTORIES
from rollgym.runs.recording import SUPERSEDED

_OWN_FILES = (RUN_FILE, TRAJECTORIES, SUMMARY, CHOICES, SUPERSEDED)
_SCORES = "scores"
_DELETE_FIRST = "name another file, or delete this one first"
_EXPORTED = {"task_id", "source", "sample", "status", "reward"}


def check_output(path: Path, given: Any = (), runs: Iterable[Path] = ()) -> None:
    """Refuse a place for results that holds an input. Every command that writes a file calls this first.

    `given` holds the command's other arguments, in any nesting. `runs` are the folders that it reads.
    """
    # Resolved first, since `new/../tasks.jsonl` comes to exist when its folders are made.
    real = path.resolve()
    in_run = real.parent.parent if real.parent.name == _SCORES else real.parent
    if (real.name in _OWN_FILES or in_run != real.parent) and (in_run / RUN_FILE).exists():
        raise InputError(f"{path} is part of the run; name another file")
    if not real.exists():
        return
    if not real.is_file():
        raise InputError(f"{path} is not a regular file")
    if _is_named(real, given, Path()):
        raise InputError(f"{path} is an input; name another file")
    for folder in runs:
        if (folder / RUN_FILE).exists():  # verl's dumps have none
            _check_against_run(path, real, folder)


def _check_against_run(path: Path, real: Path, folder: Path) -> None:
    if _is_named(real, [*_OWN_FILES, _SCORES], folder):  # which may be links
        raise InputError(f"{path} is part of the run; name another file")
    description = read_description(folder)
    origin, routes = description.origin, description.routes.values()
    named = [
        origin.task_files,
        origin.shape,
        origin.group_shape,
        [(r.options, r.origin.env, r.origin.calls, r.origin.shape, r.origin.group_shape) for r in routes],
    ]
    model = description.known.model
    is_script = model.startswith("script:") and model == f"script:{fingerprint_of(real)}"
    if is_script or _is_named(real, named, Path(origin.directory or "")):
        raise InputError(f"{path} is an input of the run {folder}; name another file")
    # The run may not list its inputs, or may have been copied with them to another place.
    unsure = origin.directory is None or real.name in _file_names(named)
    if unsure and suffix(path) in SUFFIXES and not _is_replaceable(real):
        raise InputError(f"{path} may be an input of the run {folder}; {_DELETE_FIRST}")


def check_holds_no_other_data(path: Path) -> None:
    """Episodes take the place only of an earlier export, since any other data may be some run's input."""
    if path.is_file() and not _is_replaceable(path):
        raise InputError(f"{path} is no export of episodes, and may be an input; {_DELETE_FIRST}")


def _texts(names: Any) -> Iterator[str]:
    if isinstance(names, dict):
        names = list(names.values())
    if isinstance(names, list | tuple):
        yield from (text for name in names for text in _texts(name))
    elif names and isinstance(names, str | Path):
        yield from filter(None, (str(names), str(names).rpartition(":")[0]))  # as in file.py:Class


def _file_names(names: Any) -> set[str]:
    return {Path(text).name for text in _texts(names)}


def _is_named(file: Path, names: Any, directory: Path) -> bool:
    """Whether any text in `names` stands for the file, as a path from `directory`."""
    for name in _texts(names):
        with suppress(OSError, ValueError, RuntimeError):  # an option's text need not be a path at all
            if any(
                other.exists() and file.samefile(other)
                for other in _files(directory / Path(name).expanduser())
            ):
                return True
    return False


def _files(path: Path) -> Iterator[Path]:
    yield from expand(path)
    if (path / MANIFEST).is_file() and (corpus := read_manifest(path).corpus):  # an index reads it in place
        yield Path(corpus)


def _is_replaceable(file: Path) -> bool:
    """Whether a data file holds no rows or an earlier export of episodes, and so is no run's input."""
    with suppress(InputError):
        return all(row.fields.keys() >= _EXPORTED for row in islice(read_rows(file), 1))
    return True


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that appears only when it is whole."""
    check_output(path)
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


def write_output(path: Path, text: str) -> None:
    with open_output(path) as file:
        file.write(text.encode(errors="replace"))
