"""Keeps an episode that is left out from making a flat group look varied."""

from statistics import mean
from typing import Any
from weakref import WeakValueDictionary

from rollgym.trainers.slime.samples import is_left_out


class Groups:
    """Gives a failed or masked episode the mean reward of the rest of its group.

    slime's filters read a reward from every sample, before any hook of ours sees the group. With the mean
    there, a group is flat exactly if its graded episodes are, for slime's filters and for a user's own.
    """

    def __init__(self, args: Any) -> None:
        self._args = args
        # An entry goes when slime is done with the sample.
        self._finished: WeakValueDictionary[tuple[int, int], Any] = WeakValueDictionary()

    def add(self, sample: Any, number: int) -> None:
        """Take a finished sample, and bring the rewards of its group up to date."""
        self._finished[sample.group_index, number] = sample
        size = getattr(self._args, "n_samples_per_prompt", None) or 1
        found = (self._finished.get((sample.group_index, other)) for other in range(size))
        group = [member for member in found if member is not None]
        left_out = [member for member in group if is_left_out(member)]
        if not left_out:
            return
        rewards = [member.get_reward_value(self._args) for member in group if not is_left_out(member)]
        # Unlike `fmean`, `mean` gives exactly the value of a flat group.
        value = float(mean(rewards or [0.0]))
        key = getattr(self._args, "reward_key", None)
        for member in left_out:
            member.reward = {**member.reward, key: value} if key else value
