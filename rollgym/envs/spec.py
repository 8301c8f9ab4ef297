"""A picklable description of an environment, or of a mix of them."""

import inspect
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint
from typing import Any

from msgspec.structs import asdict

from rollgym.core.options import parse_options
from rollgym.core.routing import OTHERS, BySource, is_glob
from rollgym.core.settings import SHAPE_SETTINGS, Defaults, Limits
from rollgym.data.files import Source, TaskFiles
from rollgym.data.rows import Columns
from rollgym.envs.agent.env import AgentEnv
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool, open_pool
from rollgym.envs.generated import MixedTaskMaker, SeedRows, TaskMaker, require_generator
from rollgym.envs.mistakes import check_class
from rollgym.envs.mix import MIX, MixOptions, RouteSettings, blame_route, parse_limits, read_routes
from rollgym.errors import InputError, Problems
from rollgym.plugins import anchored, entry_points_in, load, load_entry_point, package_of
from rollgym.tools.tool import ToolEntry

#: Name: (Gymnasium id, class).
BUILT_IN: dict[str, tuple[str | None, str]] = {
    "search-r1": ("rollgym/SearchR1-v0", "rollgym.envs.search_r1.env:SearchR1"),
    "code": ("rollgym/Code-v0", "rollgym.envs.code.env:Code"),
    "recsys": ("rollgym/RecSys-v0", "rollgym.envs.recsys.env:RecSys"),
    "math": ("rollgym/Math-v0", "rollgym.envs.math.env:Math"),
    "terminal": ("rollgym/Terminal-v0", "rollgym.envs.terminal.env:Terminal"),
    "terminal-agent": (None, "rollgym.envs.terminal.agent:TerminalAgent"),
    # `gymnasium.make` could not pass on an option called `id`.
    "gymnasium": (None, "rollgym.envs.gymnasium.env:Gymnasium"),
}
#: The group of entry points in which an installed package names its environments.
_GROUP = "rollgym.environments"


def is_short_name(env: str) -> bool:
    """Whether it is a name that rollgym or an installed package gives, and not the place of a class."""
    return ":" not in env


def entry_point_of(spec: "EnvSpec") -> EntryPoint | None:
    """The one that gives the environment its name, if an installed package does."""
    name = spec.target
    if isinstance(name, str) and is_short_name(name) and name not in BUILT_IN:
        return _look_up(name)
    return None


def _look_up(name: str) -> EntryPoint | None:
    """A short name's entry point, or None for a built-in. Refuses a name that is unknown or ambiguous."""
    installed, ours = entry_points_in(_GROUP), [*BUILT_IN, MIX]
    found = [entry for entry in installed if entry.name == name]
    claims = sorted(f"{entry.value} of the package {package_of(entry)}" for entry in found)
    if name in ours:
        claims.insert(0, f"the built-in {BUILT_IN[name][1] if name in BUILT_IN else name}")
    if len(claims) > 1:
        raise InputError(
            f"the name {name!r} stands for {' and for '.join(claims)}; "
            "write the class that you mean as package.module:Class, or uninstall a package"
        )
    if not claims:
        names = ", ".join([*ours, *sorted({entry.name for entry in installed}.difference(ours))])
        raise InputError(f"no environment {name!r}: use {names}, package.module:Class or file.py:Class")
    return found[0] if found else None


@dataclass(frozen=True)
class Route:
    """Where some sources' tasks are played. Its limits, calls and shapes outrank those of the whole mix."""

    spec: "EnvSpec"
    limits: Limits = field(default_factory=Limits)
    calls: Any = None
    #: What its metrics are reported under. None for a plain environment, which is a single route.
    name: str | None = None
    shape: tuple[Any, ...] | None = None
    group_shape: tuple[Any, ...] | None = None

    @property
    def has_agent(self) -> bool:
        return issubclass(self.spec.env_class, AgentEnv)

    @property
    def limits_in_force(self) -> Limits:
        return self.limits.over(self.spec.defaults.limits)

    @property
    def may_restart(self) -> bool:
        return self.limits_in_force.compacts or self.spec.env_class.may_restart(self.spec.options)

    @property
    def shares_thought(self) -> bool:
        """Whether its groups are distinct ones, whose episodes share one thought."""
        return self.spec.env_class.distinct_group(self.spec.options) is not None

    def open(self, *, scoring: bool = False) -> AbstractAsyncContextManager[Pool[Env]]:
        """Open the environment under this route's limits and calls."""
        return self.spec.open(
            limits=self.limits, native_calls=self.calls not in (None, "tags"), scoring=scoring
        )


@dataclass(frozen=True)
class EnvSpec:
    """An environment and its options, before anything is opened. `make_env` makes one.

    It holds no resource, so it can be sent to another process.
    """

    target: str | type[Env]
    given: dict[str, Any]

    @property
    def name(self) -> str:
        """Its short name, or else the class as `module:Class` or `file.py:Class`."""
        target = self.target
        return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"

    @property
    def env_class(self) -> type[Env]:
        """The subclass of `Env`, imported if need be."""
        kind = described = self.target
        if entry := entry_point_of(self):
            kind = load_entry_point(entry)
            described = f"{entry.value}, which the package {package_of(entry)} calls {entry.name!r},"
        elif isinstance(kind, str):
            kind = load(BUILT_IN[kind][1] if kind in BUILT_IN else kind, "class")
        if not (isinstance(kind, type) and issubclass(kind, Env)):
            raise InputError(f"{described} is not a subclass of rollgym.Env")
        if inspect.isabstract(kind):
            raise InputError(f"{self.name} does not define {', '.join(sorted(kind.__abstractmethods__))}")
        check_class(kind)
        return kind

    @property
    def options(self) -> Any:
        """The given options, checked and converted into an instance of the class's `Options`."""
        return parse_options(self.env_class.Options, self.given, self.name)

    @property
    def defaults(self) -> Defaults:
        """The limits and temperature that the environment asks for under these options."""
        return self.env_class.defaults(self.options)

    @property
    def tools(self) -> Sequence[ToolEntry]:
        """The tools and MCP servers that the environment offers."""
        return self.env_class.tools_for(self.options)

    @property
    def routes(self) -> BySource[Route]:
        """Where each source's tasks are played. A plain environment is a table of one."""
        return BySource({OTHERS: Route(self)})

    def task_maker(self) -> TaskMaker | MixedTaskMaker:
        """What turns a row into one of this environment's tasks."""
        return TaskMaker(self.env_class, self.options)

    def generating_sources(self) -> tuple[str, ...]:
        """The sources that generated tasks must name, if any. Refuses an environment that needs a file."""
        require_generator(self.env_class)
        return ()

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

        A file, folder or glob may be on the Hub, as in `hf://datasets/OWNER/NAME@REVISION/PATH`.
        `columns` maps our names to yours, as in {"question": "Frage"}.
        `limit` takes the first so many. `subset` takes so many at random, the same ones for the same `seed`.
        With `skip_blank_answers`, a row without an answer is left out, and counted in the result's `skipped`.
        With no `source`, the environment generates `limit` tasks, from the seeds 0, 1, 2 and so on.
        The routes of a mix take turns at that.
        """
        maker = self.task_maker()
        if source is None:
            sources = self.generating_sources()
            if columns or subset or skip_blank_answers:
                raise InputError("--subset, --column and --skip-blank-answers need a file, given by --tasks")
            if limit is None:
                raise InputError(f"{self.name} generates its tasks, so say how many with --limit")
            source = SeedRows(limit, sources)
        return TaskFiles(
            source,
            maker.from_row,
            maker.split_row,
            route=maker.makers.pick if isinstance(maker, MixedTaskMaker) else None,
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


class MixSpec(EnvSpec):
    """Sends each task to an environment by its source."""

    @property
    def env_class(self) -> type[Env]:
        raise InputError("a mix has no single environment; use that of one of its routes")

    @property
    def options(self) -> Any:
        return parse_options(MixOptions, self.given, MIX)

    @property
    def defaults(self) -> Defaults:
        return Defaults()

    @property
    def tools(self) -> Sequence[ToolEntry]:
        return [tool for route in self.routes.values for tool in route.spec.tools]

    @property
    def routes(self) -> BySource[Route]:
        """Patterns with equal settings share one route, and so its indexes, sandboxes and limiters."""
        routes, problems = {}, Problems()
        for pattern, settings in read_routes(self.given).items():
            with problems.catch(), blame_route(pattern):
                routes[pattern] = _to_route(settings)
        problems.raise_any()
        return BySource.merging(routes)

    def task_maker(self) -> MixedTaskMaker:
        return MixedTaskMaker(
            self.routes.map(lambda route: TaskMaker(route.spec.env_class, route.spec.options))
        )

    def generating_sources(self) -> tuple[str, ...]:
        routes = self.routes.patterns
        for pattern, route in routes.items():
            with blame_route(pattern):
                require_generator(route.spec.env_class)
                if is_glob(pattern):
                    raise InputError(
                        "--tasks is required, since a glob names no source to generate tasks for"
                    )
        return tuple(routes)


def make_env(env: str | type[Env], /, **options: Any) -> EnvSpec:
    """Describe an environment and its options, for an engine or a trainer to open later.

    `env` is a built-in's name, `package.module:Class`, `file.py:Class` or a class. It may also be a name that
    an installed package gives, with an entry point in the group `rollgym.environments`.
    """
    if isinstance(env, str):
        if not is_short_name(env):
            return EnvSpec(anchored(env), options)
        _look_up(env)  # which refuses a name that is unknown or ambiguous
    if env == MIX:
        routes = {pattern: _anchored(route) for pattern, route in read_routes(options).items()}
        mix = MixSpec(MIX, {"routes": routes})
        mix.routes  # noqa: B018  (so that a wrong route fails here)
        return mix
    spec = EnvSpec(env, options)
    spec.options  # noqa: B018  (the class is at hand, so a wrong option can fail here)
    return spec


def as_spec(env: Any, options: Mapping[str, Any] | None) -> EnvSpec:
    """The spec for the settings `env` and `options`, where `env` may be a spec already."""
    if not isinstance(options, Mapping | None):
        raise InputError(f"`options` is a mapping, not {options!r:.60}")
    options = {str(name): value for name, value in (options or {}).items()}
    if isinstance(env, EnvSpec):
        return make_env(env.target, **{**env.given, **options}) if options else env
    if env is None:
        raise InputError("no environment is named; set `env`")
    if not isinstance(env, str | type):
        raise InputError(f"`env` is an environment's name or class, not {env!r:.60}")
    return make_env(env, **options)


def _to_route(settings: RouteSettings) -> Route:
    spec = as_spec(settings.env, settings.options)
    if isinstance(spec, MixSpec):
        raise InputError("a route cannot be a mix; list that one's routes here")
    own_name = spec.name if is_short_name(spec.name) else spec.name.rpartition(":")[2].rpartition(".")[2]
    shapes = anchored_shapes(settings.shape), anchored_shapes(settings.group_shape)
    return Route(spec, parse_limits(settings.limits), settings.calls, settings.name or own_name, *shapes)


def _anchored(route: RouteSettings) -> dict[str, Any]:
    """The route's settings with absolute paths to users' files, which hold in any process."""
    settings: dict[str, Any] = asdict(route)
    if isinstance(route.env, EnvSpec):
        settings |= {"env": route.env.target, "options": route.env.given | (route.options or {})}
    for key in ("env", "calls"):
        if isinstance(settings[key], str):
            settings[key] = anchored(settings[key])
    return settings | {key: anchored_shapes(settings[key]) for key in SHAPE_SETTINGS}


def anchored_shapes(given: Any) -> tuple[Any, ...] | None:
    """One shape or a list of them as a tuple, with absolute paths to users' files."""
    if given is None:
        return None
    shapes = given if isinstance(given, list | tuple) else [given]
    return tuple(anchored(shape) if isinstance(shape, str) else shape for shape in shapes)
