"""One episode of an `AgentEnv`: runs its `solve`, and checks what that returns."""

import asyncio
import inspect
from collections.abc import Mapping
from functools import partial

from rollgym.concurrency.threads import start_thread
from rollgym.core.records import Reward
from rollgym.envs.agent.endpoint import Endpoint, Solved
from rollgym.envs.agent.env import AgentEnv
from rollgym.envs.agent.programs import AgentsRequests, Programs
from rollgym.envs.episode.session import Session, forfeit
from rollgym.errors import first_line


class AgentSession(Session):
    """A session in which the environment, and not the episode loop, asks for each turn."""

    #: Each trained role's grade, if `solve` returned one for each.
    role_grades: Mapping[str, float] = {}
    _programs: Programs | None = None

    @property
    def notes(self) -> dict[str, str]:
        """What the agent's programs have printed."""
        return self._programs.notes if self._programs else {}

    @property
    def metrics(self) -> dict[str, float]:
        return self._programs.metrics if self._programs else {}

    async def solve(self, endpoint: Endpoint, requests: AgentsRequests) -> Reward:
        assert isinstance(self._env, AgentEnv)
        self._seed_instance()
        self._requests = requests
        self._programs = self._env.rollgym_programs = Programs(requests, self.stopwatch.now)
        reward = await self._graded_by("solve", self._solve(endpoint))
        if self.role_grades:
            self._watch_forfeits(min(self.role_grades.values()))
        return reward

    async def _solve(self, endpoint: Endpoint) -> Reward | float:
        assert isinstance(self._env, AgentEnv)
        solve = partial(self._env.solve, self._task, endpoint)
        try:
            if inspect.iscoroutinefunction(solve):
                returned = await solve()
            else:
                returned = await asyncio.wrap_future(start_thread(solve))
            # A coroutine under a plain decorator has yet to run.
            solved: Solved = await returned if inspect.isawaitable(returned) else returned
        except Exception as error:
            if not self._requests.gave_up(error):
                raise
            return forfeit(self._env, agent_error=f"{type(error).__name__}: {first_line(error)[:300]}")
        if not isinstance(solved, Mapping):
            return solved
        reward, self.role_grades = self._requests.roles.pay(solved, [action.role for action in self.actions])
        return reward

    async def _tear_down(self, failed: bool) -> None:
        try:
            if self._programs:
                await self._programs.aclose()
        finally:
            await super()._tear_down(failed)

    def _waits_on_others(self) -> bool:
        """The time for `solve` starts again with each request."""
        is_active = self._requests.idle_seconds < (self._hook_seconds or 0)
        return is_active or super()._waits_on_others()
