"""Judges log-probs: each sequence as it comes, and all of them together at the end."""

import numpy as np
from numpy.typing import NDArray

from rollgym.analysis.audit.logprobs.causes import FailedSequence, diagnose
from rollgym.analysis.audit.logprobs.comparison import Comparison
from rollgym.analysis.audit.logprobs.limits import Limit, Noise, Tolerance
from rollgym.analysis.audit.result import AuditFault, AuditResult, MeasuredNoise, Statistics
from rollgym.rollout.columns import Problem

DEFAULT_TOLERANCE = 1e-3
#: How many tokens of passed sequences are kept to be tested together, and how many of failed ones.
_POOLED = 100_000
#: After a failure, this many tokens are enough to name its cause.
_ENOUGH_TO_DIAGNOSE = 1000


class LogprobCheck:
    """`precision` is the half precision whose noise the comparisons hold, if they hold any.

    A `tolerance` alone decides what passes. Without one the noise does, or else the default tolerance.
    """

    def __init__(self, precision: str | None, tolerance: float | None) -> None:
        self._noise = Noise(precision) if precision else None
        self._limit: Limit = self._noise or Tolerance(DEFAULT_TOLERANCE)
        if tolerance is not None:
            self._limit = Tolerance(tolerance)
        self._differences: list[NDArray[np.float32]] = []
        self._passed: list[Comparison] = []
        self._failures: list[FailedSequence] = []
        self._passed_tokens = self._failed_tokens = 0

    @property
    def needs_more_to_diagnose(self) -> bool:
        """Whether a sequence has failed, and more tokens would help to tell why."""
        return bool(self._failures) and self._passed_tokens + self._failed_tokens < _ENOUGH_TO_DIAGNOSE

    def judge(self, comparison: Comparison, name: str) -> Problem | None:
        """Test one sequence. `name` is what a diagnosis calls it."""
        self._differences.append(comparison.difference.astype(np.float32))
        if self._noise:
            self._noise.observe(comparison)
        problem = self._find_problem(comparison)
        if problem and self._failed_tokens < _POOLED:
            self._failures.append(FailedSequence(name, comparison))
            self._failed_tokens += len(comparison)
        elif not problem and self._passed_tokens < _POOLED:
            self._passed.append(comparison)
            self._passed_tokens += len(comparison)
        return problem

    def conclude(self, result: AuditResult) -> None:
        """Test all tokens together, and put the figures and any diagnosis into `result`."""
        if not self._differences:
            return
        pool = Comparison.joined([*self._passed, *(failure.comparison for failure in self._failures)])
        result.statistics = Statistics.of(self._differences)
        if noise := self._noise:
            result.noise = MeasuredNoise(
                noise.precision,
                expected=_root_mean_square(noise.standard_deviations(pool)),
                found=_root_mean_square(pool.difference),
                temperature_error=noise.smallest_visible_temperature_error(pool),
                decides=noise is self._limit,
            )
        if self._failures or self._limit.is_off_as_a_whole(pool):
            if not self._failures:
                result.add_fault(
                    AuditFault.OVERALL_DRIFT,
                    f"{len(pool)} log-probs together are further off than noise explains",
                )
            result.diagnosis = diagnose(self._passed, self._failures, self._limit)
        elif noise and noise is not self._limit and not noise.passes(pool):
            result.notes.append(
                f"--tolerance lets these log-probs pass, but they differ by more than {noise.precision} "
                "explains; leave it out to see why"
            )

    def _find_problem(self, comparison: Comparison) -> Problem | None:
        outliers = np.flatnonzero(self._limit.outliers(comparison))
        if len(outliers):
            at = outliers[0]
            recorded, expected = comparison.recorded[at], comparison.expected[at]
            text = f"id {comparison.id[at]} has log-prob {recorded:.5f}, not {expected:.5f}"
            if abs(recorded - comparison.raw[at]) <= DEFAULT_TOLERANCE < abs(recorded - expected):
                text += "; it fits temperature 1, as with SGLANG_RETURN_ORIGINAL_LOGPROB"
            return Problem(int(comparison.position[at]), text)
        if self._limit.is_off_as_a_whole(comparison):
            return Problem(None, f"its {len(comparison)} log-probs are further off than noise explains")
        return None


def _root_mean_square(values: NDArray[np.float64]) -> float:
    return float(np.sqrt(np.mean(values**2)))
