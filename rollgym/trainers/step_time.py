"""What a trainer logs of where a step's time went."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollgym.runs.bottleneck import bottleneck_of
from rollgym.runs.spending import TOTAL, Spending
from rollgym.runs.timing import Timing

log = logging.getLogger(__name__)
# An agent's tools may have any name, and loggers such as MLflow refuse most punctuation.
_NOT_IN_A_KEY = re.compile(r"[^\w./-]")


def time_metrics(episodes: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Over the statistics of all episodes, failed ones included."""
    timing = _timing_of(episodes)
    metrics: dict[str, float] = {}
    for name, spread in timing.spreads().items():
        figures = ("mean", "p50", "p90", "p99") if name == TOTAL else ("mean", "share", "p50", "p90", "p99")
        key = _NOT_IN_A_KEY.sub("_", name)
        metrics |= {f"seconds/{key}/{figure}": getattr(spread, figure) for figure in figures}
    if timing.totals.episodes:
        metrics["seconds/slowest"] = float(timing.unpaused().max())
    if (share := timing.totals.cached_share) is not None:
        metrics["cached_share"] = share
    return metrics


class BottleneckLog:
    """Logs what bounds a training step, whenever that is something else than in the step before."""

    def __init__(self) -> None:
        self._cause: str | None = None

    def note(self, episodes: Sequence[Mapping[str, Any]]) -> None:
        bottleneck = bottleneck_of(_timing_of(episodes), "step")
        if bottleneck and bottleneck.cause != self._cause:
            self._cause = bottleneck.cause
            log.warning("%s", bottleneck.line)  # verl and TRL show no lower level


def _timing_of(episodes: Sequence[Mapping[str, Any]]) -> Timing:
    timing = Timing()
    for episode in episodes:
        if "spending" in episode:  # an episode that verl lost has none
            timing.add(Spending(**episode["spending"]))
    return timing
