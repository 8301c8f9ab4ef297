"""How far log-probs may differ: by a tolerance that is given, or by the noise that was measured."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollgym.analysis.audit.logprobs.comparison import Comparison, Floats
from rollgym.policies.precision import EPSILON

#: One token fails beyond this many standard deviations of its noise, whose tails are far from normal.
_OUTLIER = 10.0
#: It must also be this many times the worst noise seen at any position. A mixture of experts needs that,
#: since rounding now and then sends a token to another expert.
_BEYOND_WORST = 4.0
#: Many tokens fail together if they differ this many times as much as the noise.
_DRIFT = 2.0
#: Clean tokens differ about as much as the noise, and seldom by this many times as much.
_CLEAN = 1.6
#: Averages count no token for more than this many standard deviations.
_CLIP = 5.0
#: The standard errors by which the temperature, or the size of the differences, must be off.
_SIGNIFICANT = 6.0
#: Taking the likeliest tokens favours those that noise has raised, which looks like a lower temperature.
#: So a temperature counts as wrong only if it is off by this share of a logit's noise.
_TEMPERATURE_BIAS = 0.25


class Limit(ABC):
    @abstractmethod
    def deviations(self, comparison: Comparison) -> Floats:
        """Each token's difference, in units in which a clean one is about 1 or less."""

    @abstractmethod
    def outliers(self, comparison: Comparison) -> NDArray[np.bool_]:
        """The tokens that fail by themselves."""

    def is_off_as_a_whole(self, comparison: Comparison) -> bool:
        """Whether the tokens fail together, though each may pass."""
        return False

    def passes(self, comparison: Comparison) -> bool:
        return not (self.outliers(comparison).any() or self.is_off_as_a_whole(comparison))

    def size(self, comparison: Comparison) -> float:
        """The root mean square of the deviations, in which no one token counts for much."""
        return float(np.sqrt(np.mean(np.clip(self.deviations(comparison), -_CLIP, _CLIP) ** 2)))

    def is_clean(self, comparison: Comparison) -> bool:
        """Whether the differences are plainly no more than noise. That is stricter than passing."""
        return self.size(comparison) < _CLEAN

    def has_drifted(self, comparison: Comparison) -> bool:
        """Whether the differences are too large in general."""
        return self.size(comparison) > _DRIFT + _SIGNIFICANT / math.sqrt(2 * len(comparison))


@dataclass
class Tolerance(Limit):
    """Each token passes within `largest`."""

    largest: float

    def deviations(self, comparison: Comparison) -> Floats:
        return comparison.difference * _OUTLIER / max(self.largest, 1e-12)

    def outliers(self, comparison: Comparison) -> NDArray[np.bool_]:
        return ~(np.abs(comparison.difference) <= self.largest)


@dataclass
class Noise(Limit):
    """Tests against what half precision does to this model's logits."""

    precision: str
    #: The largest noise on a logit at any position so far, at temperature 1.
    worst: float = 0.0

    def observe(self, comparison: Comparison) -> None:
        self.worst = max(self.worst, float(np.max(comparison.logit_noise * comparison.temperature)))

    def deviations(self, comparison: Comparison) -> Floats:
        return comparison.difference / self.standard_deviations(comparison)

    def standard_deviations(self, comparison: Comparison) -> Floats:
        """How much the noise moves each token's log-prob."""
        # One pass is one draw of the noise, so each position's figure is pulled towards that of all.
        variance = comparison.logit_noise**2
        return self._on_logprobs(comparison, np.sqrt((variance + variance.mean()) / 2))

    def outliers(self, comparison: Comparison) -> NDArray[np.bool_]:
        at_worst = self._on_logprobs(comparison, self.worst / comparison.temperature)
        limit = np.maximum(_OUTLIER * self.standard_deviations(comparison), _BEYOND_WORST * at_worst)
        return ~(np.abs(comparison.difference) <= limit)

    def is_off_as_a_whole(self, comparison: Comparison) -> bool:
        if self.has_drifted(comparison):
            return True
        offset, smallest_visible = self._temperature_offset(comparison)
        return abs(offset) > smallest_visible

    def smallest_visible_temperature_error(self, comparison: Comparison) -> float:
        """As a share of the temperature. Infinite if these tokens do not depend on it."""
        return self._temperature_offset(comparison)[1]

    def _temperature_offset(self, comparison: Comparison) -> tuple[float, float]:
        """By what share the temperature seems off, to first order, and how much of that noise can cause.

        This is the regression of the differences on how each log-prob responds to the temperature.
        """
        step = 0.01
        warmer, cooler = comparison.at_temperature(1 + step), comparison.at_temperature(1 - step)
        slopes = (warmer.expected - cooler.expected) / (2 * step)
        weights = slopes / self.standard_deviations(comparison)
        information = float(np.sum(weights**2))
        if information < 1:
            return 0.0, math.inf
        deviations = np.clip(self.deviations(comparison), -_CLIP, _CLIP)
        offset = float(np.sum(deviations * weights)) / information
        spread = max(1.0, float(np.std(deviations - offset * weights)))
        bias = _TEMPERATURE_BIAS * float(np.mean(comparison.logit_noise * comparison.temperature))
        return offset, max(_SIGNIFICANT * spread / math.sqrt(information), bias)

    def _on_logprobs(self, comparison: Comparison, logit_noise: Floats) -> Floats:
        """Noise on the logits moves a log-prob by its gradient, which is near zero for a certain token."""
        expected = np.exp(comparison.expected)
        rivals = np.maximum(np.exp(2 * comparison.top).sum(axis=1) - expected**2, 0)
        # The gradient grows as the token gets less likely, so it is taken at the lower of the two values.
        own = 1 - np.minimum(expected, np.exp(comparison.recorded))
        # A sampler may also round the probability, or the log-prob itself.
        rounding = EPSILON[self.precision] / 2 * np.maximum(1, np.abs(comparison.recorded))
        moved: Floats = np.hypot(logit_noise * np.sqrt(own**2 + rivals), rounding)
        return moved
