"""Opens an environment, or each route of a mix, to grade responses that are given as text."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

from rollgym.core.routing import BySource
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.mix import blame_route
from rollgym.envs.spec import Route
from rollgym.formats.logs import LogFormat, log_format
from rollgym.policies.tokenizer import Tokenizer


class Grader(NamedTuple):
    #: The route's, in a mix.
    name: str | None
    pool: Pool[Env]
    max_turns: int | None
    spelling: LogFormat | None


@asynccontextmanager
async def open_graders(
    routes: BySource[Route],
    tokenizer: Any,
    template_args: Mapping[str, Any] | None = None,
    max_turns: int | None = None,
) -> AsyncIterator[BySource[Grader]]:
    """`routes` have their calls settled. A route's own limit on turns outranks `max_turns`."""
    loaded = None if tokenizer is None else Tokenizer.load(tokenizer)
    graders = []
    async with AsyncExitStack() as stack:
        for route in routes.values:
            with blame_route(route.name):
                opening = route.spec.open(
                    limits=route.limits, scoring=True, native_calls=route.calls != "tags"
                )
                pool = await stack.enter_async_context(opening)
                spelling = log_format(route.calls, loaded, pool.toolbox.tools, template_args)
            turns = route.limits.turns or max_turns or route.spec.defaults.limits.turns
            graders.append(Grader(route.name, pool, turns, spelling))
        yield routes.with_values(graders)
