"""Says in one line what bounds a run or a training step, and what to try."""

from typing import Literal, NamedTuple

import numpy as np

from rollgym.concurrency.stopwatch import TOOL_PREFIX
from rollgym.runs.spending import phases_in
from rollgym.runs.timing import TimeTotals, Timing

Scope = Literal["run", "step"]

_MUCH_PAUSED = 0.2
_MUCH_REFILLED = 0.25
# For each episode. Servers cache whole blocks, so short contexts miss a large share at no cost.
_MANY_REFILLED_TOKENS = 1000
_FEWEST_FOR_A_TAIL = 8
# A shorter tail is not worth cutting, and is often only the first episode's imports.
_SHORTEST_TAIL_SECONDS = 5.0
_STRAGGLER_FACTOR = 3

_MORE_CACHE = "a larger KV cache, more servers or shorter contexts"
_DEADLINE = "--deadline (limits.deadline), which grades late episodes as they stand"
#: For each phase, who takes its time and what to try.
_ADVICE = {
    "model": ("the model server", "more or faster servers, or a higher concurrency if tasks wait to begin"),
    "tools": ("the environment's steps", "faster steps, or a higher concurrency to overlap them"),
    "grade": ("the grader", "a faster grader, or more cores or workers for it"),
    "scorer": ("the scorer", "a smaller scorer, or more servers for it"),
    "reset": ("resets", "moving shared work out of the reset, or into the container's image"),
    "containers": ("container starts", "building the images beforehand, or more room for containers"),
    "teardown": ("teardowns", "doing less at an episode's end"),
}
_UNTIMED_ADVICE = (
    "work outside the timed phases",
    "more workers, and look for code that blocks the event loop",
)
_TOOL_ADVICE = "making it faster, a shorter timeout, or more of its calls at once"


class Bottleneck(NamedTuple):
    #: A phase, `tools/NAME`, "cache" or "tail". Unlike the line, it holds no figures.
    cause: str
    line: str


class _Verdict(NamedTuple):
    cause: str
    subject: str
    evidence: str
    advice: str


def bottleneck_of(timing: Timing, scope: Scope) -> Bottleneck | None:
    """None if no time was recorded."""
    totals = timing.totals
    phases = _with_server_as_one(phases_in(totals.sums))
    if not any(phases.values()):
        return None
    largest = max(phases, key=phases.__getitem__)
    verdict = _cache(totals) if largest == "model" else None
    verdict = (
        verdict or _tail(timing, scope) or _phase(totals, largest, phases[largest] / sum(phases.values()))
    )
    line = f"This {scope} is bound by {verdict.subject}: {verdict.evidence}. Try {verdict.advice}."
    return Bottleneck(verdict.cause, line)


def _with_server_as_one(phases: dict[str, float]) -> dict[str, float]:
    """A pause and the wait for a group's draw are both waits for the model server."""
    joined = dict(phases)
    joined["model"] = sum(joined.pop(name, 0.0) for name in ("model", "paused", "group"))
    return joined


def _cache(totals: TimeTotals) -> _Verdict | None:
    subject = "the model server and its cache"
    if (paused := totals.share("paused")) >= _MUCH_PAUSED:
        return _Verdict(
            "cache", subject, f"episodes wait for room in it for {paused:.0%} of their time", _MORE_CACHE
        )
    if totals.refilled_tokens < _MANY_REFILLED_TOKENS * totals.episodes:
        return None
    if (refilled := totals.refilled_tokens / totals.resent_tokens) < _MUCH_REFILLED:
        return None
    evidence = f"{refilled:.0%} of the tokens that an earlier turn had sent were prefilled again"
    advice = _MORE_CACHE
    if not totals.cached_tokens:
        advice = "turning on the server's prefix cache"
    elif not paused:
        advice = f"--schedule cache if it was off, a lower concurrency, {_MORE_CACHE}"
    return _Verdict("cache", subject, evidence, advice)


def _tail(timing: Timing, scope: Scope) -> _Verdict | None:
    """A run keeps its slots full, so a tail must take most of its time. A step waits for its slowest."""
    seconds = timing.unpaused()
    if len(seconds) < _FEWEST_FOR_A_TAIL or seconds.max() < _SHORTEST_TAIL_SECONDS:
        return None
    order = np.argsort(-seconds, kind="stable")
    tail = order[: max(1, len(seconds) // 10)]
    share = seconds[tail].sum() / seconds.sum()
    if share >= 0.5:
        evidence = f"the slowest {len(tail):,} of {len(seconds):,} episodes took {share:.0%} of the time"
    elif scope == "step" and seconds.max() >= _STRAGGLER_FACTOR * np.percentile(seconds, 90):
        tail = order[:1]
        evidence = (
            f"the slowest episode took {seconds.max():,.1f} s and the median {np.median(seconds):,.1f} s"
        )
    else:
        return None
    names = sorted(phases_in(timing.totals.sums).keys() - {"paused"})
    phase = max(names, key=lambda name: timing.column(name)[tail].sum())
    # A deadline only keeps further turns from beginning.
    advice = _DEADLINE if phase in ("model", "tools", "group") else _ADVICE.get(phase, _UNTIMED_ADVICE)[1]
    return _Verdict("tail", "a long tail", f"{evidence}, mostly in {phase!r}", advice)


def _phase(totals: TimeTotals, phase: str, share: float) -> _Verdict:
    tools = [name for name in totals.sums if name.startswith(TOOL_PREFIX)]
    tool = max(tools, key=totals.share, default=None)
    if phase == "tools" and tool and totals.share(tool) >= share / 2:
        evidence = f"tools take {share:.0%} of the episodes' time, and this one takes the most"
        return _Verdict(tool, f"the tool {tool.removeprefix(TOOL_PREFIX)!r}", evidence, _TOOL_ADVICE)
    subject, advice = _ADVICE.get(phase, _UNTIMED_ADVICE)
    return _Verdict(phase, subject, f"{share:.0%} of the episodes' time goes there", advice)
