"""Finds the files of the installed packages that a sandboxed program may use.

No other package is readable, since some ship a benchmark's answers.
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib import metadata
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from rollgym.errors import InputError

#: Those that are installed are always readable.
COMMON = ("numpy", "scipy", "sympy", "mpmath", "pandas", "networkx", "sortedcontainers", "pytest")


class Packages:
    """The common packages and the `named` ones, each with those that it depends on.

    A name is the one that pip installs, or the one that Python imports.
    """

    def __init__(self, named: Iterable[str]) -> None:
        #: The file or folder of each module, by its full name. Modules inside a package are not listed.
        self.modules: dict[str, str] = {}
        #: The metadata folder of each distribution.
        self.metadata: dict[str, str] = {}
        #: All that must be readable.
        self.paths: set[str] = set()
        self._seen: set[tuple[str, str]] = set()
        for name in named:
            self._add_named(name)
        for name in COMMON:
            self._add_distribution(name)

    def has(self, module: str) -> bool:
        """Whether a program can import this top-level module."""
        return module in self.modules or module in sys.stdlib_module_names

    def _add_named(self, name: str) -> None:
        if distribution := _distribution(name):
            if _record(distribution) is None and not any(map(is_installed, _import_names(distribution))):
                raise InputError(
                    f"the sandbox cannot find the code of {name!r}; name it as Python imports it"
                )
            self._add_distribution(name)
        elif not is_installed(name):
            raise InputError(f"the sandbox's `packages` names {name!r}, which is not installed")
        elif not self.has(name):
            for owner in metadata.packages_distributions().get(name, ()):
                self._add_distribution(owner)
            if not self.has(name):
                self._add_module(name)

    def _add_distribution(self, name: str, extra: str = "") -> None:
        name = canonicalize_name(name)
        if (name, extra) in self._seen or (distribution := _distribution(name)) is None:
            return
        self._seen.add((name, extra))
        if not extra:
            self._add_files(name, distribution)
        for required in _requirements(distribution, extra):
            for its_extra in ("", *required.extras):
                self._add_distribution(required.name, its_extra)

    def _add_files(self, name: str, distribution: metadata.Distribution) -> None:
        if folder := getattr(distribution, "_path", None):
            self.metadata[name] = os.path.realpath(folder)
            self.paths.add(self.metadata[name])
        if (files := _record(distribution)) is None:
            for module in _import_names(distribution):
                self._add_module(module)
        else:
            self._add_own(Path(str(distribution.locate_file(""))).resolve(), files, "")

    def _add_own(self, folder: Path, files: list[str], prefix: str) -> None:
        """Distributions share site-packages, and also namespace packages such as `google`."""
        for entry, inside in _by_first_part(files).items():
            path = folder / entry
            module = entry if inside else _module_name(entry)
            if module.isidentifier() and module != "__pycache__":
                self.modules[prefix + module] = str(path)
            if "__init__.py" in inside or _is_all_of(path, inside):
                self.paths.add(str(path))
            else:
                self._add_own(path, inside, f"{prefix}{entry}.")

    def _add_module(self, name: str) -> None:
        """Only the module, and not the checkout around it."""
        if is_installed(name) and (spec := find_spec(name)):
            places = list(spec.submodule_search_locations or ([spec.origin] if spec.origin else []))
            if places := [os.path.realpath(place) for place in places if Path(place).exists()]:
                self.modules[name] = places[0]
                self.paths.update(places)


def find_packages(named: str | Iterable[str]) -> Packages:
    """Remembered until something is installed, since reading the metadata takes longer than many tests."""
    names = named.replace(",", " ").split() if isinstance(named, str) else named
    folders = map(Path, filter(os.path.exists, sys.path))
    return _found(tuple(names), tuple((folder.absolute(), folder.stat().st_mtime_ns) for folder in folders))


@lru_cache(16)
def _found(names: tuple[str, ...], _installed: object) -> Packages:
    return Packages(names)


def is_installed(module: str) -> bool:
    """Whether this process could import a top-level module. It is not imported."""
    try:
        return module.isidentifier() and find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def _distribution(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None) if name else None


def _record(distribution: metadata.Distribution) -> list[str] | None:
    """Its files in site-packages. None if it lists none, as Debian's do not, or is an editable install."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    record = distribution.read_text("RECORD")
    if not record or origin.get("dir_info", {}).get("editable"):
        return None
    # `distribution.files` takes a hundred times as long.
    files = (line.rsplit(",", 2)[0].strip('"') for line in record.splitlines())
    return [file for file in files if file and not file.startswith(("../", "/"))]


def _import_names(distribution: metadata.Distribution) -> list[str]:
    listed = (distribution.read_text("top_level.txt") or "").split()
    return listed or [canonicalize_name(distribution.name).replace("-", "_")]


def _requirements(distribution: metadata.Distribution, extra: str) -> Iterator[Requirement]:
    for line in distribution.requires or ():
        if not extra and "extra ==" in line:  # most lines, and slow to parse
            continue
        try:
            required = Requirement(line)
        except InvalidRequirement:
            continue
        if required.marker is None or required.marker.evaluate({"extra": extra}):
            yield required


def _by_first_part(files: list[str]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = defaultdict(list)
    for file in files:
        first, _, rest = file.partition("/")
        entries[first] += [rest] if rest else []
    return entries


def _is_all_of(path: Path, files: list[str]) -> bool:
    if not path.is_dir():
        return True
    own = _by_first_part(files)
    found = (entry for entry in path.iterdir() if entry.name != "__pycache__")
    return all(entry.name in own and _is_all_of(entry, own[entry.name]) for entry in found)


def _module_name(file: str) -> str:
    name, dot, suffix = file.partition(".")
    return name if dot + suffix in all_suffixes() else ""
