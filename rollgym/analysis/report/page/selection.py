"""Chooses the episodes that a page holds."""

from collections.abc import Iterable, Sequence

from rollgym.analysis.report.reading import EpisodeSummary
from rollgym.analysis.report.statistics import grouped, interleaved, verdict_of
from rollgym.core.draws import draw

_MOST_TOKENS = 1_000_000


def choose(
    episodes: Sequence[EpisodeSummary], wanted: Iterable[EpisodeSummary], most: int
) -> list[EpisodeSummary]:
    """Choose about `most` episodes, in whole groups.

    First come the groups of the `wanted` episodes and one of each kind, then a seeded draw from all steps.
    """
    groups = grouped(episodes, lambda episode: episode.group_key)
    kinds = {_kind(episode): episode for episode in episodes}
    needed = dict.fromkeys(episode.group_key for episode in (*wanted, *kinds.values()))
    shuffled = draw(groups.keys() - needed, len(groups))
    drawn = interleaved(shuffled, lambda key: (groups[key][0].split, groups[key][0].step))
    chosen: list[EpisodeSummary] = []
    tokens = 0.0
    for key in (*needed, *drawn):
        if key not in needed and (len(chosen) >= most or tokens >= _MOST_TOKENS):
            break
        chosen += groups[key]
        tokens += sum(map(_response_tokens, groups[key]))
    return chosen


def _kind(episode: EpisodeSummary) -> tuple[object, ...]:
    # A failure's reason is free text, so each could be a kind of its own.
    reason = None if episode.reward is None else episode.reason
    restarted = episode.sequences > 1
    return (
        episode.source,
        episode.split,
        episode.status,
        reason,
        verdict_of(episode),
        episode.masked,
        restarted,
    )


def _response_tokens(episode: EpisodeSummary) -> float:
    return episode.usage.get("sampled_tokens", 0) + episode.usage.get("observation_tokens", 0)
