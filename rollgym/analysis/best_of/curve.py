"""What picking the best of N would earn, for each N up to a run's own, from all of its samples."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from math import comb, fsum, log
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

from rollgym.analysis.best_of.candidates import Candidate, CandidateGroup, graded_records
from rollgym.analysis.figures import Estimate, doublings, estimate
from rollgym.core.task import TaskKey
from rollgym.errors import InputError, require_extra
from rollgym.rollout.search.voting import RULES, Rule, check_rule
from rollgym.rollout.trajectory import Trajectory

_SUBSETS = 128
_NAMES = {"best": "best score", "majority": "majority vote", "weighted": "weighted vote", "oracle": "oracle"}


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


def expected_vote(group: CandidateGroup, rule: Rule, n: int, seed: object) -> float:
    return fmean(group.pick(rule, among).reward for among in _subsets(len(group.samples), n, seed))


def curve(groups: Mapping[TaskKey, CandidateGroup], rules: Sequence[Rule], seed: int) -> list[Point]:
    """A point for each power of two below the groups' size, and one for that size, which all share."""
    size = len(next(iter(groups.values())).samples)
    tokens = fmean(sample.tokens for group in groups.values() for sample in group.samples)

    def expected(rule: Rule | None, n: int, key: TaskKey, group: CandidateGroup) -> float:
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
    name: str, theirs: Mapping[TaskKey, list[Candidate]], ours: Mapping[TaskKey, CandidateGroup]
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
    groups: Mapping[TaskKey, CandidateGroup],
    others: Mapping[str, Mapping[TaskKey, list[Candidate]]],
    seed: int,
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


def picked_records(folder: Path, groups: Mapping[TaskKey, CandidateGroup], rule: str) -> Iterator[Trajectory]:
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


def _evidence(groups: Mapping[TaskKey, CandidateGroup]) -> tuple[bool, bool]:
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


def check_plot(path: Path) -> None:
    require_extra("plot", "matplotlib", "A plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot is a .png, .svg or .pdf file")


def draw(points: Sequence[Point], others: Sequence[OtherRun], path: Path) -> None:
    """Draw the true reward, and beside it the scorer's score if there is one."""
    from matplotlib.figure import Figure

    scored = points[0].score is not None
    figure = Figure(figsize=(10 if scored else 6, 4), layout="constrained")
    panels = figure.subplots(1, 2 if scored else 1, squeeze=False)[0]
    ns = [point.n for point in points]
    _draw_rewards(panels[0], points, others)
    if scored:
        panels[1].plot(ns, [point.score or 0.0 for point in points], marker="o")
        panels[1].set(title="The scorer's score of its pick")
    for axes in panels:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ns, [f"{point.n}\n{point.kl:.2f}" for point in points])
        axes.set(xlabel="N, and the bound on KL in nats")
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw_rewards(axes: Any, points: Sequence[Point], others: Sequence[OtherRun]) -> None:
    ns = [point.n for point in points]
    for rule in points[0].rewards:
        means, lows, highs = zip(*(point.rewards[rule] for point in points), strict=True)
        style = {"color": "grey", "linestyle": ":"} if rule == "oracle" else {"marker": "o"}
        [line] = axes.plot(ns, means, label=_NAMES[rule], **style)
        if None not in lows:
            axes.fill_between(ns, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    # The first three colours are the rules'.
    for number, other in enumerate(others, 3):
        mean, low, high = other.reward
        label = f"run {other.name}".replace("$", r"\$")  # a name with dollar signs is no formula
        axes.axhline(mean, color=f"C{number}", linestyle="--", label=label)
        if low is not None and high is not None:
            axes.axhspan(low, high, color=f"C{number}", alpha=0.08, linewidth=0)
    axes.set(title="True reward, with 95% intervals")
    axes.legend(frameon=False)
