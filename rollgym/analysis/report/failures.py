"""How many of a run's episodes failed, and why."""

import re
from collections import Counter
from typing import Any, NamedTuple

from rollgym.analysis.report.reading import EpisodeSummary, Run
from rollgym.analysis.report.statistics import grouped
from rollgym.core.secrets.hiding import hide

_CAUSES_SHOWN = 5
_REASON_CHARACTERS = 200
# Reasons that differ only in a port, a time or a quoted value have one cause.
_DETAIL = re.compile(r"""\d+|'[^']*'|"[^"]*\"""")


class Cause(NamedTuple):
    episodes: int
    #: That of the example. The others' may differ in their details.
    reason: str
    example: EpisodeSummary


class Failures(NamedTuple):
    title: str
    evidence: str
    #: The most common first.
    causes: list[Cause]

    def to_dict(self) -> dict[str, Any]:
        causes = [cause._asdict() | {"example": cause.example.label} for cause in self.causes]
        return self._asdict() | {"causes": causes}


def failures_of(run: Run) -> Failures | None:
    failed = [episode for episode in run.episodes if episode.reward is None]
    if not failed:
        return None
    alike = grouped(failed, lambda episode: _DETAIL.sub("", _gist(episode.reason))).values()
    common = sorted(alike, key=len, reverse=True)[:_CAUSES_SHOWN]
    causes = [Cause(len(same), _gist(hide(same[-1].reason or "")), same[-1]) for same in common]

    sentences = [_what_is_left(len(run.episodes) - len(failed))]
    totals = Counter(episode.source for episode in run.episodes)
    if len(totals) > 1:
        counts = Counter(episode.source for episode in failed).most_common()
        shares = (f"{count:,} of {totals[source]:,} in {source}" for source, count in counts)
        sentences.append(f"By source: {', '.join(shares)}.")
    if others := len(failed) - sum(cause.episodes for cause in causes):
        sentences.append(f"{others:,} had other causes than those below.")
    title = f"{len(failed):,} of {len(run.episodes):,} episodes failed in {run.name}"
    return Failures(title, " ".join(sentences), causes)


def _what_is_left(graded: int) -> str:
    if not graded:
        return "No episode has a reward."
    return f"The means cover only the other {graded:,}. They are biased if long or hard episodes fail more."


def _gist(reason: str | None) -> str:
    return (reason or "no reason was recorded").strip().partition("\n")[0][:_REASON_CHARACTERS]
