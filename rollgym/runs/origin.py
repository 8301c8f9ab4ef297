"""Where a run's environment and tasks came from, so that `regrade` and `export` can find them again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rollgym.core.records import Limits
from rollgym.core.routing import OTHERS, BySource
from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.task import Task
from rollgym.data.files import TaskFiles
from rollgym.envs.generated import generates
from rollgym.envs.mix import MIX, blame_route
from rollgym.envs.spec import BUILT_IN, EnvSpec, Route, is_mix, make_env, routes_of
from rollgym.errors import InputError
from rollgym.plugins import anchored, target_of
from rollgym.rollout.shaping import Shaping
from rollgym.runs.folder import SETTINGS, read_settings
from rollgym.runs.settings.description import has_scorer, has_shape, route_descriptions


class RouteOrigin(msgspec.Struct):
    env: str | None = None
    #: The setting `calls`, unless it was a function.
    calls: str | None = None

    @classmethod
    def of(cls, spec: EnvSpec, calls: object) -> "RouteOrigin":
        own_file = None if isinstance(spec.target, str) else target_of(spec.target)
        return cls(own_file or spec.name, anchored(calls) if isinstance(calls, str) else None)


class Origin(msgspec.Struct, kw_only=True):
    """A run from release 0.1 has none of this."""

    env: str | None = None
    #: The setting `calls`, unless it was a function.
    calls: str | None = None
    #: Empty for tasks that were generated or given in memory.
    task_files: list[str] = []
    columns: dict[str, str] = {}
    skip_blank_answers: bool = False
    #: The shapes, unless one was a function.
    shape: list[str] = []
    #: For each pattern of a mix.
    routes: dict[str, RouteOrigin] = {}

    @classmethod
    def of(
        cls, spec: EnvSpec, routes: BySource[Route], tasks: Iterable[Task], shaping: Shaping | None
    ) -> "Origin":
        """`routes` are the spec's, with their calls settled."""
        places = {
            pattern: RouteOrigin.of(route.spec, route.calls) for pattern, route in routes.patterns.items()
        }
        if is_mix(spec):
            origin = cls(env=MIX, routes=places)
        else:
            origin = cls(env=places[OTHERS].env, calls=places[OTHERS].calls)
        if isinstance(tasks, TaskFiles):
            origin.task_files = [str(path.absolute()) for path in tasks.paths]
            origin.columns, origin.skip_blank_answers = dict(tasks.columns), tasks.skip_blank_answers
        if shaping and all(isinstance(shape, str) for shape in shaping.shapes):
            origin.shape = list(map(str, shaping.shapes))
        return origin


class Sources:
    """Opens a stored run's environment and tasks. What the user gives replaces what the run names."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.description = folder, read_settings(folder)
        self.settings: dict[str, Any] = self.description.get("settings", {})
        try:
            self.origin = msgspec.convert(self.description.get("origin", {}), Origin)
        except msgspec.ValidationError as error:
            raise InputError(f"{folder / SETTINGS}: origin: {error}") from None

    def spec(self, env: str | None, options: Mapping[str, Any]) -> EnvSpec:
        if (env or self.settings.get("env")) != MIX:
            return self._spec(self.description, env or self.origin.env, options, ("--env", "--set"))
        if "routes" in options:
            return make_env(MIX, **options)
        routes = {}
        for pattern, stored in route_descriptions(self.description).items():
            with blame_route(pattern):
                place = self.origin.routes.get(pattern, RouteOrigin()).env
                spec = self._spec(stored, place, {}, ("--set routes=FILE",) * 2)
            routes[pattern] = {"env": spec, "name": stored["settings"]["name"]}
        return make_env(MIX, routes=routes, **options)

    def routes(self, spec: EnvSpec) -> BySource[Route]:
        """The spec's routes, with the limits, calls and names that the run was played under."""
        stored = self.settings.get("routes", {})
        given = routes_of(spec).patterns if is_mix(spec) else {}
        if given.keys() != stored.keys():
            raise InputError(
                f"the run's routes were {list(stored) or 'none'}, and these are {list(given) or 'none'}; "
                "they must be for the same sources"
            )
        if not stored:
            return BySource({OTHERS: _as_played(Route(spec), self.settings, self.origin.calls)})
        routes = {}
        for pattern, route in given.items():
            with blame_route(pattern):
                calls = self.origin.routes.get(pattern, RouteOrigin()).calls
                routes[pattern] = _as_played(route, stored[pattern], calls)
        return BySource.merging(routes)

    def _spec(
        self, description: dict[str, Any], env: str | None, options: Mapping[str, Any], flags: tuple[str, ...]
    ) -> EnvSpec:
        """`flags` are those that give a missing environment, and a missing option."""
        settings, defaults = description.get("settings", {}), description.get("default_options", ())
        stored_name = settings.get("env")
        name = env or (stored_name if stored_name in BUILT_IN else None)
        if name is None or name.startswith("__main__:"):
            raise InputError(f"{self._folder} does not say where {stored_name} is; name it with {flags[0]}")
        stored = {key: value for key, value in settings.get("options", {}).items() if key not in defaults}
        for key, value in stored.items():
            if key not in options and HIDDEN in str(value):
                raise InputError(
                    f"the option {key} was not stored, as it may be a secret; give it with {flags[1]}"
                )
        return make_env(name, **(stored | dict(options)))

    def shaping(self, given: Sequence[str] | None) -> Shaping | None:
        shapes = given or self.origin.shape
        if has_shape(self.description) and not shapes:
            names = ", ".join(self.settings["shape"])
            raise InputError(f"{self._folder} does not say where its shape {names} is; name it with --shape")
        return Shaping.of(shapes, scored=has_scorer(self.description))

    def tasks(self, spec: EnvSpec, files: Sequence[Path] | None, columns: Mapping[str, str]) -> TaskFiles:
        """Every task of the files, of which the run may have played only some."""
        paths = files or [Path(name) for name in self.origin.task_files]
        if not paths:
            if all(generates(route.spec.env_class) for route in routes_of(spec).values):
                return spec.read_tasks(limit=self.settings.get("task_count"))
            raise InputError(f"{self._folder} does not say where its tasks are; name them with --tasks")
        if not files and (missing := [path for path in paths if not path.exists()]):
            raise InputError(f"{missing[0]} held the run's tasks, and is gone; name them with --tasks")
        skip = self.origin.skip_blank_answers
        return spec.read_tasks(paths, columns=columns or self.origin.columns, skip_blank_answers=skip)


def _as_played(route: Route, settings: dict[str, Any], calls: str | None) -> Route:
    limits = msgspec.convert(settings.get("limits", {}), Limits)
    calls = calls or route.calls or settings.get("calls", "tags")
    if route.limits.over(limits) != limits or route.calls not in (None, calls):
        raise InputError("its limits or calls are not those that the run was played under")
    return replace(route, limits=limits, calls=calls, name=settings.get("name"))
