"""The children's working folders. They are emptied and used again, each with its Landlock rules."""

import os
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from .confine import Confinement
from .wire import SERVERS_FOLDER_MODE

_HIDDEN_FOLDERS = 4096


class Folder(NamedTuple):
    path: str
    ruleset: int | None


def make_hidden(root: str) -> list[str]:
    """Make all the folders now, under random names, and then close `root` to listing and to changes.

    Without Landlock, this is what keeps a child out of the others' folders.
    """
    paths = [f"{root}/{os.urandom(12).hex()}" for _ in range(_HIDDEN_FOLDERS)]
    for path in paths:
        os.mkdir(path, 0o700)
    os.chmod(root, 0o100)
    return paths


class Folders:
    def __init__(self, root: str, confinement: Confinement, ready: list[str]) -> None:
        self._root, self._confinement = root, confinement
        self._free = [Folder(path, None) for path in ready]
        self._numbers = count()

    def take(self) -> Folder:
        if self._free:
            return self._free.pop()
        path = f"{self._root}/{next(self._numbers)}"
        os.mkdir(path, SERVERS_FOLDER_MODE)
        return Folder(path, self._confinement.ruleset(path))

    def give_back(self, folder: Folder, *, used: bool) -> None:
        if not used or _empty(folder.path):
            self._free.append(folder)
        elif folder.ruleset is not None:
            os.close(folder.ruleset)

    def remove(self) -> None:
        _empty(self._root)
        with suppress(OSError):
            os.rmdir(self._root)


def size(path: str) -> int:
    total = 0
    for _, _, files, folder in os.fwalk(path):
        for name in files:
            with suppress(OSError):
                total += os.stat(name, dir_fd=folder, follow_symlinks=False).st_size
    return total


def _empty(path: str) -> bool:
    # Not shutil.rmtree, which would load three compression libraries into every child.
    try:
        for _, folders, files, parent in os.fwalk(path, topdown=False):
            for name in files:
                os.unlink(name, dir_fd=parent)
            for name in folders:
                os.rmdir(name, dir_fd=parent)
        return not os.listdir(path)
    except OSError:
        return False
