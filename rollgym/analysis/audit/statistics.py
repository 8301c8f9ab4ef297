"""The figures that describe how recorded log-probs differ from the model's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: PPO's usual clipping range.
CLIP = 0.8, 1.2


class Statistics(NamedTuple):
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
