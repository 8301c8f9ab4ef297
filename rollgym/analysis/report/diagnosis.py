"""Looks for the ways in which training is known to go wrong, and says so in plain words."""

import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import ceil, sqrt
from statistics import fmean, linear_regression, variance
from typing import Any, NamedTuple

from rollgym.analysis.report.reading import EpisodeSummary, LoadedRun
from rollgym.analysis.report.statistics import graded, grouped
from rollgym.analysis.report.trends import Measure, by_step, clear_shift, thirds
from rollgym.core.secrets.hiding import hide_known

_EXAMPLES = 3
_FEWEST = 5
_MOST_COMPARED = 2000
_SHORT_WORDS, _NEARLY_ALL = 3, 0.8
_TROUBLES: dict[str, Measure] = {
    "Truncation": lambda e: e.status == "truncated",
    "The number of invalid actions": lambda e: e.metrics.get("invalid_actions"),
    "The number of tool errors": lambda e: e.metrics.get("tool_errors"),
    "The share of replies without code": lambda e: e.metrics.get("no_code"),
    "The share of invalid formats": lambda e: _complement(e.metrics.get("format_valid")),
    "The share of invalid SIDs": lambda e: _complement(e.metrics.get("valid")),
}
_WORD = re.compile(r"\w+|[^\w\s]")
_COMMENT = re.compile(r"(?<!#)# .*")
_SIMILAR = 0.7
# An output is filed under this many of its hashes, and each bucket keeps about this many clusters.
_KEYS = 4
_BUCKET_SIZE = 16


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


def diagnose(run: LoadedRun) -> list[Finding]:
    checks = (_diverging, _identical, _unfinished, _flat, _noisy, _rising)
    # Latest first, so that examples show the model as it is now.
    episodes = sorted(graded(run.episodes), key=lambda e: (-(e.step or 0), e.task, e.sample))
    return [finding for check in checks for finding in check(episodes)]


def _reward(episode: EpisodeSummary) -> float:
    return episode.reward or 0.0


def _complement(share: float | None) -> float | None:
    """An episode of an environment without the metric must not count as a good one."""
    return None if share is None else 1 - share


def _training(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return [episode for episode in episodes if episode.split != "validation"]


def _examples(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    """The first few episodes that are of different tasks."""
    return [same[0] for same in grouped(episodes, lambda episode: episode.task).values()][:_EXAMPLES]


def _diverging(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    training = _training(episodes)
    trained = {"all sources": training, **grouped(training, lambda episode: episode.source)}
    rises = {name: shift for name, some in trained.items() if (shift := clear_shift(some, _reward, 1))}
    validation = (episode for episode in episodes if episode.split == "validation")
    for source, held_out in grouped(validation, lambda episode: episode.source).items():
        # Validation often comes from other sources than training does.
        rising_source = source if source in rises else next(reversed(rises), None)
        if rising_source and (fall := clear_shift(held_out, _reward, -1)):
            yield Finding(
                "diverging",
                f"Training reward rises while validation on {source} falls",
                f"Training on {rising_source} went {rises[rising_source]}, and validation {fall}. "
                "The model may be gaming the training reward: read these rewarded episodes, and "
                "run `rollgym probe`.",
                _examples([episode for episode in trained[rising_source] if _reward(episode) > 0]),
            )


def _identical(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    for source, some in grouped(episodes, lambda episode: episode.source).items():
        # Half of the best, so that a little shaping does not count.
        enough = max(map(_reward, some)) / 2
        rewarded = grouped((e for e in some if _reward(e) > 0 and _reward(e) >= enough), lambda e: e.task)
        # A collapse comes late, and the steps before it must not hide it.
        recent = thirds(some)[-1]
        latest = [same[0] for same in rewarded.values()][:_MOST_COMPARED]
        suspects = (
            alike
            for alike in cluster_near_duplicates(latest)
            if len(alike) >= _FEWEST and not _is_common_answer(alike, recent)
        )
        alike = max(suspects, key=len, default=[])
        if len(alike) >= max(_FEWEST, len(latest) / 10):
            yield Finding(
                "identical",
                f"Nearly the same output is rewarded on different tasks of {source}",
                f"On {len(alike)} of {len(latest)} rewarded tasks, the latest is much like "
                f"{hide_known(alike[0].output).strip()[:200]!r}.",
                alike[:_EXAMPLES],
            )


def _is_common_answer(alike: list[EpisodeSummary], episodes: Sequence[EpisodeSummary]) -> bool:
    """Whether outputs are alike only because their tasks have the same answer.

    Many tasks may have the answer "yes". That is no fault, unless nearly all tasks get it.
    """
    answer, truths = alike[0].answer, {episode.truth for episode in alike}
    if len(truths) > 1:
        return False
    if answer is not None and len(answer.split()) <= _SHORT_WORDS:
        return sum(episode.answer == answer for episode in episodes) < _NEARLY_ALL * len(episodes)
    # A truth that nearly every task has is a placeholder.
    return None not in truths and sum(e.truth in truths for e in episodes) < _NEARLY_ALL * len(episodes)


def _unfinished(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    kinds = {
        "timed-out": [episode for episode in episodes if episode.metrics.get("timeout")],
        "truncated": [episode for episode in episodes if episode.status == "truncated"],
    }
    for name, unfinished in kinds.items():
        if paid := [episode for episode in unfinished if _reward(episode) > 0 and not episode.masked]:
            yield Finding(
                "unfinished",
                f"Some {name} episodes are rewarded",
                f"{len(paid)} of {len(unfinished)} earned reward, {fmean(map(_reward, paid)):.3f} "
                "on average. Check that they had really finished their work.",
                _examples(paid),
            )


def _flat(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    trained = [episode for episode in _training(episodes) if not episode.masked]
    groups = list(grouped(trained, lambda episode: episode.group_key).values())
    lone = [group[0] for group in groups if len(group) == 1]
    if len(lone) > len(groups) / 2 and lone[0].split:
        evidence = f"{len(lone)} of {len(groups)} groups have one episode to train on, and so no advantage."
        yield Finding("lone", "Most groups have one episode", evidence, lone[:_EXAMPLES])
    flat = [group[0] for group in groups if len(group) > 1 and _is_flat(group)]
    several = len(groups) - len(lone)
    if len(flat) >= _FEWEST and len(flat) > several / 2:
        yield Finding(
            "flat",
            "Most groups give no gradient",
            f"In {len(flat)} of {several} groups every sample earned the same, and in "
            f"{sum(not episode.reward for episode in flat)} of those it was 0. `rollgym signal` "
            "tries other rewards.",
            flat[:_EXAMPLES],
        )


def _is_flat(group: Sequence[EpisodeSummary]) -> bool:
    """Whether no role has an advantage. The mean reward of a zero-sum game is always the same."""
    roles = {role for episode in group for role in episode.role_rewards} or {""}
    return all(len({one.role_rewards.get(role, one.reward) for one in group}) == 1 for role in roles)


def _noisy(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    training = _training(episodes)
    steps = by_step(training, _reward)
    # A one-way analysis of variance: group means within a step, against the steps' means.
    variances = [(len(groups) - 1, variance(groups)) for groups in steps.values() if len(groups) > 1]
    if len(steps) < _FEWEST or not any(value for _, value in variances):
        return
    freedom = sum(degrees for degrees, _ in variances)
    within = sum(degrees * value for degrees, value in variances) / freedom
    means = [fmean(groups) for groups in steps.values()]
    overall = fmean(mean for groups in steps.values() for mean in groups)
    squares = sum(len(groups) * (fmean(groups) - overall) ** 2 for groups in steps.values())
    between = squares / (len(steps) - 1)
    # With no signal this ratio of variances is about 1, give or take this much.
    if between / within > 1 + 3 * sqrt(2 / (len(steps) - 1) + 2 / freedom):
        return
    # In a mix, the gaps between the sources can drown one source's clear trend.
    sources = grouped(training, lambda episode: episode.source).values()
    curves = [training, *sources] if len(sources) > 1 else [training]
    if any(clear_shift(curve, _reward, direction) for curve in curves for direction in (1, -1)):
        return
    prompts, order = fmean(map(len, steps.values())), list(steps)
    fitted = linear_regression(order, means).slope * (order[-1] - order[0])
    chance = 1.96 * sqrt(within / prompts)
    if abs(fitted) > chance:  # the trend already stands out, if not yet clearly
        return
    change = max(abs(fitted), abs(overall) / 10, 1e-3)
    extremes = [order[means.index(pick(means))] for pick in (min, max)]
    yield Finding(
        "noise",
        "The reward curve's swings are sampling noise",
        f"Step means run from {min(means):.3f} to {max(means):.3f}. With {prompts:.0f} recorded prompts "
        f"a step, chance alone gives {overall:.3f} ± {chance:.3f}. "
        f"To see a change of {change:.3f} from one step's mean would take about "
        f"{ceil(within * (1.96 / change) ** 2)} prompts a step.",
        [next(episode for episode in training if episode.step == step) for step in extremes],
    )


def _rising(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    training = _training(episodes)
    if not any(episode.step for episode in training):
        return
    for name, measure in _TROUBLES.items():
        troubled = [episode for episode in training if measure(episode)]
        if troubled and (shift := clear_shift(training, measure, 1)):
            yield Finding("rising", f"{name} is rising", f"It went {shift}.", _examples(troubled))


def cluster_near_duplicates(episodes: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    """Cluster episodes whose outputs are alike.

    Two outputs are alike if they share most of their pairs of adjacent words, and give the same answer.
    """
    clusters: list[tuple[set[int], list[EpisodeSummary]]] = []
    # Sets that overlap much are likely to share one of their smallest hashes.
    buckets: defaultdict[tuple[str | None, int], list[int]] = defaultdict(list)
    for episode in episodes:
        words = _WORD.findall(_COMMENT.sub("", episode.output).lower())
        pairs = {zlib.crc32(ascii(pair).encode()) for pair in pairwise(["", *words, ""])}
        near = [buckets[episode.answer, key] for key in heapq.nsmallest(_KEYS, pairs)]
        for leader, members in (clusters[at] for bucket in near for at in bucket):
            if len(pairs & leader) >= _SIMILAR * len(pairs | leader):
                members.append(episode)
                break
        else:
            for bucket in near:
                bucket[:] = [*bucket[-_BUCKET_SIZE:], len(clusters)]
            clusters.append((pairs, [episode]))
    return [members for _, members in clusters]
