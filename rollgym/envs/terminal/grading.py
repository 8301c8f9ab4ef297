"""Decides what a run of the tests means: a grade, the agent's 0, or an outage."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rollgym.envs.terminal import controls
from rollgym.envs.terminal.folder import SOLVE_SCRIPT, TEST_SCRIPT
from rollgym.envs.terminal.plan import TaskPlan
from rollgym.envs.terminal.signs import sign_of_not_running
from rollgym.envs.terminal.trial import Trial
from rollgym.envs.terminal.verifier import Verifier, VerifierRun
from rollgym.errors import InputError, Unavailable
from rollgym.sandboxes.archives import File
from rollgym.sandboxes.container import ContainerBroken, ContainerEngine

RIGGED = "the tests were paid even when changed so that they must fail, so something else set the reward"


class VerifierOutage(Unavailable):
    """A task's tests cannot run, whatever the agent does."""


class Trouble(NamedTuple):
    """Why a run of the tests may say nothing of the agent's work."""

    text: str
    #: "broken" gave no reward. "unfetched" lacks what the tests need. "missing" lacks what the agent may owe.
    kind: Literal["broken", "hung", "unfetched", "missing"]
    #: The command or module that is missing.
    name: str = ""


@dataclass
class _Known:
    """What other containers have shown of one task's tests."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    #: When they were last seen to work, and when and how they were last seen not to.
    worked_at: float = -math.inf
    failed_at: float = -math.inf
    outage: str = ""
    #: Whether the reward follows the Python tests alone.
    follows_python: bool | None = None


class TaskGrader:
    """Grades the episodes of all tasks, on one engine."""

    def __init__(self, engine: ContainerEngine) -> None:
        self.engine = engine
        self._known: defaultdict[str, _Known] = defaultdict(_Known)

    async def grade(self, trial: Trial, shell_pids: Sequence[int]) -> VerifierRun:
        """A run with a `failure` is the agent's doing. An outage raises `Unavailable`."""
        plan, started = trial.plan, time.monotonic()
        try:
            async with trial.verifier(shell_pids) as verifier:
                run = await verifier.run()
                if trouble := _trouble(run, verifier):
                    await self._require_working(plan, trouble, started)
                    # A loaded machine, or a download that failed once, is not the agent's doing either.
                    if trouble.kind in ("hung", "unfetched"):
                        run = await verifier.run()
                if run.failure:
                    await verifier.require_container()
                if run.value >= 1 and await self._is_rigged(plan, verifier):
                    return VerifierRun.failed(RIGGED, run.output)
        except ContainerBroken as error:
            await self._require_working(plan, Trouble(str(error), "broken"), started)
            return VerifierRun.failed(str(error))
        if run.value > 0:
            self._known[plan.folder.digest].worked_at = started
        return run

    async def _require_working(self, plan: TaskPlan, trouble: Trouble, since: float) -> None:
        """Tests that have worked once still do, unless they use the network."""
        if trouble.kind == "missing" and not plan.folder.has(SOLVE_SCRIPT):
            return
        known = self._known[plan.folder.digest]
        may_change = plan.verifier.network and trouble.kind != "missing"
        async with known.lock:
            if known.worked_at >= since or (known.worked_at > -math.inf and not may_change):
                return
            if known.failed_at < since:
                if (outage := await self._outage(plan)) is None:
                    known.worked_at = time.monotonic()
                    return
                known.failed_at, known.outage = time.monotonic(), outage
        raise VerifierOutage(
            f"the tests of task {plan.folder.path.name} cannot run for anyone: {known.outage}"
        )

    async def _outage(self, plan: TaskPlan) -> str | None:
        """Why the tests cannot run. Unsolved, a sound task may hang or give no reward, so more is tried."""
        try:
            async with Trial.untouched(self.engine, plan) as trial, trial.verifier() as verifier:
                if (trouble := _trouble(await verifier.run(), verifier)) is None:
                    return None
                passing = controls.stubs(verifier.tests, passing=True)
                if passing and trouble.kind in ("broken", "hung") and (await verifier.run(passing)).value > 0:
                    return None
            if not plan.folder.has(SOLVE_SCRIPT):
                return None if trouble.kind == "missing" else trouble.text
            async with Trial.untouched(self.engine, plan) as trial:
                with suppress(InputError):  # it may ask for a variable that the user has not named
                    await trial.solve()
                async with trial.verifier() as verifier:
                    solved = _trouble(await verifier.run(), verifier)
        except ContainerBroken as error:
            return str(error)
        # A solution may just be wrong, and so leave the same thing missing as no solution does.
        return (
            None
            if solved is None or (solved.kind == "missing" and not _owed_by_tests(solved, plan))
            else solved.text
        )

    async def _is_rigged(self, plan: TaskPlan, verifier: Verifier) -> bool:
        known = self._known[plan.folder.digest]
        if known.follows_python is not False and (failing := controls.failing(verifier.tests)):
            if (await verifier.run(failing)).value < 1:
                return False
            async with known.lock:
                if known.follows_python is None:
                    known.follows_python = await self._follows_python(plan)
            if known.follows_python:
                return True
        return (await verifier.run(controls.paying_nothing(verifier.tests))).value > 0

    async def _follows_python(self, plan: TaskPlan) -> bool:
        """If not, failing them proves nothing: they may be unused, or write the reward themselves."""
        async with Trial.untouched(self.engine, plan) as trial, trial.verifier() as verifier:
            if (await verifier.run(controls.stubs(verifier.tests, passing=False))).value >= 1:
                return False
            return (await verifier.run(controls.stubs(verifier.tests, passing=True))).value >= 1


def _owed_by_tests(trouble: Trouble, plan: TaskPlan) -> bool:
    """Whether what is missing is something that the instruction never names."""
    return trouble.name.lower() not in plan.folder.instruction.lower()


def _trouble(run: VerifierRun, verifier: Verifier) -> Trouble | None:
    if run.value > 0:
        return None
    script = (verifier.tests.get(TEST_SCRIPT, File()).content or b"").decode(errors="replace")
    sign = sign_of_not_running(run.output, script)
    if sign and sign.missing is None:
        return Trouble(sign.line, "unfetched")
    if run.failure:
        last = run.output.strip().rpartition("\n")[2][-300:]
        return Trouble(
            f"{run.failure}{last and f'; their last line is: {last}'}", "hung" if run.hung else "broken"
        )
    return Trouble(sign.line, "missing", sign.missing) if sign and sign.missing else None
