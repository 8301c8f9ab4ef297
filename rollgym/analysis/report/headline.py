"""One statistic for each source and for their mean, as papers tabulate it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollgym.analysis.figures import Estimate, estimate_of_sources
from rollgym.analysis.report.statistics import (
    Statistic,
    at_last_step,
    by_task,
    graded,
    grouped,
    mean_of_ranges,
)
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.ranges import Range

MEAN_OF_SOURCES = "mean of sources"


class Headline(NamedTuple):
    #: None if no graded episode has the statistic.
    mean: Estimate | None
    #: How many tasks the mean rests on, out of how many.
    tasks: int
    played: int
    episodes: int
    failed: int
    #: What the mean could be, had the failed episodes been graded.
    possible: Range | None

    @classmethod
    def of(cls, sources: Sequence[Sequence[EpisodeSummary]], statistic: Statistic) -> "Headline":
        """That of one source, or the plain mean of several. There is none unless each has the statistic."""
        values = [list(statistic.means(by_task(graded(episodes))).values()) for episodes in sources]
        every = [episode for episodes in sources for episode in episodes]
        failed, possible = len(every) - len(graded(every)), None
        if failed and all(ranges := [statistic.ranges(by_task(episodes)).values() for episodes in sources]):
            possible = mean_of_ranges(map(mean_of_ranges, ranges))
        mean = estimate_of_sources(values) if all(values) else None
        return cls(mean, sum(map(len, values)), len(by_task(every)), len(every), failed, possible)


def latest_sources(
    episodes: Sequence[EpisodeSummary],
) -> Iterator[tuple[str | None, dict[str, list[EpisodeSummary]]]]:
    """For each split, each source's episodes. In training, those of the source's last step."""
    for split, some in sorted(grouped(episodes, lambda episode: episode.split or "").items()):
        sources = sorted(grouped(some, lambda episode: episode.source).items())
        yield split or None, {source: at_last_step(own) for source, own in sources}
