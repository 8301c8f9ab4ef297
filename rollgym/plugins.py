"""Loads a user's class or function from `package.module:name`, `file.py:name` or an entry point.

It also finds the files of what it has loaded.
"""

import ast
import importlib
import os
import shlex
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from rollgym.core.seeds import short_digest
from rollgym.errors import InputError, first_line

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_FILE_MODULE = "rollgym_env_"


def anchored(target: str) -> str:
    """Make a file target's path absolute, so that it holds in any process."""
    place, _, name = target.rpartition(":")
    return f"{Path(place).expanduser().absolute()}:{name}" if place.endswith(".py") else target


def load(target: str, kind: str) -> Any:
    """Import what `target` names. `kind` says what was wanted, for the error if it is missing."""
    place, _, name = target.rpartition(":")
    module = import_place(place, name)
    if not hasattr(module, name):
        raise InputError(f"{place} has no {kind} {name!r}")
    return getattr(module, name)


def entry_points_in(group: str) -> Sequence[EntryPoint]:
    """Those that the installed packages declare. None of them is imported."""
    return _entry_points_on(tuple(sys.path), group)


@lru_cache(8)
def _entry_points_on(search_path: tuple[str, ...], group: str) -> tuple[EntryPoint, ...]:
    """The search reads a file of every package, so it is repeated only when Python's path has changed."""
    return tuple(entry_points(group=group))


def package_of(entry: EntryPoint) -> str:
    """The name and version of the package that declares an entry point."""
    assert entry.dist is not None
    return f"{entry.dist.name} {entry.dist.version}"


def load_entry_point(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise InputError(
            f"the package {package_of(entry)} names {entry.name!r} as {entry.value}, which cannot be loaded: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error


def import_place(place: str, member: str = "Name") -> ModuleType:
    """Import `package.module` or `file.py`. `member` is what is wanted of it, for errors."""
    return _import_file(Path(place), member) if place.endswith(".py") else _import_module(place, member)


def target_of(kind: type) -> str | None:
    """The `file.py:name` of a class that a loaded file defines. No other process could import it by name."""
    if not kind.__module__.startswith(_FILE_MODULE):
        return None
    return f"{_file_of(sys.modules[kind.__module__])}:{kind.__name__}"


def _import_module(name: str, member: str) -> ModuleType:
    if not all(map(str.isidentifier, name.split("."))):
        raise InputError(f"{name!r} is neither a module's name nor a .py file")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise InputError(f"no module {name!r} to load {member} from; {_how_to_reach(name, member)}") from None


def _how_to_reach(name: str, member: str) -> str:
    """A console script, unlike `python -m`, does not import from the current folder."""
    here = Path.cwd()
    for folder in (here, here / "src", *here.parents):
        module = folder.joinpath(*name.split("."))
        if module.with_suffix(".py").is_file() or (module / "__init__.py").is_file():
            where = shlex.quote(os.path.relpath(folder))
            return f"it is not on Python's path, so install it or put PYTHONPATH={where} before the command"
    return f"for a file, write path/to/file.py:{member}"


def _as_package_member(path: Path, member: str) -> str:
    """How to name a file that imports its siblings relatively."""
    root = path.absolute().parent.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    name = ".".join(path.absolute().relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return f"write {name}:{member}, with PYTHONPATH={shlex.quote(os.path.relpath(root))} before the command"


def _import_file(path: Path, member: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    # Named for its path and content, so that it shadows no module and an edit takes effect.
    source = path.read_bytes()
    name = f"{_FILE_MODULE}{short_digest(bytes(path) + source)}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, ImportError) and "no known parent package" in str(error):
                cure = _as_package_member(path, member)
                raise InputError(f"{path.name} is part of a package; {cure}") from None
            raise
    return sys.modules[name]


def fingerprint(files: Iterable[Path]) -> str:
    """A digest of source files' content. Their paths have no part in it, so a project can move."""
    return short_digest(b"".join(path.read_bytes() for path in files))


def users_files(parts: Iterable[Any], entry: Path | None = None) -> list[Path]:
    """The files that define some classes or functions, and the modules beside them that they have loaded.

    An `entry` file is added with everything beside it that it could load. Stored fingerprints depend on
    the order of the rest.
    """
    starts = [located for part in parts for located in _locate(part)]
    if entry:
        starts[:0] = [(module, entry) for module in list(sys.modules.values()) if _file_of(module) == entry]
    found: dict[Path, None] = {}
    for module, path in starts:
        _collect_loaded(module, path, path.parent, found)
    if entry:
        found |= dict.fromkeys(helper_files([entry]))
    return list(found)


def helper_files(files: Sequence[Path]) -> list[Path]:
    """The user's own files that `files` import from beside them, directly or through one another.

    It goes by the source alone, so an import inside a function counts before the function has run.
    """
    given = list(dict.fromkeys(path.absolute() for path in files))
    found = list(given)
    script_folders = [path.parent for path in given if not _is_library(path)]
    for path in found:  # which grows as it is read
        if _is_library(path):
            continue
        for statement in _import_statements(path):
            for candidate in _possible_files(statement, path, script_folders):
                if candidate not in found and candidate.is_file() and not _is_library(candidate):
                    found.append(candidate)
    return found[len(given) :]


def _possible_files(
    statement: ast.Import | ast.ImportFrom, importer: Path, script_folders: list[Path]
) -> Iterator[Path]:
    """Where the modules that a statement names would be, if they were the user's own."""
    names, level = [alias.name.split(".") for alias in statement.names], 0
    if isinstance(statement, ast.ImportFrom):
        package = statement.module.split(".") if statement.module else []
        names, level = [package + name for name in names], statement.level
    for parts in names:
        if level:
            folders = list(importer.parents[level - 1 : level])
        else:
            # A module may import its siblings through the name of the package that holds it.
            folders = script_folders + [above.parent for above in importer.parents if above.name == parts[0]]
        for folder in folders:
            for length in range(1, len(parts) + 1):
                module = folder.joinpath(*parts[:length])
                yield module / "__init__.py"
                yield module.with_suffix(".py")


def _is_library(path: Path) -> bool:
    homes = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)
    return not _LIBRARY_FOLDERS.isdisjoint(path.parts) or any(map(path.is_relative_to, homes))


def _collect_loaded(module: ModuleType, path: Path, root: Path, found: dict[Path, None]) -> None:
    if path in found:
        return
    found[path] = None
    # `from prices import TABLE` leaves no trace of its module in the value.
    imported = [sys.modules.get(name) for name in _imported_names(path)]
    for value in [*vars(module).values(), *filter(None, imported)]:
        for other, file in _locate(value):
            # A project's folder often holds its virtual environment too.
            if file.is_relative_to(root) and "site-packages" not in file.relative_to(root).parts:
                _collect_loaded(other, file, root, found)


def _imported_names(path: Path) -> Iterator[str]:
    """The modules that a file imports, each after the packages that hold it."""
    for statement in _import_statements(path):
        for alias in statement.names:
            name = getattr(statement, "module", None) or alias.name
            yield from accumulate(name.split("."), "{}.{}".format)


def _import_statements(path: Path) -> list[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def _locate(value: Any) -> Iterator[tuple[ModuleType, Path]]:
    """The module that defines a value, with its source file, unless it has none or is part of rollgym."""
    module = (
        value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "")))
    )
    if module and module.__name__.partition(".")[0] != "rollgym":
        path = _file_of(module)
        if path.suffix == ".py" and path.is_file():  # a notebook has none
            yield module, path


def _file_of(module: object) -> Path:
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")
