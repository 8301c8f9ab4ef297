"""What the audit asks of the model that it compares recorded log-probs with."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollgym.analysis.audit.logprobs.comparison import Comparison, SampledToken


class Span(NamedTuple):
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


def spans(prompt_length: int, tokens: Sequence[SampledToken], size: int) -> Iterator[Span]:
    """Divide the ids before the last token into spans of `size`, so that memory does not grow with them."""
    length = prompt_length + tokens[-1].position
    predicted: list[list[SampledToken]] = [[] for _ in range(0, length, size)]
    for token in tokens:
        predicted[(prompt_length + token.position - 1) // size].append(token)
    for number, group in enumerate(predicted):
        yield Span(number * size, min((number + 1) * size, length), group)
