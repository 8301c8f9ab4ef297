"""How the episodes that a finding flags are spread over sources and steps."""

from collections.abc import Sequence
from typing import NamedTuple

from rollgym.analysis.report.statistics import grouped, sections
from rollgym.analysis.report.summaries import EpisodeSummary

#: A longer run's table has a row for each stretch of steps.
_MOST_ROWS = 20


class FlaggedShare(NamedTuple):
    section: str
    #: None for all steps together.
    step: int | None
    flagged: int
    episodes: int
    share: float


def flagged_shares(episodes: Sequence[EpisodeSummary], flag: str) -> list[FlaggedShare]:
    shares = []
    for section, own in sections(episodes).items():
        steps = grouped((e for e in own if e.step is not None), lambda episode: episode.step or 0)
        for step, some in (*sorted(steps.items()), (None, own)):
            flagged = sum(flag in episode.flags for episode in some)
            shares.append(FlaggedShare(section, step, flagged, len(some), flagged / len(some)))
    return shares


def shares_table(flag: str, shares: list[FlaggedShare]) -> tuple[str, list[str], list[tuple[str, list[str]]]]:
    """A column for each section, and a row for each step."""
    columns = grouped(shares, lambda share: share.section)
    steps = sorted({share.step for share in shares if share.step is not None})
    size = max(1, -(-len(steps) // _MOST_ROWS))
    stretches: dict[str, Sequence[int | None]] = {}
    for start in range(0, len(steps), size):
        some = steps[start : start + size]
        stretches[f"step {some[0]}" if len(some) == 1 else f"steps {some[0]} to {some[-1]}"] = some
    stretches["all steps" if steps else "flagged"] = [None]
    rows = [
        (name, [_cell([share for share in column if share.step in some]) for column in columns.values()])
        for name, some in stretches.items()
    ]
    return flag, list(columns), rows


def _cell(shares: list[FlaggedShare]) -> str:
    flagged, total = sum(share.flagged for share in shares), sum(share.episodes for share in shares)
    return f"{flagged / total:.1%} ({flagged:,} of {total:,})" if total else ""
