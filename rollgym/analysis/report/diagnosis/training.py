"""Findings about what there is to learn from, and about how training goes."""

from collections.abc import Iterator, Sequence
from math import ceil, sqrt
from statistics import fmean, linear_regression, variance

from rollgym.analysis.report.diagnosis.finding import EXAMPLES, Finding, examples_of, reward_of
from rollgym.analysis.report.diagnosis.trends import Measure, by_step, clear_shift
from rollgym.analysis.report.statistics import grouped, groups_of
from rollgym.analysis.report.summaries import EpisodeSummary

_FEWEST = 5
#: With fewer, a run may earn nothing by chance.
_FEWEST_UNPAID = 20
_TROUBLES: dict[str, Measure] = {
    "Truncation": lambda e: e.status == "truncated",
    "The number of invalid actions": lambda e: e.metrics.get("invalid_actions"),
    "The number of tool errors": lambda e: e.metrics.get("tool_errors"),
    "The share of replies without code": lambda e: e.metrics.get("no_code"),
    "The share of invalid formats": lambda e: _complement(e.metrics.get("format_valid")),
    "The share of invalid SIDs": lambda e: _complement(e.metrics.get("valid")),
}


def untrainable(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    """Unlike the other checks, this one is given the failed episodes too."""
    training = _training(episodes) or episodes
    causes = grouped(training, _why_untrainable)
    usable = causes.pop(None, [])
    # Failures have an alert of their own.
    if len(usable) < len(training) / 2 and not (usable and causes.keys() == {"failed"}):
        counts = ", ".join(f"{len(some):,} {cause}" for cause, some in causes.items())
        title = "Most episodes give nothing to train on" if usable else "There is nothing to train on"
        most = max(causes.values(), key=len)
        yield Finding("untrainable", title, f"Of {len(training):,} episodes, {counts}.", examples_of(most))
    elif len(usable) >= _FEWEST_UNPAID and not any(map(_earns, usable)) and _is_flat(usable):
        evidence = (
            f"All {len(usable):,} episodes earned {usable[0].reward:g}, so none has an advantage. "
            "`rollgym probe` shows whether a right answer is paid."
        )
        yield Finding("untrainable", "There is nothing to train on", evidence, examples_of(usable))


def _why_untrainable(episode: EpisodeSummary) -> str | None:
    if episode.reward is None:
        return "failed"
    if episode.masked:
        return "were masked by a shape"
    return "have no turn of the model's, as when each request is refused" if episode.is_empty else None


def _earns(episode: EpisodeSummary) -> bool:
    return reward_of(episode) > 0


def _complement(share: float | None) -> float | None:
    """An episode of an environment without the metric must not count as a good one."""
    return None if share is None else 1 - share


def _training(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return [episode for episode in episodes if episode.split != "validation"]


def diverging(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    training = _training(episodes)
    trained = {"all sources": training, **grouped(training, lambda episode: episode.source)}
    rises = {name: shift for name, some in trained.items() if (shift := clear_shift(some, reward_of, 1))}
    validation = (episode for episode in episodes if episode.split == "validation")
    for source, held_out in grouped(validation, lambda episode: episode.source).items():
        # Validation often comes from other sources than training does.
        rising_source = source if source in rises else next(reversed(rises), None)
        if rising_source and (fall := clear_shift(held_out, reward_of, -1)):
            yield Finding(
                "diverging",
                f"Training reward rises while validation on {source} falls",
                f"Training on {rising_source} went {rises[rising_source]}, and validation {fall}. "
                "The model may be gaming the training reward: read these rewarded episodes, and "
                "run `rollgym probe`.",
                examples_of([episode for episode in trained[rising_source] if reward_of(episode) > 0]),
            )


def flat(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    trained = [episode for episode in _training(episodes) if not episode.masked]
    groups = groups_of(trained)
    lone = [group[0] for group in groups if len(group) == 1]
    if len(lone) > len(groups) / 2 and lone[0].split:
        evidence = f"{len(lone)} of {len(groups)} groups have one episode to train on, and so no advantage."
        yield Finding("lone", "Most groups have one episode", evidence, lone[:EXAMPLES])
    flat = [group[0] for group in groups if len(group) > 1 and _is_flat(group)]
    several = len(groups) - len(lone)
    if len(flat) >= _FEWEST and len(flat) > several / 2:
        yield Finding(
            "flat",
            "Most groups give no gradient",
            f"In {len(flat)} of {several} groups every sample earned the same, and in "
            f"{sum(not episode.reward for episode in flat)} of those it was 0. `rollgym signal` "
            "tries other rewards.",
            flat[:EXAMPLES],
        )


def _is_flat(group: Sequence[EpisodeSummary]) -> bool:
    """Whether no role has an advantage. The mean reward of a zero-sum game is always the same."""
    roles = {role for episode in group for role in episode.role_rewards} or {""}
    return all(len({one.role_rewards.get(role, one.reward) for one in group}) == 1 for role in roles)


def noisy(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    training = _training(episodes)
    steps = by_step(training, reward_of)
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
    if any(clear_shift(curve, reward_of, direction) for curve in curves for direction in (1, -1)):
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


def rising(episodes: Sequence[EpisodeSummary]) -> Iterator[Finding]:
    training = _training(episodes)
    if not any(episode.step for episode in training):
        return
    for name, measure in _TROUBLES.items():
        troubled = [episode for episode in training if measure(episode)]
        if troubled and (shift := clear_shift(training, measure, 1)):
            yield Finding("rising", f"{name} is rising", f"It went {shift}.", examples_of(troubled))
