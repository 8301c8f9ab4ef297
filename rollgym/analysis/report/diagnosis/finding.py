"""What a check says when it finds something."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollgym.analysis.report.statistics import grouped
from rollgym.analysis.report.summaries import EpisodeSummary

EXAMPLES = 3


class Finding(NamedTuple):
    kind: str
    title: str
    evidence: str
    examples: list[EpisodeSummary]
    #: The name of the flag that it is about, if any, and every episode that has that flag.
    flag: str | None = None
    flagged: Sequence[EpisodeSummary] = ()

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {
            "examples": [episode.label for episode in self.examples],
            "flagged": [episode.label for episode in self.flagged],
        }


def reward_of(episode: EpisodeSummary) -> float:
    return episode.reward or 0.0


def one_for_each_task(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return [same[0] for same in grouped(episodes, lambda episode: episode.task).values()]


def examples_of(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return one_for_each_task(episodes)[:EXAMPLES]


def quoted(text: str) -> str:
    """A model's or a tool's words within ours, on one line. They cannot end their own quotation."""
    words = " ".join(text.replace("”", '"').split())
    return f"“{words}”"


def flagging(
    kind: str,
    title: str,
    flag: str,
    found: Sequence[tuple[EpisodeSummary, str]],
    among: str,
    advice: str = "",
) -> Finding:
    """Flag each episode with its evidence, and make the finding. `among` says out of how many they are."""
    for episode, evidence in found:
        episode.flags[flag] = evidence
    flagged = [episode for episode, _ in found]
    example = f", as in {quoted(found[0][1])}" if found[0][1] else ""
    words = f"{len(flagged):,} of {among}{example}. {advice}".rstrip()
    return Finding(kind, title, words, examples_of(flagged), flag, flagged)
