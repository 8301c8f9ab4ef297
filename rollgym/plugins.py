"""Loads a user's class or function from `package.module:name` or `file.py:name`, and finds its files."""

import ast
import hashlib
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from rollgym.errors import InputError


def anchored(target: str) -> str:
    """With a file's path made absolute, so that it holds in any process."""
    place, _, name = target.rpartition(":")
    return f"{Path(place).expanduser().absolute()}:{name}" if place.endswith(".py") else target


def load(target: str, kind: str) -> Any:
    place, _, name = target.rpartition(":")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not hasattr(module, name):
        raise InputError(f"{place} has no {kind} {name!r}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    if not all(map(str.isidentifier, name.split("."))):
        raise InputError(f"{name!r} is neither a module's name nor a .py file")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise InputError(f"no module {name!r}; for a file, write path/to/file.py:name") from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    # Named for its path and content, so that it shadows no module and an edit takes effect.
    source = path.read_bytes()
    name = f"rollgym_env_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def users_files(parts: Iterable[Any], entry: Path | None = None) -> list[Path]:
    """The files that define some classes or functions, or `entry`, and what they import from beside them."""
    found: dict[Path, None] = {}
    entered = [
        (module, entry) for module in list(sys.modules.values()) if entry and _file_of(module) == entry
    ]
    for module, path in [*entered, *(located for part in parts for located in _locate(part))]:
        _collect(module, path, path.parent, found)
    return list(found)


def _collect(module: ModuleType, path: Path, root: Path, found: dict[Path, None]) -> None:
    if path in found:
        return
    found[path] = None
    # `from prices import TABLE` leaves no trace of its module in the value.
    imported = [sys.modules.get(name) for name in _imports(path)]
    for value in [*vars(module).values(), *filter(None, imported)]:
        for other, file in _locate(value):
            # A project's folder often holds its virtual environment too.
            if file.is_relative_to(root) and "site-packages" not in file.relative_to(root).parts:
                _collect(other, file, root, found)


def _imports(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                yield from (part for name in names for part in accumulate(name.split("."), "{}.{}".format))


def _locate(value: Any) -> Iterator[tuple[ModuleType, Path]]:
    module = (
        value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "")))
    )
    if module and module.__name__.partition(".")[0] != "rollgym":
        path = _file_of(module)
        if path.suffix == ".py" and path.is_file():  # a notebook has none
            yield module, path


def _file_of(module: object) -> Path:
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")
