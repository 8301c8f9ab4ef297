"""Gives a task new seeds each time that an engine plays it."""

from collections.abc import Sequence

from rollgym.core.seeds import derive_seed, random_seed
from rollgym.core.task import Task


class Epochs:
    """A task's next epoch begins when one of its samples is asked for again.

    A seeded engine therefore repeats as a whole, whatever order the tasks come in.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        #: For each task, its epoch, and the samples that have been played in it.
        self._played: dict[tuple[str, str], tuple[int, tuple[int, ...]]] = {}

    def group_seed(
        self, task: Task, samples: Sequence[int], given: int | None = None, *, making_up: bool = False
    ) -> int:
        """The seed that was `given`, or else that of the samples' epoch.

        Samples that are `making_up` a group belong to its epoch, even if they have been tried before.
        """
        if given is not None:
            return given
        if self._seed is None:
            return random_seed()
        epoch, played = self._played.get(task.key, (0, ()))
        if not (making_up or set(samples).isdisjoint(played)):
            epoch, played = epoch + 1, ()
        self._played[task.key] = epoch, (*played, *samples)
        return derive_seed(self._seed, "epoch", epoch) if epoch else self._seed

    def take_back(self, task: Task, sample: int) -> None:
        """Forget a sample that got no grade, so that its next try is of the same epoch."""
        if task.key in self._played:
            epoch, played = self._played[task.key]
            self._played[task.key] = epoch, tuple(other for other in played if other != sample)
