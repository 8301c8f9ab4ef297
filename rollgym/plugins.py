"""Loads a user's class or function from `package.module:name` or `file.py:name`."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rollgym.errors import InputError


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
