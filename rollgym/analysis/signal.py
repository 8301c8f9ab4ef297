"""How much a run's rewards can teach: which groups give a gradient, and how noisy a step's mean is."""

from collections import defaultdict
from collections.abc import Iterable
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from rollgym.rollout.roles import by_role
from rollgym.rollout.trajectory import Trajectory


class Signal(NamedTuple):
    """One choice of reward. What cannot be told from the run is None."""

    mean: float
    #: Among groups of two or more, the share whose samples all score the same.
    flat: float | None
    #: The standard deviation of a group's mean, within a step.
    spread: float | None

    def noise(self, prompts: int) -> float | None:
        """Half the width of the band that holds 95% of steps' means, when nothing is being learnt."""
        return None if self.spread is None else 1.96 * self.spread / sqrt(prompts)


class Signals(NamedTuple):
    groups: int
    #: How many of the groups have only one episode.
    lone: int
    by_name: dict[str, Signal]

    @property
    def ranking_width(self) -> int | None:
        """How many items each episode's beam or group ranked, if `recsys` played the run with either."""
        prefix = "position1_pass@"
        cutoffs = (name.removeprefix(prefix) for name in self.by_name if name.startswith(prefix))
        return max(map(int, filter(str.isdecimal, cutoffs)), default=None)


def measure(records: Iterable[Trajectory]) -> Signals:
    """Measure the signal of the reward and of each metric.

    Failed, masked and validation episodes are left out, as they are from a gradient. Each role that has its
    own reward has its own groups.
    """
    columns: defaultdict[str, defaultdict[tuple[object, ...], list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for episode in records:
        if episode.reward is None or episode.left_out or episode.split == "validation":
            continue
        for record in by_role(episode):
            assert record.reward is not None
            role = record.role if episode.role_rewards else None
            group = (record.step, record.group, record.source, record.task_id, role)
            for name, value in {"reward": record.reward, **record.metrics}.items():
                columns[name][group].append(value)
    sizes = [len(values) for values in columns.get("reward", {}).values()]
    return Signals(len(sizes), sizes.count(1), {name: _signal(groups) for name, groups in columns.items()})


def _signal(groups: dict[tuple[object, ...], list[float]]) -> Signal:
    flat = [len(set(values)) == 1 for values in groups.values() if len(values) > 1]
    steps: defaultdict[object, list[float]] = defaultdict(list)
    for (step, *_), values in groups.items():
        steps[step].append(fmean(values))
    means = [mean for some in steps.values() for mean in some]
    # A trend across steps is not noise. But a sparse recording may hold only one group of each step.
    within = [some for some in steps.values() if len(some) > 1] or [means]
    return Signal(fmean(means), fmean(flat) if flat else None, _pooled_deviation(within))


def _pooled_deviation(samples: list[list[float]]) -> float | None:
    freedom = sum(len(sample) - 1 for sample in samples)
    if not freedom:
        return None
    return sqrt(sum((len(sample) - 1) * stdev(sample) ** 2 for sample in samples) / freedom)
