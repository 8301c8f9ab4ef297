"""Names the likely cause of log-probs that failed, by trying each explanation on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollgym.analysis.audit.logprobs.comparison import Comparison
from rollgym.analysis.audit.logprobs.limits import Limit
from rollgym.analysis.audit.result import Cause, Diagnosis

#: An explanation holds if it leaves no more than this share of the differences.
_UNEXPLAINED = 0.2
#: Fewer tokens than this fit any explanation, or none.
_FEWEST = 6
#: A changed token is this many times as far off as those after it.
_STANDS_OUT = 8.0
#: The model is sure of a token with a higher log-prob than this.
_CERTAIN = -0.1
#: The temperature is sought within this factor of the recorded one.
_FARTHEST = 8.0
#: How many tokens the temperature is fitted on. More would only take longer.
_FITTED = 10_000


class FailedSequence(NamedTuple):
    """A sequence whose log-probs failed."""

    name: str
    comparison: Comparison


def diagnose(passed: Sequence[Comparison], failures: Sequence[FailedSequence], limit: Limit) -> Diagnosis:
    """There are no `failures` if the sequences only failed together."""
    failed = [failure.comparison for failure in failures]
    everything = Comparison.joined([*failed, *passed])
    suspects = [everything]
    if failed:  # the fault may be in some episodes only
        suspects += [Comparison.joined(failed), failed[0]]
    for comparison in suspects:
        if len(comparison) >= _FEWEST and (found := _shift(comparison) or _temperature(comparison, limit)):
            return found
    if failed:
        starts = [comparison[: _first_outlier(comparison, limit)] for comparison in failed]
        if found := _changed_token(failures, Comparison.joined([*starts, *passed]), limit):
            return found
    if len(everything) < _FEWEST:
        return Diagnosis(Cause.UNKNOWN, f"unknown, since {len(everything)} tokens are too few to tell")
    return Diagnosis(
        Cause.DRIFT,
        "a general drift, as from other weights. Quantised weights, another prompt and a sampler that "
        "is less precise than stated look the same",
    )


def _shift(comparison: Comparison) -> Diagnosis | None:
    """Each recorded log-prob fits the token before it, or after it."""
    neighbours = np.flatnonzero(np.diff(comparison.position) == 1)
    if len(neighbours) < _FEWEST - 1:
        return None
    for here, there, side in ((neighbours + 1, neighbours, "before"), (neighbours, neighbours + 1, "after")):
        shifted = np.abs(comparison.recorded[here] - comparison.expected[there]).mean()
        if shifted < _UNEXPLAINED * np.abs(comparison.difference[here]).mean():
            text = f"the log-probs are shifted by one: each is that of the token {side} it"
            return Diagnosis(Cause.SHIFT, text)
    return None


def _temperature(comparison: Comparison, limit: Limit) -> Diagnosis | None:
    """The log-probs fit when all temperatures are multiplied by one factor."""
    comparison = comparison[:_FITTED]
    factor = _best_factor(comparison)
    refitted = comparison.at_temperature(factor)
    left = np.abs(refitted.difference).mean() / max(np.abs(comparison.difference).mean(), 1e-12)
    # A small error hardly changes the mean difference, but once it is mended the tests pass.
    mended = limit.is_off_as_a_whole(comparison) and limit.passes(refitted) and limit.is_clean(refitted)
    if not (mended or left < _UNEXPLAINED):
        return None
    stated = np.unique(comparison.temperature)
    if len(stated) > 1:
        text = f"another temperature: the log-probs fit {factor:.3f} times the temperatures recorded"
        return Diagnosis(Cause.TEMPERATURE, text, factor=factor)
    estimate = factor * stated[0]
    text = f"another temperature: the log-probs fit {estimate:.3f}, not {stated[0]:g}"
    if abs(estimate - 1) < 0.02 < abs(stated[0] - 1):
        text += ". vLLM reports them at 1 by default, and so does SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB"
    return Diagnosis(Cause.TEMPERATURE, text, factor=factor)


def _best_factor(comparison: Comparison) -> float:
    """Search ever finer grids for the factor on the temperature that leaves the least absolute error."""
    best, width = 0.0, math.log(_FARTHEST)
    for _ in range(6):
        grid = np.linspace(best - width, best + width, 13)
        errors = [np.abs(comparison.at_temperature(math.exp(at)).difference).sum() for at in grid]
        best, width = float(grid[np.argmin(errors)]), width / 6
    return math.exp(best)


def _changed_token(
    failures: Sequence[FailedSequence], unaffected: Comparison, limit: Limit
) -> Diagnosis | None:
    """All is well up to one token, which is far off. Those after it have another context, so may be too.

    `unaffected` holds the tokens of every sequence as far as its first outlier.
    """
    name, comparison = failures[0]
    first = _first_outlier(comparison, limit)
    if first == len(comparison):
        return None
    witnesses = _uncertain(unaffected)
    if len(witnesses) >= _FEWEST and not limit.is_clean(witnesses):
        return None
    if len(witnesses) < _FEWEST and len(failures) > 1:  # each fails from its start
        return None
    before, after = _uncertain(comparison[:first]), _uncertain(comparison[first + 1 :])
    if len(before) >= _FEWEST:
        stands_out = limit.is_clean(before)
    elif len(after) >= _FEWEST:
        stands_out = abs(comparison.difference[first]) > _STANDS_OUT * np.median(np.abs(after.difference))
    else:
        stands_out = len(witnesses) >= _FEWEST
    if not stands_out:
        return None
    position = int(comparison.position[first])
    if first > 0 and comparison.position[first - 1] == position - 1:
        place = f"at position {position} or shortly before it"
    else:
        place = f"at position {position}, or in the prompt or observation before it"
    text = f"a changed token in {name}, {place}. Its id or its log-prob is not as it was sampled"
    return Diagnosis(Cause.TOKEN, text, position=position)


def _first_outlier(comparison: Comparison, limit: Limit) -> int:
    """Its index, or the length if there is none."""
    return int(next(iter(np.flatnonzero(limit.outliers(comparison))), len(comparison)))


def _uncertain(comparison: Comparison) -> Comparison:
    """Without the tokens that the model was sure of, which fit almost any weights."""
    return comparison[comparison.expected < _CERTAIN]
