"""A picklable description of an environment."""

import inspect
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollgym.core.options import parse_options
from rollgym.core.records import Defaults, Limits
from rollgym.data.files import Source, TaskFiles
from rollgym.data.rows import Columns
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool, open_pool
from rollgym.envs.generated import SeedRows, TaskMaker, require_generator
from rollgym.envs.mistakes import check_class
from rollgym.errors import InputError
from rollgym.plugins import anchored, load
from rollgym.tools.servers import ToolEntry

#: Name: (Gymnasium id, class).
BUILT_IN: dict[str, tuple[str | None, str]] = {
    "search-r1": ("rollgym/SearchR1-v0", "rollgym.envs.search_r1.env:SearchR1"),
    "code": ("rollgym/Code-v0", "rollgym.envs.code.env:Code"),
    "recsys": ("rollgym/RecSys-v0", "rollgym.envs.recsys.env:RecSys"),
    "math": ("rollgym/Math-v0", "rollgym.envs.math.env:Math"),
    # `gymnasium.make` could not pass on an option called `id`.
    "gymnasium": (None, "rollgym.envs.gymnasium.env:Gymnasium"),
}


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
        kind = self.target
        if isinstance(kind, str):
            kind = load(BUILT_IN[kind][1] if kind in BUILT_IN else kind, "class")
        if not (isinstance(kind, type) and issubclass(kind, Env)):
            raise InputError(f"{self.target} is not a subclass of rollgym.Env")
        if inspect.isabstract(kind):
            raise InputError(f"{self.name} does not define {', '.join(sorted(kind.__abstractmethods__))}")
        check_class(kind)
        return kind

    @property
    def options(self) -> Any:
        return parse_options(self.env_class.Options, self.given, self.name)

    @property
    def defaults(self) -> Defaults:
        return self.env_class.defaults(self.options)

    @property
    def tools(self) -> Sequence[ToolEntry]:
        return self.env_class.tools_for(self.options)

    def read_tasks(
        self,
        source: Source | None = None,
        *,
        columns: Columns | None = None,
        limit: int | None = None,
        subset: int | None = None,
        seed: int = 0,
        skip_blank_answers: bool = False,
    ) -> TaskFiles:
        """The tasks in some files, or in an iterable of dicts, as an iterable that reads them lazily.

        `columns` maps our names to yours, as in {"question": "Frage"}.
        `limit` takes the first so many. `subset` takes so many at random, the same ones for the same `seed`.
        With `skip_blank_answers`, a row without an answer is left out, and counted in the result's `skipped`.
        With no `source`, the environment generates `limit` tasks, from the seeds 0, 1, 2 and so on.
        """
        kind, options = self.env_class, self.options
        if source is None:
            require_generator(kind)
            if columns or subset or skip_blank_answers:
                raise InputError("--subset, --column and --skip-blank-answers need a file, given by --tasks")
            if limit is None:
                raise InputError(f"{self.name} generates its tasks, so say how many with --limit")
            source = SeedRows(limit)
        return TaskFiles(
            source,
            TaskMaker(kind, options).from_row,
            partial(kind.split_row, options=options),
            columns=columns,
            limit=limit,
            subset=subset,
            seed=seed,
            skip_blank_answers=skip_blank_answers,
        )

    @asynccontextmanager
    async def open(
        self, *, limits: Limits | None = None, native_calls: bool = False, scoring: bool = False
    ) -> AsyncIterator[Pool[Env]]:
        """Build the shared resources on the running loop; with `scoring`, only those that grading needs."""
        kind = self.env_class
        options = kind.scoring_options(self.options) if scoring else self.options
        async with open_pool(kind, options, limits or Limits(), native_calls) as pool:
            yield pool


def make_env(env: str | type[Env], /, **options: Any) -> EnvSpec:
    """Describe a built-in, a `package.module:Class`, a `file.py:Class` or a class. Opens nothing."""
    if isinstance(env, str) and env not in BUILT_IN:
        if ":" not in env:
            raise InputError(
                f"no environment {env!r}: use {', '.join(BUILT_IN)}, package.module:Class or file.py:Class"
            )
        return EnvSpec(anchored(env), options)
    spec = EnvSpec(env, options)
    spec.options  # noqa: B018  (the class is at hand, so a wrong option can fail here)
    return spec
