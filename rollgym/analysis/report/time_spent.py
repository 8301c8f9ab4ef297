"""What a report says of where a run's time went."""

import heapq
from typing import Any, NamedTuple

from rollgym.analysis.figures import json_form
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.runs.bottleneck import Bottleneck, bottleneck_of
from rollgym.runs.timing import Spread

_SLOWEST_SHOWN = 5
_COLUMNS = ["share", "mean", "median", "90th", "99th", "most"]


class SlowEpisode(NamedTuple):
    episode: EpisodeSummary
    #: Without its pauses.
    seconds: float
    #: Its largest phase, other than `paused`.
    phase: str
    phase_seconds: float

    @property
    def words(self) -> str:
        return f"{_duration(self.seconds)} s, with {_duration(self.phase_seconds)} s of {self.phase}"


class TimeSpent(NamedTuple):
    #: How many episodes the figures cover, and what the reader should know about that.
    episodes: int
    scope: str
    seconds: dict[str, Spread]
    slowest: list[SlowEpisode]
    cached_share: float | None
    bottleneck: Bottleneck | None

    @classmethod
    def of(cls, run: LoadedRun) -> "TimeSpent | None":
        """None for verl's dumps, which hold no times."""
        is_timed = run.timing.totals.episodes > 0
        timing = run.timing if is_timed else run.older_timing
        if not (count := timing.totals.episodes):
            return None
        covered = (episode for episode in run.episodes if episode.is_timed == is_timed and episode.seconds)
        slowest = [
            SlowEpisode(episode, episode.seconds, episode.largest_phase, episode.largest_phase_seconds)
            for episode in heapq.nlargest(_SLOWEST_SHOWN, covered, key=lambda episode: episode.seconds)
        ]
        # Their time would mostly be that of retries and timeouts.
        mostly_failed = _failed(run) > len(run.episodes) / 2
        return cls(
            episodes=count,
            scope=_scope(run, count, is_timed),
            seconds=timing.spreads(),
            slowest=slowest,
            cached_share=run.timing.totals.cached_share,
            bottleneck=None if mostly_failed else bottleneck_of(run.timing, "run"),
        )

    @property
    def cache(self) -> str:
        if self.cached_share is None:
            return "The server did not say how many prompt tokens came from its cache."
        return f"{self.cached_share:.1%} of the prompt tokens came from the server's cache."

    def table(self, title: str) -> tuple[str, list[str], list[tuple[str, list[str]]]]:
        rows = [
            (name, [f"{share:.1%}", *map(_duration, seconds)])
            for name, (share, *seconds) in self.seconds.items()
        ]
        return title, _COLUMNS, rows

    def to_dict(self) -> dict[str, Any]:
        slowest = [slow._asdict() | {"episode": slow.episode.label} for slow in self.slowest]
        found: dict[str, Any] = json_form(self._replace(slowest=[]))
        return found | {"slowest": slowest}


def _failed(run: LoadedRun) -> int:
    return sum(episode.status == "failed" for episode in run.episodes)


def _scope(run: LoadedRun, count: int, is_timed: bool) -> str:
    if not is_timed:
        return (
            "These records time only the model and the tools. Resets and grades are in no figure, "
            "so what bounds this run cannot be told."
        )
    with_failed = ", failed ones included" if _failed(run) else ""
    scope = f"Seconds of an episode, over {count:,} episodes{with_failed}."
    if older := len(run.episodes) - count:
        scope += f" {older:,} older records have no phases, and are left out."
    return scope


def _duration(seconds: float) -> str:
    return f"{seconds:.3f}" if seconds < 10 else f"{seconds:,.1f}"
