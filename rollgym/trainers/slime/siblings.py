"""How samples belong together: those of one episode's sequences, and the episodes of a group."""

from functools import partial
from statistics import mean
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

from rollgym.rollout.trajectory import Trajectory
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


class _Waiting(NamedTuple):
    episode: Trajectory
    samples: list["ref[Any]"]
    step: int | None


class WaitingGroups:
    """Keeps finished episodes for their group shape.

    None can wait for the rest of its group: it would hold one of slime's slots, and a partial rollout may
    play the rest in a later step. So the last one to finish rewrites the samples of the others.
    """

    def __init__(self) -> None:
        self._groups: dict[str, dict[int, _Waiting]] = {}

    def add(
        self, group: str, size: int, episode: Trajectory, samples: list[Any], step: int | None
    ) -> list[tuple[Trajectory, list[Any]]]:
        """Each episode of the group with its samples, if this one completes it. Otherwise nothing.

        Give the `step` under partial rollouts, which play a failed episode of an earlier step again.
        """
        members = self._groups[group] = {
            number: one
            for number, one in self._groups.get(group, {}).items()
            if one.episode.reward is not None or one.step == step
        }
        # An entry goes when slime is done with its sample.
        first = ref(samples[0], partial(self._forget, group, episode.sample))
        members[episode.sample] = _Waiting(episode, [first, *map(ref, samples[1:])], step)
        if len(members) < size:
            return []
        held = [members[number] for number in sorted(members)]
        return [(one.episode, [own for weak in one.samples if (own := weak()) is not None]) for one in held]

    def discard(self, group: str) -> None:
        self._groups.pop(group, None)

    def _forget(self, group: str, number: int, gone: "ref[Any]") -> None:
        members = self._groups.get(group, {})
        if number in members and members[number].samples[0] is gone:
            del members[number]
        if not members:
            self.discard(group)


class Siblings(list[Any]):
    """One sample for each sequence, in a list that also acts as the episode's one sample.

    slime accepts a list from a generate function, but its abort, its resume, its filters and its fully
    asynchronous rollout then use that list as a sample. So an attribute is read from the first sequence
    and set on all of them, and each of those sees an episode once.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or `copy` and `pickle` would take the sample's methods for the list's
            raise AttributeError(name)
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_mask" and not any(value):
            # As --mask-offpolicy-in-partial-rollout does. Each sequence has its own length.
            for sample in self:
                sample.loss_mask = [0] * sample.response_length
        elif name in _OF_ONE_SEQUENCE:
            raise AttributeError(f"each sequence has its own `{name}`, so set it on the samples in this list")
        else:
            for sample in self:
                setattr(sample, name, value)

    @property
    def index(self) -> Any:
        """The sample's number, by which slime sorts. It hides the list's method of that name."""
        return self[0].index


_OF_ONE_SEQUENCE = ("tokens", "response", "response_length", "loss_mask", "rollout_log_probs", "metadata")


def each_sample(episode: Any) -> list[Any]:
    """The samples of what `generate` returned, which is a sample or its siblings."""
    return episode if isinstance(episode, list) else [episode]
