"""Finds the data files that a path stands for, and opens them as text."""

import glob
import gzip
import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rollgym.data import bounds
from rollgym.errors import InputError, first_line

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
#: A folder with this file is one task, in Harbor's format. The file stands for it, as a single row.
TASK_FILE = "task.toml"
_DATASET_INFO = "dataset_info.json"
_DIGESTED_BYTES, _STRETCHES = 256 << 20, 256
# The least that is worth a read.
_STRETCH_BYTES = 4096


def suffix(path: Path) -> str:
    """That of the format, under any compression."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem(path: Path) -> str:
    """The file's name without its format and compression suffixes."""
    return Path(path.name[:-3] if path.name.lower().endswith(".gz") else path.name).stem


def expand(path: Path) -> list[Path]:
    """A file, the data files under a folder, or those that a glob matches, in order of name."""
    path = path.expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = list(_data_files(path))
        why = f"the folder has no {', '.join(SUFFIXES)} file"
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207  (the pattern may be absolute)
        files = (match / TASK_FILE if match.is_dir() else match for match in matches)
        found = sorted(file for file in files if file.is_file())
        why = "not a regular file" if path.exists() else "no such file"
    if not found:
        raise InputError(f"{path}: {why}")
    return found


def is_saved_dataset(folder: Path) -> bool:
    """Whether `datasets` wrote the folder with `save_to_disk`."""
    return (folder / "state.json").is_file() and (folder / _DATASET_INFO).is_file()


def is_shard(path: Path) -> bool:
    """A saved data set is one source, numbered through, however many files it was cut into."""
    return path.suffix == ".arrow" and is_saved_dataset(path.parent)


def _data_files(folder: Path) -> Iterator[Path]:
    if _is_task(folder):
        yield folder / TASK_FILE
        return
    if is_saved_dataset(folder):
        # The folder also holds the caches of `map` and `filter`, which are Arrow files too.
        yield from (folder / name for name in _listed(folder / "state.json", "_data_files"))
        return
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        if len(splits) > 1:
            raise InputError(
                f"{folder} holds the splits {', '.join(splits)}; name one, as in {folder / splits[0]}"
            )
        for split in splits:
            yield from _data_files(folder / split)
        return
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {first_line(error)}") from None
    if any(map(_is_task, children)):
        yield from _task_files(children)
        return
    for child in children:
        if child.name.startswith(".") or child.name == _DATASET_INFO:
            continue
        if child.is_dir() and not child.is_symlink():
            yield from _data_files(child)
        elif suffix(child) in SUFFIXES and child.is_file():
            yield child


def _is_task(folder: Path) -> bool:
    if (folder / TASK_FILE).is_file():
        return True
    if (folder / "instruction.md").is_file() and (folder / "tests").is_dir():
        raise InputError(f"{folder} has an instruction.md, but no {TASK_FILE}")
    return False


def _task_files(children: Sequence[Path]) -> Iterator[Path]:
    """Other files beside task folders describe them, and are no rows."""
    for child in children:
        if child.name.startswith(".") or not child.is_dir():
            continue
        if _is_task(child):
            yield child / TASK_FILE
        elif not child.is_symlink():
            yield from _task_files(sorted(child.iterdir()))


def _listed(manifest: Path, key: str) -> list[str]:
    """The names of a saved data set's files or splits."""
    text = read_text(manifest)
    try:
        return [str(item["filename"] if isinstance(item, dict) else item) for item in json.loads(text)[key]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(f"{manifest} is damaged: it has no list of `{key}`") from None


def fingerprint_of(path: Path) -> str:
    """Of a large file, only the size and 64 stretches are read."""
    digest = hashlib.sha256()
    for part in expand(path):
        digest.update(str(size := part.stat().st_size).encode())
        with part.open("rb") as file:
            for start in range(0, size, max(1 << 20, size // 64)):
                file.seek(start)
                digest.update(file.read(1 << 20))
    return digest.hexdigest()[:24]


def content_digest(files: Sequence[Path]) -> str:
    """A digest of some files' content, which is quick even for tens of gigabytes.

    A file that is over its share of 256 MB is known by its size and by up to 256 stretches, its end included.
    """
    digest, share = hashlib.sha256(), max(2 * _STRETCH_BYTES, _DIGESTED_BYTES // max(len(files), 1))
    for path in files:
        digest.update(str(size := path.stat().st_size).encode())
        with path.open("rb") as file:
            if size <= share:
                digest.update(hashlib.file_digest(file, "sha256").digest())
                continue
            stretches = min(_STRETCHES, share // _STRETCH_BYTES)
            length = min(share // stretches, 1 << 16)
            for number in range(stretches):
                file.seek(number * (size - length) // (stretches - 1))
                digest.update(file.read(length))
    return digest.hexdigest()[:16]


def weights_digest(model: str | None) -> str | None:
    """A digest of a model's weights, or None unless its name is a folder on this machine."""
    if not (model and Path(model).is_dir()):
        return None
    patterns = ("*.safetensors", "*model*.bin", "*.gguf", "config.json", "adapter_config.json")
    return content_digest(sorted(path for pattern in patterns for path in Path(model).glob(pattern)))


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Unzipped. What goes wrong in reading it becomes an `InputError`."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {first_line(error)}") from None


def as_text(data: io.BufferedReader | gzip.GzipFile) -> IO[str]:
    """The one place where a user's bytes become text: UTF-8, UTF-16 or UTF-32, with line ends as they are."""
    return io.TextIOWrapper(data, encoding=json.detect_encoding(data.peek(4)), newline="")


def read_text(path: Path) -> str:
    """The whole of a small file, such as settings or a checker's source."""
    with open_bytes(path.expanduser()) as data:
        text = as_text(data).read(bounds.SMALL_FILE_CHARACTERS + 1)
    if len(text) > bounds.SMALL_FILE_CHARACTERS:
        raise InputError(f"{path} is over the limit of {bounds.SMALL_FILE_CHARACTERS:,} characters")
    return text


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
