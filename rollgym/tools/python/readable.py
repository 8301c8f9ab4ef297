"""Which of the machine's files a sandboxed program may read. Landlock and bubblewrap both follow this."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")
_DATA = ("/usr/lib/locale", "/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/localtime")


class Readable:
    """The standard library, shared libraries and the paths in `more`.

    Packages are installed inside those too, as in `/usr/lib/python3/dist-packages` or the standard
    library's own `site-packages`. So some folders are hidden, and the innermost rule for a path holds.
    """

    def __init__(self, more: Iterable[str]) -> None:
        entire = set(map(Path, more))
        stdlib, prefix = Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix)
        libraries = {*map(Path, _LIBRARIES), prefix / "lib", prefix / sys.platlibdir}
        compiled = [Path(entry) for entry in sys.path if Path(entry).name == "lib-dynload"]
        #: As they are spelled, which may be through links.
        self.named = {*libraries, stdlib, *compiled, *map(Path, _DATA), *entire}
        self.stdlib, roots = stdlib.resolve(), _real(libraries)
        for folder in map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
            if folder.is_absolute():
                self.named.update([folder / file.name for file in _entries(folder) if _is_library(file.name)])

        subfolders = (Path(entry) for root in roots for entry in _entries(root) if _is_folder(entry))
        unneeded = (path for path in subfolders if not any(_is_library(e.name) for e in _entries(path)))
        installed = (
            *sys.path,
            *site.getsitepackages([sys.prefix, sys.base_prefix]),
            f"{stdlib}/site-packages",
        )
        hidden = {
            *unneeded,
            *(path for path in _real(map(Path, installed)) if entire.isdisjoint(path.parents)),
        }
        #: Whether each path is readable, with what lies in it. Outer paths come first.
        self.rules: dict[Path, bool] = {}
        wanted = dict.fromkeys(hidden, False)
        wanted |= dict.fromkeys(_real(self.named), True)
        for path in sorted(wanted):
            if wanted[path] != self.allows(path):
                self.rules[path] = wanted[path]

    def allows(self, path: Path) -> bool:
        return next((self.rules[place] for place in (path, *path.parents) if place in self.rules), False)

    def whole(self) -> list[str]:
        """Files and folders that are readable throughout, since Landlock cannot leave out a part."""
        hidden = {path for path, allowed in self.rules.items() if not allowed}
        partial = {parent for path in hidden for parent in path.parents}

        def split(path: Path) -> Iterator[str]:
            if path not in partial:
                yield str(path)
                return
            for entry in _entries(path):
                # A link needs no rule: its target's holds.
                if not entry.is_symlink() and Path(entry) not in hidden:
                    yield from split(Path(entry))

        return [part for path, allowed in self.rules.items() if allowed for part in split(path)]


def _real(paths: Iterable[Path]) -> set[Path]:
    return {Path(os.path.realpath(path)) for path in paths if os.path.exists(path)}  # noqa: PTH110  (it never raises)


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)


def _is_library(name: str) -> bool:
    return name.endswith(".so") or ".so." in name
