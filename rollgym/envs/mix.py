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
    #: The settings of a route for each source or glob, or the YAML or JSON file that holds them.
    routes: Any = None


class RouteSettings(Struct, frozen=True, kw_only=True):
    #: A name, a class or a spec.
    env: Any
    options: dict[str, Any] | None = None
    limits: Any = None
    #: A format's name, or a function.
    calls: Any = None
    #: Each is one shape or a list of them. An empty list turns off those of the whole mix.
    shape: Any = None
    group_shape: Any = None
    #: What the route's metrics are reported under.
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
