"""Counts why an episode has several sequences, and what they cost."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import get_args

from rollgym.rollout.gateway.history import Cause
from rollgym.rollout.segments import EpisodeSequence


def fork_metrics(sequences: Sequence[EpisodeSequence]) -> dict[str, float]:
    """Every episode has every name, so that a mean over episodes is the rate."""
    causes = [sequence.cause for sequence in sequences]
    metrics = {f"forks_{cause}": float(causes.count(cause)) for cause in get_args(Cause)}
    return metrics | {"repeated_share": _repeated_share(sequences)}


def _repeated_share(sequences: Sequence[EpisodeSequence]) -> float:
    """The share of all tokens that a trainer would save if it computed each common start once."""
    if len(sequences) < 2:
        return 0.0
    # In sorted order, each shares its longest start with a neighbour.
    ordered = sorted(sequence.prompt_ids + sequence.response_ids for sequence in sequences)
    repeated = sum(_common_start(first, second) for first, second in pairwise(ordered))
    return repeated / sum(map(len, ordered))


def _common_start(first: list[int], second: list[int]) -> int:
    def differs(at: int) -> bool:
        return first[: at + 1] != second[: at + 1]

    return bisect_left(range(min(len(first), len(second))), True, key=differs)
