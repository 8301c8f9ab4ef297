"""What an audit found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: PPO's usual clipping range.
CLIP = 0.8, 1.2


class Statistics(NamedTuple):
    """How recorded log-probs differ from the model's."""

    #: Of the recorded log-prob less the model's.
    mean: float
    #: Of the differences' sizes: the median, the 90th and 99th percentiles, and the largest.
    sizes: tuple[float, ...]
    #: Of the importance ratio, which is the model's probability of a token over the recorded one.
    mean_ratio: float
    #: Its 1st and 99th percentiles.
    ratios: tuple[float, ...]
    #: The share of tokens whose ratio is outside `CLIP`.
    clipped: float
    #: The lowest and highest product of a sequence's ratios.
    sequence_ratios: tuple[float, float]

    @classmethod
    def of(cls, sequences: Sequence[NDArray[np.float32]]) -> "Statistics":
        """`sequences` holds each one's differences."""
        differences = np.concatenate(sequences)
        totals = np.array([sequence.sum(dtype=float) for sequence in sequences])
        with np.errstate(over="ignore"):
            ratios, products = np.exp(np.minimum(-differences, 80)), np.exp(-totals)
        return cls(
            mean=float(differences.mean(dtype=float)),
            sizes=tuple(np.quantile(np.abs(differences), [0.5, 0.9, 0.99, 1]).tolist()),
            mean_ratio=float(ratios.mean(dtype=float)),
            ratios=tuple(np.quantile(ratios, [0.01, 0.99]).tolist()),
            clipped=float(np.mean((ratios < CLIP[0]) | (ratios > CLIP[1]))),
            sequence_ratios=(float(products.min()), float(products.max())),
        )


class AuditFault(Enum):
    """The kinds of problem that are counted. All but RETOKENISED fail the audit."""

    BAD_RECORD = "a run's record contradicts itself or the model"
    LENGTHS = "ids, mask and log-probs differ in length"
    LOGPROBS = "a trained token has no valid log-prob"
    AFTER_STOP = "tokens after a stop tag are trained on"
    PADDING = "padding is trained on"
    DRIFT = "log-probs are not the model's for these ids"
    OVERALL_DRIFT = "each episode passes, but their log-probs together are not the model's"
    RETOKENISED = "a context tokenises differently as text, which is drift if the pipeline sends text"


class Cause(Enum):
    """Why log-probs are not the model's."""

    SHIFT = "shift"
    TEMPERATURE = "temperature"
    TOKEN = "token"
    DRIFT = "drift"
    UNKNOWN = "unknown"


class Diagnosis(NamedTuple):
    cause: Cause
    text: str
    #: For another temperature: the estimate, over the recorded one.
    factor: float | None = None
    #: For a changed token: its index in `response_ids`.
    position: int | None = None


class MeasuredNoise(NamedTuple):
    precision: str
    #: The root mean square of the differences that this precision explains, and of those that were found.
    expected: float
    found: float
    #: A temperature that is off by less than this share would pass.
    temperature_error: float
    #: False if a tolerance decided what passes.
    decides: bool


@dataclass
class Tally:
    #: The first problem of this kind, described.
    first: str
    episodes: int = 0


@dataclass
class AuditResult:
    #: What the sampler ran in, if that is known.
    precision: str | None = None
    episodes: int = 0
    #: Tokens that the policy sampled.
    sampled: int = 0
    #: Sampled tokens that follow a stop tag in another pipeline's episodes.
    after_stop: int = 0
    #: Another pipeline's episodes from which padding was removed.
    padded: int = 0
    #: Sampled tokens whose log-probs were recomputed.
    recomputed: int = 0
    statistics: Statistics | None = None
    noise: MeasuredNoise | None = None
    diagnosis: Diagnosis | None = None
    #: Sampled tokens whose log-probs were not recomputed, by reason.
    unchecked: Counter[str] = field(default_factory=Counter)
    #: Another pipeline's episodes that lack log-probs or a prompt, so that drift cannot be checked.
    unchecked_episodes: int = 0
    #: Whether there was a tokenizer to check text and stop tags with.
    text_checked: bool = False
    faults: dict[AuditFault, Tally] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return any(fault is not AuditFault.RETOKENISED for fault in self.faults)

    def add_fault(self, fault: AuditFault, description: str) -> None:
        """Count one more episode with this fault."""
        self.faults.setdefault(fault, Tally(description)).episodes += 1
