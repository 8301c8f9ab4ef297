"""An engine's routes: each is an environment with its own limits and call format, on one shared policy."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from rollgym.core.routing import BySource
from rollgym.core.settings import SHAPE_SETTINGS, Faults, Limits, Sampling, Settings
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.mistakes import uses_own_tools
from rollgym.envs.mix import blame_route
from rollgym.envs.spec import BUILT_IN, EnvSpec, Route, anchored_shapes
from rollgym.errors import InputError, Problems
from rollgym.formats.calls import given_syntax, name_of
from rollgym.formats.chat_format import ChatFormat
from rollgym.policies.chat.client import ChatClient
from rollgym.policies.policy import Policy
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.context.chat import ChatApi
from rollgym.rollout.context.compaction import check_context_limit
from rollgym.rollout.context.decoders import Decoders, compile_choices, marker_ids
from rollgym.rollout.context.framing import Framing
from rollgym.rollout.context.tokens import Model
from rollgym.rollout.distinct import DistinctGroups
from rollgym.rollout.gateway.gateway import Gateway
from rollgym.rollout.group_shaping import GroupShaping, group_function
from rollgym.rollout.shaping import load_shapes
from rollgym.rollout.trajectory import Trajectory

log = logging.getLogger(__name__)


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
    shape: Callable[[Trajectory], Trajectory] | None = None
    group_shaping: GroupShaping | None = None


def settle_routes(spec: EnvSpec, settings: Settings) -> BySource[Route]:
    """The spec's routes, with the limits, calls and shapes of `settings` for what they leave unset.

    Raises `InputError` for every setting that would have no effect.
    """
    given, problems = spec.routes, Problems()

    def takes_calls(route: Route) -> bool:
        return route.calls is None and (route.name is None or route.has_agent or may_offer_tools(route.spec))

    def settle(route: Route) -> Route:
        calls = settings.calls if takes_calls(route) else route.calls or "tags"
        settled = dataclasses.replace(route, limits=route.limits.over(settings.limits), calls=calls)
        with problems.catch(), blame_route(route.name):
            _check_calls(settled)
        with problems.catch(), blame_route(route.name):
            Problems(_idle_limits(route.limits, [settled])).raise_any()
        return settled

    routes = given.map(settle)
    problems += _idle_limits(settings.limits, routes.values)
    for name, value in asdict(settings.limits).items():
        if value is not None and all(getattr(route.limits, name) for route in given.values):
            problems.append(f"the limit `{name}` would apply to no route, since each has its own")
    if settings.calls != "tags" and not any(map(takes_calls, given.values)):
        problems.append(
            f"calls={name_of(settings.calls)} would apply to no route: "
            "each has its own `calls`, or lists no tools"
        )
    with problems.catch():
        routes = settle_shapes(routes, settings)
    problems.raise_any()
    return routes


def settle_shapes(routes: BySource[Route], settings: Settings) -> BySource[Route]:
    """The routes, with the shapes of `settings` where they have none of their own. Each is checked."""
    problems = Problems()
    for name in SHAPE_SETTINGS:
        if getattr(settings, name) and all(getattr(route, name) is not None for route in routes.values):
            problems.append(f"`{name}` would apply to no route, since each has its own")
    owners: list[Settings | Route] = [settings, *routes.values]
    for owner in owners:
        with problems.catch(), blame_route(getattr(owner, "name", None)):
            load_shapes(owner.shape or ())
            for shape in owner.group_shape or ():
                group_function(shape)
    problems.raise_any()
    return routes.map(
        lambda route: dataclasses.replace(
            route,
            shape=settings.shape if route.shape is None else route.shape,
            group_shape=settings.group_shape if route.group_shape is None else route.group_shape,
        )
    )


def with_anchored_shapes(settings: Settings) -> Settings:
    """The settings with absolute paths to the files of their shapes, which hold in any process."""
    return replace(settings, **{name: anchored_shapes(getattr(settings, name)) for name in SHAPE_SETTINGS})


async def open_group_shaping(route: Route, faults: Faults, stack: AsyncExitStack) -> GroupShaping | None:
    if not route.group_shape:
        return None
    return await stack.enter_async_context(
        GroupShaping(route.group_shape, faults, shares_thought=route.shares_thought)
    )


def may_offer_tools(spec: EnvSpec) -> bool:
    return bool(spec.tools) or uses_own_tools(spec.env_class)


def _check_calls(route: Route) -> None:
    given_syntax(route.calls)
    if route.calls != "tags" and not (route.has_agent or may_offer_tools(route.spec)):
        raise InputError(
            f"calls={name_of(route.calls)} needs an environment that lists tools, or that sets self.tools; "
            f"{route.spec.name} has none"
        )


def _idle_limits(limits: Limits, routes: Sequence[Route]) -> Iterator[str]:
    """The limits that the user set for these routes, and that none of them would heed."""
    if limits.overlong and not any(route.limits_in_force.prompt_tokens for route in routes):
        yield "`overlong` has no effect without the limit `prompt_tokens` (--max-prompt-tokens)"
    if limits.tool_seconds and all(route.has_agent for route in routes):
        yield "the limit `tool_seconds` has no effect on an AgentEnv, whose agent runs its own tools"
    # A user's environment may read the limit for calls that it answers by hand.
    elif limits.tool_seconds and all(
        route.spec.name in BUILT_IN and not route.spec.tools for route in routes
    ):
        yield "the limit `tool_seconds` has no effect, since the environment has no tools under these options"


async def open_routes(
    routes: BySource[Route], policy: Policy | ChatClient, settings: Settings, stack: AsyncExitStack
) -> BySource[OpenRoute]:
    """Open the environments and start the policy, in that order, since a model is slow to load."""
    pools = []
    for route in routes.values:
        with blame_route(route.name):
            pools.append(await stack.enter_async_context(route.open()))
            if isinstance(policy, ChatClient):
                ChatApi.check(route, pools[-1], settings)

    stack.push_async_callback(policy.aclose)
    fit: Callable[[Route, Pool[Env]], Model | ChatApi]
    if isinstance(policy, ChatClient):
        await policy.start()
        fit = partial(ChatApi.of, policy, settings)
    else:
        given = settings.tokenizer
        tokenizer = await policy.start(
            None if given is None else await asyncio.to_thread(Tokenizer.load, given)
        )
        fit = partial(_fit_model, policy, tokenizer, settings)

    opened = []
    for route, pool in zip(routes.values, pools, strict=True):
        with blame_route(route.name):
            model, gateway, sampling = fit(route, pool), None, settings.sampling
            if sampling.temperature is None:
                sampling = replace(sampling, temperature=route.spec.defaults.temperature)
            if route.has_agent and isinstance(model, Model):
                gateway = await stack.enter_async_context(Gateway(model, pool, route.calls))
            shapes = load_shapes(route.shape or ()), await open_group_shaping(route, settings.faults, stack)
            opened.append(
                OpenRoute(route, pool, model, sampling, DistinctGroups.of(model, pool), gateway, *shapes)
            )
    if settings.seed is not None and any(route.sampling.effective_temperature > 0 for route in opened):
        if isinstance(policy, ChatClient):
            log.warning("the seed is sent to the chat API, which need not give the same replies for it")
        elif not policy.seeded:
            log.warning("a seed repeats a run only on a server with --enable-deterministic-inference")
    return routes.with_values(opened)


def _fit_model(
    policy: Policy, tokenizer: Tokenizer, settings: Settings, route: Route, pool: Pool[Env]
) -> Model:
    """Check that the policy and its template can play this route."""
    check_context_limit(pool.limits, policy)
    # An agent's tools come with its requests, and the gateway sets up their format.
    calls = "tags" if route.has_agent else route.calls
    chat = ChatFormat(tokenizer, pool.toolbox.tools, calls, settings.template_args)
    if role := pool.env_class.observation_role or ("tool" if chat.native else None):
        chat.check(role)
    with pool.borrow() as env:
        marker_ids(tokenizer, env.markers(None))
        tries = compile_choices(tokenizer, env.choices())
    if tries and not policy.scores_candidates:
        raise InputError(f"{type(policy).__name__} cannot constrain a turn or run a beam; hf: and SGLang can")
    return Model(policy, tokenizer, Framing(tokenizer, chat, pool.limits), Decoders(tokenizer, tries), chat)
