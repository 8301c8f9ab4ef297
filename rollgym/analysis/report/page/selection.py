"""Chooses the episodes that a page holds."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from rollgym.analysis.report.statistics import grouped, interleaved, verdict_of
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.seeds import draw

GroupKey = tuple[object, ...]
_MOST_TOKENS = 1_000_000
#: A browser could not open a page with all the episodes of a long run that has collapsed into a hack.
_MOST_FLAGGED_TOKENS = 10_000_000
#: So much of the room goes to ordinary groups, however many are for validation or have a flag.
_DRAWN_SHARE = 0.1


class Selection:
    """Whole groups of a run. The room is `most` episodes or a million tokens, and flagged ones take none."""

    def __init__(self, episodes: Sequence[EpisodeSummary], most: int) -> None:
        self._episodes, self._most = episodes, max(most, 1)
        self.groups = grouped(episodes, lambda episode: episode.group_key)
        #: In the order in which they were chosen.
        self.chosen: dict[GroupKey, None] = {}
        self._count, self._tokens = 0, 0.0
        flagged = [episode for episode in reversed(episodes) if episode.flags]
        sizes = zip(flagged, accumulate(map(_response_tokens, flagged)), strict=True)
        self._flagged = {id(episode) for episode, tokens in sizes if tokens <= _MOST_FLAGGED_TOKENS}
        self.holds_all_flagged = len(self._flagged) == len(flagged)

    @property
    def episodes(self) -> list[EpisodeSummary]:
        """Those of the chosen groups, and the flagged ones."""
        return [one for one in self._episodes if id(one) in self._flagged or one.group_key in self.chosen]

    def choose(self, wanted: Iterable[EpisodeSummary]) -> None:
        """Take the groups of the `wanted` episodes and one of each kind, and then fill the room.

        Validation comes first, then the groups of flagged episodes, and then a seeded draw from all steps.
        """
        kinds = {_kind(episode): episode for episode in self._episodes}
        for episode in (*wanted, *kinds.values()):
            self._take(episode.group_key)
        shuffled = draw(self.groups, len(self.groups))
        drawn = interleaved(shuffled, lambda key: (self.groups[key][0].split, self.groups[key][0].step))
        validation = dict.fromkeys(key for key in drawn if self.groups[key][0].split == "validation")
        self._fill((key for key in drawn if key not in validation), _DRAWN_SHARE)
        self._fill(validation, 1)
        self._fill((key for key in drawn if any(episode.flags for episode in self.groups[key])), 1)
        self._fill(drawn, 1)

    def keep(self, earlier: Iterable[GroupKey]) -> None:
        """Also take the groups that an earlier page held, in as much room again."""
        self._count, self._tokens = 0, 0.0
        self._fill((key for key in earlier if key in self.groups), 1)

    def _fill(self, keys: Iterable[GroupKey], share: float) -> None:
        for key in keys:
            if self._count >= share * self._most or self._tokens >= share * _MOST_TOKENS:
                return
            self._take(key)

    def _take(self, key: GroupKey) -> None:
        if key not in self.chosen:
            self.chosen[key] = None
            unflagged = [episode for episode in self.groups[key] if id(episode) not in self._flagged]
            self._count += len(unflagged)
            self._tokens += sum(map(_response_tokens, unflagged))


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
