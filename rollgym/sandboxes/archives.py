"""Folders as digests and as tar archives, which is how files enter and leave a container."""

import hashlib
import io
import posixpath
import tarfile
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from rollgym.errors import InputError
from rollgym.sandboxes.container import MOST_BYTES, ContainerBroken


class File(NamedTuple):
    """A file's content, or where a link leads. With neither, a folder."""

    content: bytes | None = None
    link: str | None = None
    mode: int = 0o755


#: By path, with no slash in front.
Files = Mapping[str, File]


def walk(folder: Path) -> Iterator[Path]:
    """All that is under a folder, in a fixed order. Links are not followed."""
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from walk(path)


def folder_digest(folder: Path) -> str:
    """Of every name, content and permission to execute. An unchanged file is read once by a process."""
    digest = hashlib.sha256()
    for path in walk(folder):
        status, content = path.lstat(), ""
        if path.is_symlink():
            content = str(path.readlink())
        elif path.is_file():
            content = _file_digest(path, status.st_size, status.st_ctime_ns)
        digest.update(ascii((str(path.relative_to(folder)), status.st_mode & 0o100, content)).encode())
    return digest.hexdigest()[:24]


@lru_cache(1 << 16)
def _file_digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_folder(folder: Path, at: str) -> dict[str, File]:
    """The folder's files, as they will stand under the path `at`."""
    files = {at: File()}
    for path in walk(folder):
        name, mode = f"{at}/{path.relative_to(folder).as_posix()}", path.lstat().st_mode & 0o777
        if path.is_symlink():
            files[name] = File(link=str(path.readlink()))
        elif path.is_dir():
            files[name] = File()
        elif path.is_file():
            files[name] = File(path.read_bytes(), mode=mode | 0o644)
        else:
            raise InputError(f"{path} is neither a file nor a folder")
    return files


def pack(files: Files) -> bytes:
    data, now = io.BytesIO(), int(time.time())
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, file in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size, entry.mtime = file.mode, len(file.content or b""), now
            if file.link is not None:
                entry.type, entry.linkname = tarfile.SYMTYPE, file.link
            elif file.content is None:
                entry.type = tarfile.DIRTYPE
            archive.addfile(entry, io.BytesIO(file.content or b""))
    return data.getvalue()


def unpack(data: bytes) -> dict[str, File]:
    """The files, folders and links of an archive that a container wrote. A damaged one has none."""
    files: dict[str, File] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for entry in archive:
                name, mode = plain_path(entry.name), entry.mode & 0o777
                if entry.issym():
                    files[name] = File(link=entry.linkname)
                elif entry.isdir():
                    files[name] = File(mode=mode)
                elif entry.islnk() and plain_path(entry.linkname) in files:
                    files[name] = files[plain_path(entry.linkname)]
                # A sparse file could claim any size.
                elif entry.isfile() and not entry.issparse() and (content := archive.extractfile(entry)):
                    files[name] = File(content.read(), mode=mode)
    except tarfile.TarError:
        return {}
    # Each hard link becomes a copy, so a small archive could stand for any size.
    if sum(len(file.content or b"") for file in files.values()) > MOST_BYTES:
        raise ContainerBroken(f"the files to copy out of the container have over {MOST_BYTES >> 20} MB")
    return files


def plain_path(path: str) -> str:
    """As a key of `Files`."""
    return posixpath.normpath(f"/{path.lstrip('/')}")[1:]


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
