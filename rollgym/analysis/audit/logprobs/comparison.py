"""Recorded log-probs beside a model's own, and what the audit asks of that model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
#: A distribution is kept as its `TOP` likeliest tokens, and `GROUPS` groups of the others.
TOP = GROUPS = 16
#: Stands for the log of zero, and can be multiplied without giving NaN.
IMPOSSIBLE = -1e4


class SampledToken(NamedTuple):
    """A token, and how it is said to have been drawn."""

    #: An index into `response_ids`.
    position: int
    id: int
    logprob: float
    temperature: float
    #: The tokens that a constraint left; empty for all.
    allowed: tuple[int, ...]


@dataclass(frozen=True)
class Comparison:
    """All but `raw` describe the model at each token's temperature and under its constraint."""

    position: NDArray[np.int64]
    id: NDArray[np.int64]
    temperature: Floats
    recorded: Floats
    expected: Floats
    #: The model's log-prob at temperature 1 and with no constraint, which some servers report instead.
    raw: Floats
    #: The `TOP` highest log-probs, in descending order.
    top: Floats
    #: The other tokens, in groups of about equal probability: the log of each group's total probability,
    #: and its tokens' mean log-prob.
    group_total: Floats
    group_mean: Floats
    #: The standard deviation of the error that half precision puts on a logit here. Zero if not measured.
    logit_noise: Floats

    @classmethod
    def of(cls, tokens: Sequence[SampledToken], **measured: Any) -> "Comparison":
        return cls(
            position=np.array([token.position for token in tokens]),
            id=np.array([token.id for token in tokens]),
            temperature=np.array([token.temperature for token in tokens], dtype=float),
            recorded=np.array([token.logprob for token in tokens], dtype=float),
            **{name: np.asarray(values, dtype=float) for name, values in measured.items()},
        )

    @classmethod
    def joined(cls, parts: Sequence["Comparison"]) -> "Comparison":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, which: Any) -> "Comparison":
        return Comparison(*(getattr(self, field.name)[which] for field in fields(self)))

    @property
    def difference(self) -> Floats:
        return self.recorded - self.expected

    def at_temperature(self, factor: float) -> "Comparison":
        """The same, if each temperature were `factor` times as high."""
        top = self.top / factor
        group_total = self.group_total + (1 / factor - 1) * self.group_mean
        parts = np.hstack([top, group_total])
        total = top[:, :1] + np.log(np.exp(parts - top[:, :1]).sum(axis=1, keepdims=True))
        return replace(
            self,
            temperature=self.temperature * factor,
            expected=self.expected / factor - total[:, 0],
            top=top - total,
            group_total=group_total - total,
            group_mean=self.group_mean / factor - total,
            logit_noise=self.logit_noise / factor,
        )


class Chunk(NamedTuple):
    """Ids that go through the model together, and the sampled tokens that they predict."""

    start: int
    end: int
    tokens: Sequence[SampledToken]


class Reference(ABC):
    """A model that recomputes log-probs."""

    #: Ids from this one on are not the model's.
    id_limit: int
    #: The half precision whose noise it measures. None if it measures none.
    precision: str | None = None

    @abstractmethod
    def compare(self, prompt: list[int], response: list[int], tokens: Sequence[SampledToken]) -> Comparison:
        """Recompute `tokens`, which belong to `response` and are in order of position."""

    def can_score(self, length: int) -> bool:
        """Whether the last of this many ids is within its reach."""
        return True

    def close(self) -> None:  # noqa: B027
        """Free what it holds."""


def spans(prompt_length: int, tokens: Sequence[SampledToken], size: int) -> Iterator[Chunk]:
    """Divide the ids before the last token into spans of `size`, so that memory does not grow with them."""
    length = prompt_length + tokens[-1].position
    predicted: list[list[SampledToken]] = [[] for _ in range(0, length, size)]
    for token in tokens:
        predicted[(prompt_length + token.position - 1) // size].append(token)
    for number, group in enumerate(predicted):
        yield Chunk(number * size, min((number + 1) * size, length), group)
