"""Finds a stored run's environment and tasks again, for `regrade` and `export`.

A run folder may come from anyone, so it never chooses code to run. An option may name a file to import, a
command, a guard to drop or an address to send a key to. So one that holds text is the user's to give,
unless it is known here to be only data. A short name only picks among the environments that the user has
installed.
"""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from msgspec import inspect

from rollgym.core.routing import OTHERS, BySource
from rollgym.core.secrets.finding import HIDDEN
from rollgym.core.settings import SHAPE_SETTINGS, Settings
from rollgym.data.files import TaskFiles
from rollgym.data.hub import hub_address
from rollgym.envs.env import Env
from rollgym.envs.generated import generates
from rollgym.envs.mix import MIX, blame_route, parse_limits, read_routes
from rollgym.envs.spec import BUILT_IN, EnvSpec, MixSpec, Route, is_short_name, make_env
from rollgym.errors import InputError
from rollgym.formats.calls import NAMED, describe_calls
from rollgym.plugins import anchored
from rollgym.rollout.routes import settle_shapes, with_anchored_shapes
from rollgym.runs.description import DescribedRoute, read_description

#: A flag of the command line, and its value.
Flag = tuple[str, str]
#: The built-ins' options whose text is only data. A retriever's URL is sent no key.
_DATA = {
    "search-r1": ("retriever", "retriever_device"),
    "code": ("tests",),
    "recsys": ("catalog", "titles", "popularity", "template", "reward"),
    "math": ("answer_line",),
    "terminal": ("reward",),
    "terminal-agent": ("reward",),
    "gymnasium": ("rules", "actions"),
}


class Replay(NamedTuple):
    """What it takes to play a run's turns again."""

    spec: EnvSpec
    #: With the limits, calls and names that the run was played under, and with their shapes settled.
    routes: BySource[Route]
    #: Holds the shapes of the whole.
    settings: Settings


class Sources:
    """Opens a stored run's environment and tasks. What the user gives replaces what the run names.

    Code that only the run names is never imported. It is refused, with the flags that would name it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.description = folder, read_description(folder)
        self.description.settings = self.description.shown_settings
        self.settings, self.origin = self.description.known, self.description.origin
        self._routes, self._is_mix = self.description.routes, bool(self.settings.routes)

    def spec(self, env: str | None, options: Mapping[str, Any]) -> EnvSpec:
        self._refuse(self._flags_for_env(env, options))
        if not self._is_mix:
            stored = self._routes[OTHERS]
            return make_env(env or self._place(stored), **{**stored.options, **options})
        if env not in (None, MIX) or "routes" in options:
            return make_env(env or MIX, **options)
        return make_env(MIX, routes=self._mix(with_calls=False), **options)

    def replay(
        self,
        env: str | None,
        options: Mapping[str, Any],
        calls: str | None,
        shapes: Mapping[str, Sequence[str] | None],
    ) -> Replay:
        """Open what it takes to play the run's turns again.

        `calls` is for the routes whose calls a function of the user's read. `shapes` has what the user gave
        for `shape` and for `group_shape`.
        """
        flags = self._flags_for_env(env, options)
        if calls is None:
            flags = self._flags_for_calls(options, flags)
        elif not any(_parser_of(route) for route in self._routes.values()):
            raise InputError("--calls names the function that read a run's calls, and this run had none")
        self._refuse(self._flags_for_route_shapes(options, flags) + self._flags_for_shapes(shapes))
        spec = self.spec(env, options)
        chosen: dict[str, Any] = {
            name: shapes.get(name) or getattr(self.origin, name) for name in SHAPE_SETTINGS
        }
        settings = with_anchored_shapes(Settings(**chosen))
        return Replay(spec, settle_shapes(self._as_played(spec, calls), settings), settings)

    def tasks(self, spec: EnvSpec, files: Sequence[Path] | None, columns: Mapping[str, str]) -> TaskFiles:
        """Every task of the files, of which the run may have played only some.

        A branch on the Hub that the run read is read at the same commit.
        """
        paths = files or [Path(name) for name in self.origin.task_files]
        if not paths:
            if self.settings.task_count and all(
                generates(route.spec.env_class) for route in spec.routes.values
            ):
                return spec.read_tasks(limit=self.settings.task_count)
            raise InputError(f"{self.folder} does not say where its tasks are; name them with --tasks")
        if not files and (missing := [path for path in paths if not (hub_address(path) or path.exists())]):
            raise InputError(f"{missing[0]} held the run's tasks, and is gone; name them with --tasks")
        skip = self.origin.skip_blank_answers
        tasks = spec.read_tasks(paths, columns=columns or self.origin.columns, skip_blank_answers=skip)
        return tasks.at_commits(self.origin.task_commits)

    def _refuse(self, flags: Sequence[Flag]) -> None:
        if flags:
            raise InputError(
                f"{self.folder} names code, or options that could run some. Code runs only if you name it. "
                f"If you trust these, add this line to the command:\n  {shlex.join(chain(*flags))}"
            )

    def _flags_for_env(self, env: str | None, options: Mapping[str, Any]) -> list[Flag]:
        """Those that the user must add before the environment is made."""
        if not self._is_mix:
            if env == MIX:
                raise InputError(f"{self.folder} is not the run of a mix")
            return self._flags_for_route(self._routes[OTHERS], env, options)
        if env not in (None, MIX) or "routes" in options:
            return []
        flags = []
        for pattern, stored in self._routes.items():
            with blame_route(pattern):
                flags += self._flags_for_route(stored, None, {})
        return [_assignment("routes", self._mix(with_calls=True))] if flags else []

    def _flags_for_route(
        self, stored: DescribedRoute, env: str | None, given: Mapping[str, Any]
    ) -> list[Flag]:
        for key, value in stored.options.items():
            if key not in given and HIDDEN in str(value):
                flag = "--set routes=FILE" if self._is_mix else "--set"
                raise InputError(
                    f"the option {key} was not stored, as it may be a secret; give it with {flag}"
                )
        place = env or self._place(stored)
        may_import = bool(env) or is_short_name(place)
        kind = _class_at(place) if may_import else None
        flags = [_assignment(*option) for option in options_to_name(kind, stored.options, given).items()]
        return flags if may_import else [("--env", place), *flags]

    def _flags_for_calls(self, options: Mapping[str, Any], for_env: list[Flag]) -> list[Flag]:
        """`for_env`, with what names the functions that read the run's calls."""
        given = read_routes(options) if self._is_mix and "routes" in options else {}
        places = set()
        for pattern, stored in self._routes.items():
            if _parser_of(stored) and not (pattern in given and given[pattern].calls):
                if stored.origin.calls is None:
                    raise InputError(
                        f"{self.folder} does not say where {_parser_of(stored)} is; name it with --calls"
                    )
                places.add(stored.origin.calls)
        if len(places) > 1 or (self._is_mix and for_env):
            return [_assignment("routes", self._mix(with_calls=True))]
        return for_env + [("--calls", place) for place in places]

    def _flags_for_shapes(self, given: Mapping[str, Sequence[str] | None]) -> list[Flag]:
        flags: list[Flag] = []
        for name in (name for name in SHAPE_SETTINGS if not given.get(name)):
            flag, places = f"--{name.replace('_', '-')}", getattr(self.origin, name)
            if (names := getattr(self.settings, name)) and not places:
                raise InputError(
                    f"{self.folder} does not say where its shape {', '.join(names)} is; name it with {flag}"
                )
            if any(map(names_code, places)):
                flags += [(flag, place) for place in places]
        return flags

    def _flags_for_route_shapes(self, options: Mapping[str, Any], so_far: list[Flag]) -> list[Flag]:
        """`so_far`, or the whole mix if a route's own shape is code."""
        if not self._is_mix or "routes" in options:
            return so_far
        for stored, name in product(self._routes.values(), SHAPE_SETTINGS):
            if (names := getattr(stored.settings, f"own_{name}")) and not getattr(stored.origin, name):
                raise InputError(
                    f"{self.folder} does not say where the shape {', '.join(names)} is; "
                    "name it with --set routes=FILE"
                )
            if any(map(names_code, getattr(stored.origin, name))):
                so_far = [_assignment("routes", self._mix(with_calls=True))]
        return so_far

    def _place(self, stored: DescribedRoute) -> str:
        """Where the run says that its environment is."""
        name = stored.settings.env
        place = stored.origin.env or (name if is_short_name(name) else None)
        if not place or place.startswith("__main__:"):
            flag = "--set routes=FILE" if self._is_mix else "--env"
            raise InputError(f"{self.folder} does not say where {name} is; name it with {flag}")
        return place

    def _mix(self, *, with_calls: bool) -> dict[str, Any]:
        """The stored routes, as a user would write them."""
        routes = {}
        for pattern, stored in self._routes.items():
            route = {"env": self._place(stored), "options": stored.options, "name": stored.settings.name}
            own = [name for name in SHAPE_SETTINGS if getattr(stored.settings, f"own_{name}") is not None]
            route |= {name: getattr(stored.origin, name) for name in own}
            routes[pattern] = (
                route | {"calls": stored.origin.calls} if with_calls and _parser_of(stored) else route
            )
        return routes

    def _as_played(self, spec: EnvSpec, calls: str | None) -> BySource[Route]:
        given = spec.routes.patterns
        was, now = (
            list(self._routes) if self._is_mix else [],
            list(given) if isinstance(spec, MixSpec) else [],
        )
        if set(was) != set(now):
            raise InputError(
                f"the run's routes were {was or 'none'}, and these are {now or 'none'}; "
                "they must be for the same sources"
            )
        routes = {}
        for pattern, route in given.items():
            with blame_route(pattern if self._is_mix else None):
                routes[pattern] = _route_as_played(route, self._routes[pattern], calls)
        return BySource.merging(routes)


def _parser_of(stored: DescribedRoute) -> str | None:
    """The name of the user's function that read the route's calls, if one did."""
    calls = stored.settings.calls
    return None if is_built_in_format(calls) else calls.partition("@")[0]


def _route_as_played(route: Route, stored: DescribedRoute, parser: str | None) -> Route:
    limits = parse_limits(stored.settings.limits)
    played = stored.settings.calls
    calls = route.calls or (anchored(parser or "") if _parser_of(stored) else played)
    # A function is known by its name, since its code may have been mended.
    same_calls = describe_calls(calls).partition("@")[0] == (_parser_of(stored) or played)
    if route.limits.over(limits) != limits or not same_calls:
        raise InputError("its limits or calls are not those that the run was played under")
    return replace(route, limits=limits, calls=calls, name=stored.settings.name)


def _class_at(place: str) -> type[Env]:
    # `make_env` would check a named environment's options, which are not known yet.
    return (EnvSpec(place, {}) if is_short_name(place) else make_env(place)).env_class


def _assignment(key: str, value: Any) -> Flag:
    return "--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def names_code(name: object) -> bool:
    """Whether a shape or a Gymnasium id starts with a module or a file to import."""
    return ":" in str(name)


def is_built_in_format(calls: str) -> bool:
    return calls in ("tags", "auto", *NAMED)


def options_to_name(
    kind: type[Env] | None, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The stored options that the user must give too. `kind` is None while the class may not be imported."""
    harmless = set(_harmless(kind, {**stored, **given})) if kind else set()
    return {
        name: value
        for name, value in stored.items()
        if value
        and name not in given
        and (_weakens_isolation(name, value) or (_holds_text(value) and name not in harmless))
    }


def _weakens_isolation(name: str, value: Any) -> bool:
    return name == "same_process" or (name, value) == ("network", "task")


def _harmless(kind: type[Env], options: Mapping[str, Any]) -> Iterator[str]:
    bases = {f"{base.__module__}:{base.__name__}" for base in kind.__mro__}
    built_ins = [name for name, (_, place) in BUILT_IN.items() if place in bases]
    for name in built_ins:
        yield from _DATA.get(name, ())
    if "gymnasium" in built_ins and not names_code(game := str(options.get("id"))):
        yield "id"
        # Other games may take the name of a module among their arguments.
        spec = gymnasium.registry.get(game)
        if spec and str(spec.entry_point).startswith("gymnasium.envs.toy_text."):
            yield "kwargs"
    for field in getattr(inspect.type_info(kind.Options), "fields", ()):
        if _is_a_choice(field.type) or options.get(field.name) == field.default:
            yield field.name


def _is_a_choice(kind: inspect.Type) -> bool:
    """Whether an option's type lists every value that it takes."""
    if isinstance(kind, inspect.UnionType):
        return all(map(_is_a_choice, kind.types))
    return isinstance(kind, inspect.LiteralType | inspect.EnumType | inspect.NoneType)


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str | dict)
