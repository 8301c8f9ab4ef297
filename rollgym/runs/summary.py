"""Running statistics of a run. Failed episodes are counted beside the means, but for those of time."""

from collections import Counter, defaultdict
from fractions import Fraction
from typing import Any

from rollgym.core.ranges import Range, reward_bounds
from rollgym.rollout.segments import MID_TURN
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.spending import Spending, spending_of
from rollgym.runs.timing import TimeTotals

CUT = "observation_tokens_cut"


class _Tally:
    """Counts and means of some episodes. A value's key is its group in summary.json and its name."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        #: Exact, so that the mean depends neither on the episodes' order nor on those that were taken back.
        self._reward_sum = Fraction()
        self._graded = 0
        self._time = TimeTotals()
        self._tasks: set[tuple[str, str]] = set()
        self._sums: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, record: Trajectory, values: dict[tuple[str, str], float], spending: Spending) -> None:
        self._time.add(spending)
        self.statuses[record.status] += 1
        self._tasks.add((record.source, record.task_id))
        if record.reward is not None:
            self._reward_sum += Fraction(record.reward)
            self._graded += 1
        for name, value in values.items():
            self._sums[name] += value
            self._counts[name] += 1

    def remove(self, record: Trajectory, values: dict[tuple[str, str], float], spending: Spending) -> None:
        self._time.remove(spending)
        self.statuses[record.status] -= 1
        if record.reward is not None:
            self._reward_sum -= Fraction(record.reward)
            self._graded -= 1
        for name, value in values.items():
            self._sums[name] -= value
            self._counts[name] -= 1
            if not self._counts[name]:
                del self._sums[name]

    @property
    def reward_mean(self) -> float | None:
        return float(self._reward_sum) / self._graded if self._graded else None

    def _mean_if_failures_earned(self, reward: float) -> float:
        failed = self.statuses["failed"]
        return float(self._reward_sum + failed * Fraction(reward)) / (self._graded + failed)

    def means(self, group: str) -> dict[str, float]:
        return {
            name: total / self._counts[of, name] for (of, name), total in self._sums.items() if of == group
        }

    def to_dict(self, bounds: Range) -> dict[str, Any]:
        """The figures for summary.json. `bounds` are what a failed episode could have earned."""
        reward_range = Range(*map(self._mean_if_failures_earned, bounds)) if self.statuses["failed"] else None
        return {
            "tasks": len(self._tasks),
            "episodes": self.statuses.total(),
            **{status: self.statuses[status] for status in ("completed", "truncated", "failed")},
            "reward_mean": self.reward_mean,
            "reward_range": reward_range and reward_range._asdict(),
            "metrics": self.means("metrics"),
            "per_episode": self.means("per_episode"),
            "seconds": self._time.means(),
            "cached_share": self._time.cached_share,
        }


class Summary:
    def __init__(self) -> None:
        self._all = _Tally()
        self._sources: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._environments: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._rewards: Counter[float] = Counter()
        self._truncated_by: Counter[str | None] = Counter()
        self._cut_prompts: set[tuple[str, str]] = set()
        self.last_failure: str | None = None
        #: Tasks left out because their prompts were too long.
        self.filtered = 0
        #: How many episodes the run is to have, without those of filtered tasks.
        self.planned: int | None = None
        #: How long the run has been played for, over all its resumes. None if a part of that is not known.
        self.wall_seconds: float | None = None

    @property
    def episodes(self) -> int:
        return self._all.statuses.total()

    @property
    def failed(self) -> int:
        return self._all.statuses["failed"]

    @property
    def reward_mean(self) -> float | None:
        """Of the graded episodes. None while there is none."""
        return self._all.reward_mean

    @property
    def finished(self) -> bool:
        """Whether every planned episode has been played. Some may have failed."""
        return self.planned is not None and self.episodes >= self.planned

    def forget(self, record: Trajectory) -> None:
        """Take back an episode that is being replaced."""
        spending = spending_of(record)
        if record.reward is not None:
            self._rewards[record.reward] -= 1
            if not self._rewards[record.reward]:
                del self._rewards[record.reward]
        if record.status == "truncated":
            self._truncated_by[record.reason] -= 1
        for tally in self._tallies(record):
            tally.remove(record, _values_of(record, spending), spending)

    def add(self, record: Trajectory) -> None:
        spending = spending_of(record)
        values = _values_of(record, spending)
        if record.reward is None:
            self.last_failure = record.reason
        else:
            self._rewards[record.reward] += 1
        if record.status == "truncated":
            self._truncated_by[record.reason] += 1
        if record.prompt_cut:
            self._cut_prompts.add((record.source, record.task_id))
        for tally in self._tallies(record):
            tally.add(record, values, spending)

    def _tallies(self, record: Trajectory) -> list[_Tally]:
        tallies = [self._all, self._sources[record.source]]
        if record.environment is not None:
            tallies.append(self._environments[record.environment])
        return tallies

    def to_dict(self) -> dict[str, Any]:
        bounds = reward_bounds(self._rewards if self.failed else ())
        sources = {name: tally.to_dict(bounds) for name, tally in sorted(self._sources.items())}
        environments = {name: tally.to_dict(bounds) for name, tally in sorted(self._environments.items())}
        return (
            {"finished": self.finished, "planned": self.planned, "wall_seconds": self.wall_seconds}
            | self._all.to_dict(bounds)
            | {
                "reward_bounds": bounds._asdict() if self.failed else None,
                "truncated_by": dict(self._truncated_by),
                "overlong_prompts": {"filtered": self.filtered, "cut": len(self._cut_prompts)},
                "sources": sources,
            }
            | ({"environments": environments} if environments else {})
        )


def _values_of(record: Trajectory, spending: Spending) -> dict[tuple[str, str], float]:
    if record.reward is None:
        return {}
    groups = {"metrics": record.metrics, "per_episode": usage_of(record, spending)}
    return {(group, name): value for group, values in groups.items() for name, value in values.items()}


def usage_of(episode: Trajectory, spending: Spending | None = None) -> dict[str, float]:
    """What an episode spent: turns, tokens and seconds. A caller that has its `spending` can pass that."""
    seconds = (spending or spending_of(episode)).seconds
    turns = [segment for segment in episode.all_segments if segment.origin == "policy"]
    observations = [segment for segment in episode.all_segments if segment.origin == "env"]
    usage: dict[str, float] = {
        "turns": sum(turn.finish not in MID_TURN and not turn.summary for turn in turns)
    }
    # A chat API gives no ids. It may count tokens, but does not tell an observation's from the rest.
    if not (turns and episode.is_text):
        usage["sampled_tokens"] = sum(len(turn.ids) for turn in turns)
        usage["observation_tokens"] = sum(len(observation.ids) for observation in observations)
        usage[CUT] = sum(observation.cut for observation in observations)
    usage["model_seconds"] = seconds["model"]
    usage["tool_seconds"] = seconds["tools"]
    if counts := [turn.usage for turn in turns if turn.usage]:
        usage["sampled_tokens"] = sum(count.completion_tokens for count in counts)
        usage["prompt_tokens"] = sum(count.prompt_tokens for count in counts)
    return {name: float(value) for name, value in usage.items()}
