"""Judges the differences between recorded and recomputed log-probs."""

from collections.abc import Sequence

from rollgym.analysis.audit.logprobs import Recomputed
from rollgym.analysis.audit.result import AuditResult, Problem


def judge_differences(tokens: Sequence[Recomputed], tolerance: float, result: AuditResult) -> Problem | None:
    """Find an episode's first token that is beyond the tolerance, and add the figures to `result`."""
    problem = None
    for recomputed in tokens:
        if recomputed.error <= tolerance:
            result.recomputed += 1
            result.largest_error = max(result.largest_error, recomputed.error)
        else:
            # The first may be barely out. Only the worst tells rounding from a fault.
            result.largest_drift = max(result.largest_drift, recomputed.error)
            problem = problem or _explain(recomputed, tolerance)
    return problem


def _explain(recomputed: Recomputed, tolerance: float) -> Problem:
    token = recomputed.token
    text = f"id {token.id} has log-prob {token.logprob:.5f}, not {recomputed.expected:.5f}"
    if abs(token.logprob - recomputed.raw) <= tolerance:
        text += "; it fits temperature 1, as with SGLANG_RETURN_ORIGINAL_LOGPROB"
    return Problem(token.position, text)
