"""Opens an environment, or each route of a mix, to grade responses that are given as text."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from rollgym.core.routing import BySource
from rollgym.core.settings import Settings
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.mix import blame_route
from rollgym.envs.spec import Route
from rollgym.formats.logs import LogFormat, log_format
from rollgym.policies.tokenizer import Tokenizer


class RouteGrader(NamedTuple):
    #: The route's, in a mix.
    name: str | None
    pool: Pool[Env]
    max_turns: int | None
    log_format: LogFormat | None


@asynccontextmanager
async def open_graders(routes: BySource[Route], settings: Settings) -> AsyncIterator[BySource[RouteGrader]]:
    """Open each route for grading. Turns are limited only if a setting or a preset says so."""
    loaded = None if settings.tokenizer is None else Tokenizer.load(settings.tokenizer)
    graders = []
    async with AsyncExitStack() as stack:
        for route in routes.values:
            with blame_route(route.name):
                pool = await stack.enter_async_context(route.open(scoring=True))
                of_logs = log_format(route.calls, loaded, pool.toolbox.tools, settings.template_args)
            graders.append(RouteGrader(route.name, pool, route.limits_in_force.turns, of_logs))
        yield routes.with_values(graders)
