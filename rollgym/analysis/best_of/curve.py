"""What picking the best of N would earn, for each N up to a run's own, from all of its samples."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from math import comb, fsum, log
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

from rollgym.analysis.best_of.candidates import Candidate, Group, graded_records
from rollgym.analysis.intervals import Estimate, doublings, estimate
from rollgym.core.task import TaskKey
from rollgym.errors import InputError
from rollgym.rollout.search.voting import RULES, Rule, check_rule
from rollgym.rollout.trajectory import Trajectory

_SUBSETS = 128


class Point(NamedTuple):
    n: int
    #: True reward, for each rule and for the oracle, which picks by true reward.
    rewards: dict[str, Estimate]
    #: The scorer's opinion of its own pick.
    score: float | None
    tokens: float
    #: In nats, an upper bound on the divergence of best-of-N from the policy.
    kl: float


class OtherRun(NamedTuple):
    """Another run, on the tasks that both have."""

    name: str
    tasks: int
    reward: Estimate
    #: Paired with the first run's single samples.
    gain: Estimate
    tokens: float


def expected_pick(scores: Sequence[float], values: Sequence[float], n: int) -> float:
    """The mean, over all subsets of n, of the value of the sample with the best score."""
    worst_first = sorted(range(len(scores)), key=lambda at: (scores[at], -at))
    subsets = comb(len(scores), n)
    # A sample wins the subsets whose other members all come before it.
    return fsum(comb(before, n - 1) / subsets * values[at] for before, at in enumerate(worst_first))


def expected_vote(group: Group, rule: Rule, n: int, seed: object) -> float:
    return fmean(group.pick(rule, among).reward for among in _subsets(len(group.samples), n, seed))


def curve(groups: Mapping[TaskKey, Group], rules: Sequence[Rule], seed: int) -> list[Point]:
    """A point for each power of two below the groups' size, and one for that size, which all share."""
    size = len(next(iter(groups.values())).samples)
    tokens = fmean(sample.tokens for group in groups.values() for sample in group.samples)

    def expected(rule: Rule | None, n: int, key: TaskKey, group: Group) -> float:
        """The group's true reward under a rule. None is the oracle."""
        rewards = [sample.reward for sample in group.samples]
        if rule is None:
            return expected_pick(rewards, rewards, n)
        if rule == "best":
            return expected_pick(group.scores, rewards, n)
        return expected_vote(group, rule, n, (seed, key))

    def point(n: int) -> Point:
        rewards: dict[str, Estimate] = {
            rule or "oracle": estimate([expected(rule, n, key, group) for key, group in groups.items()])
            for rule in (*rules, None)
        }
        score = None
        if "best" in rules:
            score = fmean(expected_pick(group.scores, group.scores, n) for group in groups.values())
        return Point(n, rewards, score, tokens=n * tokens, kl=log(n) - (n - 1) / n)

    return [point(n) for n in doublings(size)]


def compare_run(
    name: str, theirs: Mapping[TaskKey, list[Candidate]], ours: Mapping[TaskKey, Group]
) -> OtherRun:
    if not (shared := [key for key in ours if key in theirs]):
        raise InputError(f"{name} has none of the first run's tasks")
    # Ids are often row numbers, which any two task files share.
    for key in shared:
        if len({ours[key].samples[0].question, theirs[key][0].question} - {None}) > 1:
            raise InputError(f"task {key[1]} is another question in {name}; compare runs of the same tasks")
    rewards = [fmean(sample.reward for sample in theirs[key]) for key in shared]
    before = [fmean(sample.reward for sample in ours[key].samples) for key in shared]
    gains = [after - first for after, first in zip(rewards, before, strict=True)]
    tokens = fmean(sample.tokens for key in shared for sample in theirs[key])
    return OtherRun(name, len(shared), estimate(rewards), estimate(gains), tokens)


def analyse(
    groups: Mapping[TaskKey, Group], others: Mapping[str, Mapping[TaskKey, list[Candidate]]], seed: int
) -> tuple[list[Point], list[OtherRun], dict[str, int]]:
    """Compute the curve under every rule that the samples allow, and compare the other runs with it.

    Only tasks with whole groups take part. The counts say how many those are.
    """
    scored, answered = _evidence(groups)
    usable = {"best": scored, "majority": answered, "weighted": scored and answered}
    size = max(len(group.samples) for group in groups.values())
    whole = {key: group for key, group in groups.items() if len(group.samples) == size}
    counts = {
        "tasks": len(whole),
        "incomplete_tasks": len(groups) - len(whole),
        "overlong": sum(sample.overlong for group in groups.values() for sample in group.samples),
    }
    points = curve(whole, [rule for rule in RULES if usable[rule]], seed)
    return points, [compare_run(name, run, whole) for name, run in others.items()], counts


def picked_records(folder: Path, groups: Mapping[TaskKey, Group], rule: str) -> Iterator[Trajectory]:
    """Each task's pick. A rule that the samples do not allow is refused at once, before any is read."""
    scored, answered = _evidence(groups)
    check_rule(rule, scored=scored)
    if rule != "best" and not answered:
        raise InputError(f"the rule {rule!r} needs answers to vote on, and {folder} has none")
    picks = set()
    for (source, task_id), group in groups.items():
        winner = group.pick(cast(Rule, rule), range(len(group.samples)))
        picks.add((source, task_id, winner.number))
    return (record for record in graded_records(folder) if record.key in picks)


def _evidence(groups: Mapping[TaskKey, Group]) -> tuple[bool, bool]:
    """Whether every sample has a score, and whether any has an answer."""
    samples = [sample for group in groups.values() for sample in group.samples]
    scored = all(sample.score is not None for sample in samples)
    answered = any(sample.answer is not None for sample in samples)
    return scored, answered


def _subsets(size: int, n: int, seed: object) -> Iterator[Sequence[int]]:
    if n == 1 or comb(size, n) <= _SUBSETS:
        return combinations(range(size), n)
    draws = random.Random(repr((seed, n)))
    return (sorted(draws.sample(range(size), n)) for _ in range(_SUBSETS))
