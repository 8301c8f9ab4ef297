"""What an audit found."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Problem(NamedTuple):
    #: An index into `response_ids`, where the problem has a place.
    position: int | None
    text: str

    def describe(self, episode: str) -> str:
        """The problem as one line, after the name of its episode."""
        place = "" if self.position is None else f", position {self.position}"
        return f"{episode}{place}: {self.text}"


class Fault(Enum):
    """The kinds of problem that are counted. All but RETOKENISED fail the audit."""

    BAD_RECORD = "a run's record contradicts itself or the model"
    LENGTHS = "ids, mask and log-probs differ in length"
    LOGPROBS = "a trained token has no valid log-prob"
    AFTER_STOP = "tokens after a stop tag are trained on"
    DRIFT = "log-probs are not the model's for these ids"
    RETOKENISED = "a context tokenises differently as text, which is drift if the pipeline sends text"


@dataclass
class Tally:
    #: The first problem of this kind, described.
    first: str
    episodes: int = 0


@dataclass
class AuditResult:
    episodes: int = 0
    #: Tokens that the policy sampled.
    sampled: int = 0
    #: Sampled tokens that follow a stop tag in another pipeline's episodes.
    after_stop: int = 0
    #: Sampled tokens whose log-probs were recomputed and passed, and the largest difference among them.
    recomputed: int = 0
    largest_error: float = 0.0
    #: The largest difference among those that did not pass.
    largest_drift: float = 0.0
    #: Sampled tokens whose log-probs were not recomputed, by reason.
    unchecked: Counter[str] = field(default_factory=Counter)
    #: Another pipeline's episodes that lack log-probs or a prompt, so that drift cannot be checked.
    unchecked_episodes: int = 0
    #: Whether there was a tokenizer to check text and stop tags with.
    text_checked: bool = False
    faults: dict[Fault, Tally] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(fault is not Fault.RETOKENISED for fault in self.faults)

    def add_fault(self, fault: Fault, description: str) -> None:
        """Count one more episode with this fault."""
        self.faults.setdefault(fault, Tally(description)).episodes += 1
