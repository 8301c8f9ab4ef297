"""An engine's routes: each is an environment with its own limits and call format, on one shared policy."""

from dataclasses import dataclass, replace

from rollgym.core.records import Limits
from rollgym.core.routing import BySource
from rollgym.envs.agent import AgentEnv
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.mix import blame_route
from rollgym.envs.spec import EnvSpec, Route, is_mix, routes_of
from rollgym.errors import InputError
from rollgym.formats.calls import ParseCalls, check_calls, given_syntax
from rollgym.policies.policy import Sampling
from rollgym.rollout.context.chat import ChatApi
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.distinct import DistinctGroups
from rollgym.rollout.gateway.gateway import Gateway


@dataclass(frozen=True, eq=False)
class OpenRoute:
    #: With its call format settled. The limits in force are the pool's.
    settings: Route
    pool: Pool[Env]
    model: Model | ChatApi
    sampling: Sampling
    #: Set if the environment's groups share a draw.
    groups: DistinctGroups | None = None
    #: Plays the episodes of an `AgentEnv`.
    gateway: Gateway | None = None


def has_agent(route: Route) -> bool:
    return issubclass(route.spec.env_class, AgentEnv)


def settle_routes(spec: EnvSpec, limits: Limits | None, calls: str | ParseCalls) -> BySource[Route]:
    """The routes, with `limits` and `calls` for what they leave unset.

    In a mix, `calls` is only for the routes that list tools, or whose agent brings its own.
    """

    def takes_calls(route: Route) -> bool:
        return route.calls is None and (not is_mix(spec) or bool(route.spec.tools) or has_agent(route))

    def settle(route: Route) -> Route:
        with blame_route(route.name):
            own_calls = calls if takes_calls(route) else route.calls or "tags"
            if has_agent(route):
                given_syntax(own_calls)
            else:
                check_calls(own_calls, route.spec.tools, route.spec.name)
        return replace(route, limits=route.limits.over(limits or Limits()), calls=own_calls)

    given = routes_of(spec)
    settled = given.map(settle)
    if calls != "tags" and not any(map(takes_calls, given.values)):
        name = getattr(calls, "__name__", calls)
        raise InputError(f"calls={name} would apply to no route: each has its own `calls`, or lists no tools")
    return settled
