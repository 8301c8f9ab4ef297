"""What other containers show of a task's tests. Each question is asked only when a grade depends on it."""

import asyncio
import math
import re
import time
from contextlib import suppress

from rollgym.envs.terminal import controls
from rollgym.envs.terminal.folder import SOLVE_SCRIPT
from rollgym.envs.terminal.plan import TaskPlan
from rollgym.envs.terminal.signs import Trouble, trouble_in
from rollgym.envs.terminal.trial import Trial
from rollgym.envs.terminal.verifier import VerifierRun
from rollgym.errors import InputError, Unavailable
from rollgym.sandboxes.container import ContainerBroken, ContainerEngine


class VerifierOutage(Unavailable):
    """A task's tests cannot run, whatever the agent does."""

    #: Whether they lack something that test.sh was to fetch.
    is_unfetched = False


class Evidence:
    """A task's episodes share it, and wait for each other's answers."""

    def __init__(self, engine: ContainerEngine, plan: TaskPlan) -> None:
        self._engine, self._plan, self._has_solution = engine, plan, plan.folder.has(SOLVE_SCRIPT)
        self._lock = asyncio.Lock()
        #: When the tests were last seen to work, and when and why they were last seen not to.
        self.worked_at = self._failed_at = -math.inf
        self._outage: Trouble
        #: What `one_failure_costs_the_reward` found. None until it has been asked.
        self.follows_python: bool | None = None
        self._needs_live_files: bool | None = None

    async def require_working(self, trouble: Trouble, since: float) -> None:
        """Raise if nobody's tests run. Those that have worked once still do, unless they use the network."""
        if trouble.kind == "doubtful" and not self._has_solution:
            return
        may_change = self._plan.verifier.network and trouble.kind != "doubtful"
        async with self._lock:
            if self.worked_at >= since or (self.worked_at > -math.inf and not may_change):
                return
            if self._failed_at < since:
                try:
                    outage = await self._find_outage()
                except ContainerBroken as error:
                    outage = Trouble("no reward", str(error))
                if outage is None:
                    self.worked_at = time.monotonic()
                    return
                self._failed_at, self._outage = time.monotonic(), outage
        name = self._plan.folder.path.name
        failure = VerifierOutage(f"the tests of task {name} cannot grade anyone: {self._outage.text}")
        failure.is_unfetched = self._outage.kind == "unfetched"
        raise failure

    async def one_failure_costs_the_reward(self) -> bool:
        """Not so if the Python tests are unused, write the reward themselves, or have a pass mark."""
        async with self._lock:
            if self.follows_python is None:
                async with Trial.untouched(self._engine, self._plan) as trial, trial.verifier() as verifier:
                    failing = await verifier.run(controls.stubs(verifier.tests, passing=False))
                    passing = await verifier.run(controls.stubs(verifier.tests, passing=True))
                self.follows_python = failing.value < 1 <= passing.value
        return self.follows_python

    async def needs_live_files(self) -> bool:
        """Whether the solution earns more beside its processes, as when the tests await a daemon's output."""
        if self._plan.options.grade_in_place or not self._has_solution:
            return self._plan.options.grade_in_place
        async with self._lock:
            if self._needs_live_files is None:
                apart = (await self._solved(in_place=False))[0].value
                self._needs_live_files = apart < 1 and (await self._solved(in_place=True))[0].value > apart
        return self._needs_live_files

    async def _find_outage(self) -> Trouble | None:
        """Until it is solved, a sound task may hang or give no reward. So more than one thing is tried."""
        async with Trial.untouched(self._engine, self._plan) as trial, trial.verifier() as verifier:
            if (trouble := trouble_in(await verifier.run(), verifier.script)) is None:
                return None
            passing = controls.stubs(verifier.tests, passing=True)
            stubs_are_paid = bool(passing) and (await verifier.run(passing)).value > 0
        if self._has_solution:
            if (solved := (await self._solved(in_place=True))[1]) is None:
                return None
            # The solution may just be wrong. But nobody could know to supply what the task never names.
            if solved.lacks and not re.search(
                rf"\b{re.escape(solved.lacks)}\b", self._plan.folder.instruction
            ):
                return solved
            trouble = solved
        if trouble.kind == "doubtful" or (stubs_are_paid and trouble.kind != "unfetched"):
            return None
        return trouble

    async def _solved(self, *, in_place: bool) -> tuple[VerifierRun, Trouble | None]:
        async def answer() -> bool:
            return in_place

        async with Trial.untouched(self._engine, self._plan) as trial:
            with suppress(InputError):  # it may ask for a variable that the user has not named
                await trial.solve()
            async with trial.verifier(in_place=answer) as verifier:
                run = await verifier.run()
                return run, trouble_in(run, verifier.script)
