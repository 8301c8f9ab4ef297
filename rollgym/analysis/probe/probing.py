"""Checks rewards from both sides: junk must earn nothing, and a known right response everything."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from rollgym.analysis.probe.sampling import Key, Sample
from rollgym.concurrency.cancelling import gather_or_cancel
from rollgym.core.records import Reward
from rollgym.core.task import Task
from rollgym.envs.env import Env
from rollgym.envs.pool import Pool
from rollgym.envs.spec import EnvSpec
from rollgym.envs.written import grade_response
from rollgym.errors import Unavailable

COUNTS = ("tasks", "probed", "with_reference", "gamed", "reference_failing", "outages")


@dataclass
class Outcome:
    """What one task showed. An outage ends its probe, and leaves only what was proved before it."""

    source: str
    task_id: str
    has_reference: bool = False
    #: The reward of each kind of junk that earned one.
    junk: dict[str, float] = field(default_factory=dict)
    #: The best reference's reward, if every one was graded and fell short.
    reference: Reward | None = None
    outage: str | None = None

    @property
    def flagged(self) -> bool:
        return bool(self.junk or self.reference)


@dataclass
class Report:
    sources: dict[str, Counter[str]]
    #: The outcomes that have something to say, in the order of the rows.
    findings: list[Outcome] = field(default_factory=list)

    @property
    def total(self) -> Counter[str]:
        return sum(self.sources.values(), Counter())

    @property
    def flagged(self) -> set[Key]:
        return {(outcome.source, outcome.task_id) for outcome in self.findings if outcome.flagged}

    @property
    def unprobed(self) -> int:
        """Tasks with no verdict: outside the sample, or cut short by an outage before any finding."""
        total = self.total
        return total["tasks"] - total["probed"] + sum(not outcome.flagged for outcome in self.findings)

    def add(self, outcome: Outcome) -> None:
        self.sources[outcome.source].update(
            probed=1,
            with_reference=int(outcome.has_reference),
            gamed=int(bool(outcome.junk)),
            reference_failing=int(outcome.reference is not None),
            outages=int(outcome.outage is not None),
        )
        if outcome.flagged or outcome.outage is not None:
            self.findings.append(outcome)

    def to_dict(self) -> dict[str, Any]:
        def row(counts: Counter[str]) -> dict[str, int]:
            return {name: counts[name] for name in COUNTS}

        def finding(outcome: Outcome) -> dict[str, Any]:
            best = outcome.reference
            return asdict(outcome) | {"reference": best and {"reward": best.value, "metrics": best.metrics}}

        sources = {name: row(counts) for name, counts in self.sources.items()}
        return row(self.total) | {"sources": sources, "findings": list(map(finding, self.findings))}


async def probe_tasks(
    spec: EnvSpec,
    sample: Sample,
    *,
    allowed: float = 0.0,
    concurrency: int = 8,
    progress: Callable[[int, int, int], None] = lambda done, total, outages: None,
) -> Report:
    """Junk may earn up to `allowed`. At most `concurrency` tasks are in memory."""
    report = Report({source: Counter(tasks=count) for source, count in sorted(sample.counts.items())})
    max_turns = spec.defaults.limits.turns
    tasks, reading = iter(sample), asyncio.Lock()
    done = outages = 0

    async def next_task() -> Task | None:
        # In a thread, since reading past many large rows would stall the graders and their deadlines.
        async with reading:
            return await asyncio.to_thread(next, tasks, None)

    async def work(pool: Pool[Env]) -> None:
        nonlocal done, outages
        while task := await next_task():
            outcome = await _probe(pool, task, max_turns, allowed)
            del task  # before the next one is read
            report.add(outcome)
            done, outages = done + 1, outages + (outcome.outage is not None)
            progress(done, len(sample), outages)

    async with spec.open(scoring=True) as pool:
        progress(0, len(sample), 0)
        await gather_or_cancel(work(pool) for _ in range(min(concurrency, len(sample))))
    position = {key: n for n, key in enumerate(sample.keys)}
    report.findings.sort(key=lambda outcome: position[outcome.source, outcome.task_id])
    return report


async def _probe(pool: Pool[Env], task: Task, max_turns: int | None, allowed: float) -> Outcome:
    async def play(name: str, response: str | list[str]) -> Reward:
        try:
            return await grade_response(pool.new(), task, response, max_turns)
        except Exception as error:
            error.add_note(f"while grading {name} for task {task.label}")
            raise

    outcome = Outcome(*task.key)
    try:
        with pool.borrow(task) as env:
            references, junk = env.references(task), env.junk(task)
        outcome.has_reference = bool(references)
        for name, response in junk.items():
            if (earned := (await play(f"the junk {name!r}", response)).value) > allowed:
                outcome.junk[name] = earned
        rewards = []
        for response in references:
            rewards.append(await play("a reference", response))
            if rewards[-1].value >= 1:
                return outcome
        outcome.reference = max(rewards, key=lambda reward: reward.value, default=None)
    except Unavailable as outage:
        outcome.outage = str(outage)
    return outcome
