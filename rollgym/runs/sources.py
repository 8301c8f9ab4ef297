"""Finds the user's source files behind an environment, so that a change to them can be noticed."""

import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rollgym.envs.env import Env


def users_code(kind: type[Env]) -> bytes:
    """The files that define the class, its bases and its tools, and what they import from beside them."""
    parts = [
        *(base for base in kind.__mro__ if issubclass(base, Env)),
        *(tool.function for tool in kind.tools),
    ]
    found: dict[Path, None] = {}
    for module, path in (located for part in parts for located in _locate(part)):
        _collect(module, path, path.parent, found)
    return b"".join(path.read_bytes() for path in found)


def _collect(module: ModuleType, path: Path, root: Path, found: dict[Path, None]) -> None:
    if path in found:
        return
    found[path] = None
    for value in list(vars(module).values()):
        for other, file in _locate(value):
            # A project's folder often holds its virtual environment too.
            if file.is_relative_to(root) and "site-packages" not in file.relative_to(root).parts:
                _collect(other, file, root, found)


def _locate(value: Any) -> Iterator[tuple[ModuleType, Path]]:
    module = (
        value if isinstance(value, ModuleType) else sys.modules.get(str(getattr(value, "__module__", "")))
    )
    if module and module.__name__.partition(".")[0] != "rollgym":
        path = Path(vars(module).get("__file__") or "")
        if path.suffix == ".py" and path.is_file():  # a notebook has none
            yield module, path
