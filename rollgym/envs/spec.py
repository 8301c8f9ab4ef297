"""A picklable description of an environment, and the pool that opens it."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from rollgym.envs.env import Env, Shared
from rollgym.envs.options import parse_options
from rollgym.envs.records import Defaults, Limits
from rollgym.errors import InputError
from rollgym.tasks.files import Paths, TaskFiles

#: Name: (Gymnasium id, class).
BUILT_IN = {
    "search-r1": ("rollgym/SearchR1-v0", "rollgym.envs.search_r1.env:SearchR1"),
    "code": ("rollgym/Code-v0", "rollgym.envs.code.env:Code"),
    "recsys": ("rollgym/RecSys-v0", "rollgym.envs.recsys.env:RecSys"),
}


@dataclass(frozen=True)
class Pool:
    """Makes environments that share clients, indexes and limiters."""

    _kind: type[Env]
    _shared: Shared

    def new(self) -> Env:
        return self._kind._join(self._shared)

    @property
    def limits(self) -> Limits:
        return self._shared.limits


@dataclass(frozen=True)
class EnvSpec:
    """Made by `make_env`. It holds no resource, so it can be sent to another process."""

    target: str | type[Env]
    given: dict[str, Any]

    @property
    def name(self) -> str:
        target = self.target
        return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"

    @property
    def env_class(self) -> type[Env]:
        kind = _load(self.target) if isinstance(self.target, str) else self.target
        if not (isinstance(kind, type) and issubclass(kind, Env)):
            raise InputError(f"{self.target} is not a subclass of rollgym.Env")
        if inspect.isabstract(kind):
            raise InputError(f"{self.name} does not define {', '.join(sorted(kind.__abstractmethods__))}")
        return kind

    @property
    def options(self) -> Any:
        return parse_options(self.env_class.Options, self.given, self.name)

    @property
    def defaults(self) -> Defaults:
        return self.env_class.defaults(self.options)

    def read_tasks(
        self, paths: Paths, *, limit: int | None = None, subset: int | None = None, seed: int = 0
    ) -> TaskFiles:
        """The tasks in one file or several, as an iterable that reads them lazily.

        `limit` takes the first so many. `subset` takes so many at random, the same ones for the same `seed`.
        """
        kind = self.env_class
        split = partial(kind.split_row, options=self.options)
        return TaskFiles(paths, kind.task_from_row, split, limit=limit, subset=subset, seed=seed)

    @asynccontextmanager
    async def open(
        self, *, limits: Limits | None = None, native_calls: bool = False, scoring: bool = False
    ) -> AsyncIterator[Pool]:
        """Build the shared resources on the running loop; with `scoring`, only those that grading needs."""
        kind = self.env_class
        options = kind.scoring_options(self.options) if scoring else self.options
        async with kind._share(options, limits or Limits(), native_calls) as shared:
            yield Pool(kind, shared)


def make_env(env: str | type[Env], /, **options: Any) -> EnvSpec:
    """Describe a built-in, a `package.module:Class`, a `file.py:Class` or a class. Opens nothing."""
    if isinstance(env, str) and env not in BUILT_IN:
        place, colon, name = env.rpartition(":")
        if not colon:
            raise InputError(
                f"no environment {env!r}: use {', '.join(BUILT_IN)}, package.module:Class or file.py:Class"
            )
        if place.endswith(".py"):
            env = f"{Path(place).expanduser().absolute()}:{name}"
        return EnvSpec(env, options)
    spec = EnvSpec(env, options)
    spec.options  # noqa: B018  (the class is at hand, so a wrong option can fail here)
    return spec


def _load(target: str) -> Any:
    place, _, name = (BUILT_IN[target][1] if target in BUILT_IN else target).rpartition(":")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not hasattr(module, name):
        raise InputError(f"{place} has no class {name!r}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    if not all(map(str.isidentifier, name.split("."))):
        raise InputError(f"{name!r} is neither a module's name nor a .py file")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise InputError(f"no module {name!r}; for a file, write path/to/file.py:Class") from None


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
