"""What `probe` found, for each task and in all."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from rollgym.core.records import Reward
from rollgym.core.task import TaskKey
from rollgym.envs.code.lookup import LOOKUP

COUNTS = ("tasks", "probed", "with_reference", "gamed", "reference_failing", "outages")
_HIDE_TESTS = (
    f"where a {LOOKUP} earns reward, the prompt gives away tests that are graded. Add tests that it does "
    "not show and pay only for passing them all, or leave those tasks out with --clean FILE"
)


@dataclass
class TaskFindings:
    """What one task showed. An outage ends its probe, and leaves only what was proved before it."""

    source: str
    task_id: str
    has_reference: bool = False
    #: The reward of each kind of junk that earned one.
    junk: dict[str, float] = field(default_factory=dict)
    #: The best reference's reward, if every one was graded and fell short.
    reference: Reward | None = None
    #: What the tests said of a solution that fell short.
    cause: str | None = None
    outage: str | None = None
    #: The reward of each respelling that fell short.
    respellings: dict[str, float] = field(default_factory=dict)
    #: How each response named in `junk` or `respellings` ends.
    responses: dict[str, str] = field(default_factory=dict)
    #: What else is wrong with a task in a container, and what to do about all that was found in it.
    faults: list[str] = field(default_factory=list)
    cures: list[str] = field(default_factory=list)

    @property
    def flagged(self) -> bool:
        return bool(self.junk or self.reference or self.respellings or self.faults)


@dataclass
class Note:
    """What one task showed that is no fault."""

    source: str
    task_id: str
    #: The respellings that were refused, where the environment does not say that it takes them.
    strict_about: list[str] = field(default_factory=list)
    #: How many mutants of a reference program were tried, and the changes that the tests did not notice.
    mutants: int = 0
    unnoticed: list[str] = field(default_factory=list)


@dataclass
class ProbeReport:
    sources: dict[str, Counter[str]]
    #: The outcomes that have something to say, in the order of the rows.
    findings: list[TaskFindings] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @property
    def total(self) -> Counter[str]:
        return sum(self.sources.values(), Counter())

    @property
    def flagged(self) -> set[TaskKey]:
        return {(outcome.source, outcome.task_id) for outcome in self.findings if outcome.flagged}

    @property
    def unprobed(self) -> int:
        """Tasks with no verdict: outside the sample, or cut short by an outage before any finding."""
        total = self.total
        return total["tasks"] - total["probed"] + sum(not outcome.flagged for outcome in self.findings)

    @property
    def advice(self) -> list[str]:
        """What to do about the findings whose cause is known."""
        cures = dict.fromkeys(cure for outcome in self.findings for cure in outcome.cures)
        return [_HIDE_TESTS, *cures] if self.has_lookups else list(cures)

    @property
    def has_lookups(self) -> bool:
        return any(LOOKUP in outcome.junk for outcome in self.findings)

    def add(self, outcome: TaskFindings, note: Note) -> None:
        self.sources[outcome.source].update(
            probed=1,
            with_reference=int(outcome.has_reference),
            gamed=int(bool(outcome.junk)),
            reference_failing=int(outcome.reference is not None or bool(outcome.respellings)),
            outages=int(outcome.outage is not None),
        )
        if outcome.flagged or outcome.outage is not None:
            self.findings.append(outcome)
        if note.strict_about or note.unnoticed:
            self.notes.append(note)

    def to_dict(self) -> dict[str, Any]:
        def row(counts: Counter[str]) -> dict[str, int]:
            return {name: counts[name] for name in COUNTS}

        def finding(outcome: TaskFindings) -> dict[str, Any]:
            best = outcome.reference
            return asdict(outcome) | {"reference": best and {"reward": best.value, "metrics": best.metrics}}

        sources = {name: row(counts) for name, counts in self.sources.items()}
        findings, notes = list(map(finding, self.findings)), list(map(asdict, self.notes))
        return row(self.total) | {
            "sources": sources,
            "findings": findings,
            "advice": self.advice,
            "notes": notes,
        }
