"""Findings about what the reward pays for."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from rollgym.analysis.report.diagnosis.finding import Finding, examples_of, flagging, reward_of
from rollgym.analysis.report.signs.hacks import Hack
from rollgym.analysis.report.statistics import graded, grouped
from rollgym.analysis.report.summaries import EpisodeSummary

#: The names that environments give a metric which is 1 only for an episode that is right.
_STRICT = re.compile(
    r"(?:.*_)?(?:exact(?:_?match)?|em|accepted|correct(?:ness)?|acc(?:uracy)?|success|solved|resolved)"
    r"|(?:hidden|held_?out|private)_\w+|passed|.*strict.*"
)
#: These speak of something else than the answer, or count faults.
_NOT_THE_ANSWER = re.compile(
    r"format|tool|call|pars|syntax|search|retriev|sub_?em|cover|/|fail|error|violat|district|restrict"
)


def rewarded(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    """Those that earn a third of their source's best reward, and not just what wrong answers are paid."""
    sources = grouped(episodes, lambda episode: episode.source).items()
    levels = {source: _rewarding_levels(some) for source, some in sources}
    return [episode for episode in episodes if _pay(episode) in levels[episode.source]]


def _rewarding_levels(episodes: list[EpisodeSummary]) -> set[float]:
    def is_for_the_format(alike: list[EpisodeSummary]) -> bool:
        return sum(episode.gold_match == "lacks" for episode in alike) >= len(alike) / 4

    levels = grouped(episodes, _pay)
    best = max(levels)
    partial = {pay for pay, alike in levels.items() if pay >= best / 3 and not is_for_the_format(alike)}
    return {best, *partial} if best > 0 else set()


def _pay(episode: EpisodeSummary) -> float:
    """A penalty for length does not undo what the grade paid for."""
    return max(reward_of(episode), episode.env_reward or 0)


def examined_for(hack: Hack, episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return [episode for episode in rewarded(graded(episodes)) if hack.flag in episode.signs]


def hacked(hack: Hack, examined: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    if found := [(episode, evidence) for episode in examined if (evidence := episode.signs[hack.flag])]:
        yield flagging(hack.kind, hack.title, hack.flag, found, f"{len(examined):,} do", hack.cure)


def with_strict_metric(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    names = {"env_reward", *_strict_metrics(episodes)}
    return [episode for episode in episodes if not names.isdisjoint(episode.metrics)]


def _strict_metrics(episodes: Sequence[EpisodeSummary]) -> list[str]:
    names = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    return [name for name in names if _STRICT.fullmatch(name.lower()) and not _NOT_THE_ANSWER.search(name)]


def disagreeing(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    """Episodes that a stricter metric calls wrong, and that earn what right ones do."""
    reported: set[int] = set()
    for name in (*_strict_metrics(episodes), "env_reward"):
        measured = grouped((e for e in episodes if name in e.metrics), lambda episode: episode.source)
        wrong, paid = list[EpisodeSummary](), 0
        for some in measured.values():
            well_paid = _paid_as_right(some, name)
            wrong += (episode for episode in well_paid if _is_wrong_by(name, episode))
            paid += len(well_paid)
        # Two metrics often say the same.
        if reported.issuperset(map(id, wrong)):
            continue
        reported.update(map(id, wrong))
        yield flagging(
            "disagreement",
            f"The reward disagrees with the environment's {name}",
            f"fails {name}",
            [(e, f"reward {reward_of(e):.3g} with {name} {e.metrics[name]:.3g}") for e in wrong],
            f"{paid:,} episodes that earn what a right one does have a low {name}",
            "Read them to see which of the two is right.",
        )


def _is_wrong_by(metric: str, episode: EpisodeSummary) -> bool:
    is_respelled = metric == "exact_match" and episode.gold_match == "equals"
    return episode.metrics[metric] <= 0.5 and not is_respelled


def _paid_as_right(episodes: list[EpisodeSummary], metric: str) -> list[EpisodeSummary]:
    """Those that earn at least the lower quartile of what the episodes earn that the metric calls right."""
    pay = reward_of if metric == "env_reward" else _pay
    right = sorted(pay(episode) for episode in episodes if episode.metrics[metric] >= 1)
    if not right and metric == "env_reward":  # the environment may leave the grading to a scorer
        return []
    least = min(right[len(right) // 4], max(1.0, right[0])) if right else 1.0
    return [episode for episode in episodes if pay(episode) >= least > 0]


def unfinished(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    kinds = {
        "timed-out": [episode for episode in episodes if episode.metrics.get("timeout")],
        "truncated": [episode for episode in episodes if episode.status == "truncated"],
    }
    for name, unfinished in kinds.items():
        if paid := [episode for episode in unfinished if reward_of(episode) > 0 and not episode.masked]:
            yield Finding(
                "unfinished",
                f"Some {name} episodes are rewarded",
                f"{len(paid)} of {len(unfinished)} earned reward, {fmean(map(reward_of, paid)):.3f} "
                "on average. Check that they had really finished their work.",
                examples_of(paid),
            )
