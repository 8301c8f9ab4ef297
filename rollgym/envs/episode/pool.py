"""What the episodes of one environment share while it is open: its options, resources and tools."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rollgym.concurrency import deadlines
from rollgym.core.settings import FALLBACK_LIMITS, Limits
from rollgym.core.task import Task
from rollgym.envs.episode.forfeits import Forfeits
from rollgym.envs.episode.session import Binding, Playable
from rollgym.envs.mistakes import check_class
from rollgym.tools.call_formats import NATIVE, TAGS
from rollgym.tools.episode_tools import EpisodeTools
from rollgym.tools.toolbox import Toolbox

log = logging.getLogger(__name__)
EnvT = TypeVar("EnvT", bound=Playable)


@dataclass(frozen=True)
class Pool(Generic[EnvT]):
    """Makes environments that share clients, indexes and limiters."""

    env_class: type[EnvT]
    options: Any
    resources: Any
    toolbox: Toolbox
    limits: Limits
    native_calls: bool
    forfeits: Forfeits = field(default_factory=Forfeits, compare=False)

    def new(self, limits: Limits | None = None) -> EnvT:
        """An instance for one episode, under the pool's limits or under `limits`."""
        env = self.env_class()
        self.bind(env, limits)
        return env

    def bind(self, env: EnvT, limits: Limits | None = None) -> None:
        tools = EpisodeTools(self.toolbox, env, NATIVE if self.native_calls else TAGS)
        env.rollgym_binding = Binding(
            self.options, self.resources, limits or self.limits, tools, self.forfeits
        )

    @contextmanager
    def borrow(self, task: Task | None = None) -> Iterator[EnvT]:
        """An instance that plays no episode, to ask for such things as its junk or its choices."""
        env = self.new()
        if task is not None:
            env.task = task
        try:
            yield env
        finally:
            try:
                env.close()
            except AttributeError as error:  # it may expect what only `areset` makes
                log.debug("an instance that was never reset did not close: %s", error)


@asynccontextmanager
async def open_pool(
    env_class: type[EnvT], options: Any, limits: Limits, native_calls: bool
) -> AsyncIterator[Pool[EnvT]]:
    """Start the tools' services and the environment's `connect`. Leave it in the task that entered it."""
    check_class(env_class)
    toolbox = Toolbox(env_class.tools_for(options), env_class.__name__)
    limits = limits.over(env_class.defaults(options).limits).over(FALLBACK_LIMITS)
    async with toolbox.open(), AsyncExitStack() as stack:
        if not native_calls:
            TAGS.stops(toolbox.tools)  # which refuses a name that cannot be a tag
        connecting = stack.enter_async_context(env_class.connect(options))
        resources = await deadlines.unless_hung(
            connecting, deadlines.HOOK_SECONDS, lambda: f"{env_class.__name__}.connect"
        )
        yield Pool(env_class, options, resources, toolbox, limits, native_calls)
