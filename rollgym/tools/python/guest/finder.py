"""Imports the listed packages by their paths. site-packages is not on `sys.path`, and cannot be listed."""

import os
from importlib._bootstrap_external import spec_from_file_location  # importlib.util would load threading
from importlib.machinery import ModuleSpec
from typing import Any


class Finder:
    """So a package that is not listed looks as if it were not installed, which optional imports expect."""

    def __init__(self, modules: dict[str, str], metadata: dict[str, str]) -> None:
        self._modules, self._metadata = modules, metadata

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (path := self._modules.get(name)) is None:
            return None
        if not os.path.isdir(path):
            return spec_from_file_location(name, path)
        if os.path.exists(source := f"{path}/__init__.py"):
            return spec_from_file_location(name, source)
        namespace = ModuleSpec(name, None)
        namespace.submodule_search_locations = [path]
        return namespace

    def find_distributions(self, context: Any) -> list[Any]:
        """For `importlib.metadata`, from which packages read their own versions."""
        import re
        from importlib.metadata import Distribution

        wanted = re.sub(r"[-_.]+", "-", context.name or "").lower()
        return [Distribution.at(path) for name, path in self._metadata.items() if wanted in ("", name)]
