"""The options of `mix`, as users write them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from rollgym.core.options import parse_options
from rollgym.core.reading_settings import read_settings
from rollgym.core.settings import RUN, Limits
from rollgym.data.settings import read_mapping
from rollgym.errors import InputError, Problems

MIX = "mix"


class MixOptions(Struct, frozen=True):
    """The options of `mix`, which sends each row to an environment by the row's source."""

    #: A mapping from each source or glob to its route, or the YAML or JSON file that holds one.
    #: Paths in it are relative to the working directory.
    routes: Any = None


class RouteSettings(Struct, frozen=True, kw_only=True):
    """The keys of one route of a mix. Its environment's default temperature holds unless the run sets one."""

    #: A built-in's name, `file.py:Class`, `package.module:Class`, a class or an `EnvSpec`.
    env: Any
    #: That environment's options.
    options: dict[str, Any] | None = None
    #: Limits that outrank the run's and the environment's. A trainer's response length still caps them.
    limits: Any = None
    #: The call format's name, or a function. By default the run's if the environment has tools, else `tags`.
    calls: Any = None
    #: A shape or a list of them, in place of the run's. An empty list gives the route none.
    shape: Any = None
    #: A group shape or a list of them, in place of the run's. An empty list gives the route none.
    group_shape: Any = None
    #: What the route's metrics are reported under. By default its environment's name, such as `math`.
    name: str | None = None


def read_routes(given: Mapping[str, Any]) -> dict[str, RouteSettings]:
    routes = parse_options(MixOptions, given, MIX).routes
    if isinstance(routes, str) and not routes.lstrip().startswith("{"):
        routes = read_mapping(Path(routes).expanduser())
    if not (isinstance(routes, Mapping) and routes):
        raise InputError(
            "mix needs the option `routes`, a mapping of each source to its environment, "
            f"such as {{gsm8k: {{env: math}}}}; found {routes!r:.80}"
        )
    settings, problems = {}, Problems()
    for pattern, route in routes.items():
        with problems.catch(), blame_route(pattern):
            if not isinstance(pattern, str):
                raise InputError("a source's name is text, so put it in quotes")
            if not isinstance(route, Mapping):
                raise InputError(f"a route is a mapping, such as {{env: math}}, not {route!r:.60}")
            settings[pattern] = parse_options(RouteSettings, route, "a route")
    problems.raise_any()
    return settings


def parse_limits(given: Any) -> Limits:
    return read_settings({"limits": given}, RUN).limits


@contextmanager
def blame_route(name: object) -> Iterator[None]:
    """Put a route's name in front of any complaint about it. None stands for a plain environment."""
    try:
        yield
    except InputError as error:
        if name is None:
            raise
        raise InputError(*(f"route {name!r}: {problem}" for problem in error.args)) from None
