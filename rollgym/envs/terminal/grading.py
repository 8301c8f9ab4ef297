"""Decides what a run of the tests means: a grade, the agent's 0, or an outage."""

import time
from collections.abc import Sequence
from pathlib import Path

from rollgym.envs.terminal import controls
from rollgym.envs.terminal.evidence import Evidence
from rollgym.envs.terminal.plan import TaskPlan
from rollgym.envs.terminal.signs import Trouble, trouble_in
from rollgym.envs.terminal.trial import Trial
from rollgym.envs.terminal.verifier import RIGGED, Verifier, VerifierRun
from rollgym.sandboxes.container import ContainerBroken, ContainerEngine


class TaskGrader:
    """Grades the episodes of all tasks, on one engine."""

    def __init__(self, engine: ContainerEngine) -> None:
        self.engine = engine
        self._evidence: dict[tuple[Path, str], Evidence] = {}

    async def grade(self, trial: Trial, shell_pids: Sequence[int]) -> VerifierRun:
        """A run with a `failure` is the agent's doing. An outage raises `Unavailable`."""
        evidence, started = self._evidence_for(trial.plan), time.monotonic()
        try:
            async with trial.verifier(shell_pids, evidence.needs_live_files) as verifier:
                run = await verifier.run()
                if trouble := trouble_in(run, verifier.script):
                    await evidence.require_working(trouble, started)
                    # A loaded machine, or a download that failed once, is not the agent's doing either.
                    if trouble.kind in ("hung", "unfetched"):
                        run = await verifier.run()
                if run.failure:
                    await verifier.require_container()
                if run.value > 0 and await _is_rigged(run, verifier, evidence):
                    return VerifierRun.failed(RIGGED, run.output)
        except ContainerBroken as error:
            await evidence.require_working(Trouble("no reward", str(error)), started)
            return VerifierRun.failed(str(error))
        if run.value > 0:
            evidence.worked_at = max(evidence.worked_at, started)
        return run._replace(remarks=tuple(verifier.remarks))

    def _evidence_for(self, plan: TaskPlan) -> Evidence:
        key = plan.folder.path, plan.folder.digest
        if key not in self._evidence:
            self._evidence[key] = Evidence(self.engine, plan)
        return self._evidence[key]


async def _is_rigged(run: VerifierRun, verifier: Verifier, evidence: Evidence) -> bool:
    """Whether tests that must fail are paid too."""
    failing = controls.failing(verifier.tests) if run.value >= 1 else None
    if failing and evidence.follows_python is not False:
        control = await verifier.run(failing)
        if control.failure == RIGGED or (
            control.value >= 1 and await evidence.one_failure_costs_the_reward()
        ):
            return True
        if control.value < 1 and not verifier.is_beside_processes:
            return False
    control = await verifier.run(controls.paying_nothing(verifier.tests))
    return control.value > 0 or control.failure == RIGGED
