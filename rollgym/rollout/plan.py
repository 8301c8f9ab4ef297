"""Everything that is decided about an episode before it is played."""

from collections.abc import Callable
from typing import NamedTuple

from rollgym.core.seeds import derive_seed
from rollgym.core.settings import Limits, Sampling
from rollgym.core.task import Task, seed_for
from rollgym.rollout.progress import Progress

ShouldAbort = Callable[[], bool]
ABORT_POLL_SECONDS = 0.1


class EpisodePlan(NamedTuple):
    task: Task
    sample: int
    limits: Limits
    sampling: Sampling
    #: The engine's or the caller's seed, or a random one if neither gave any.
    seed: int
    seed_was_given: bool
    #: The same for a group's episodes, so that they all play the same problem.
    env_seed: int
    #: Each episode's own.
    sampling_seed: int
    #: Names the episode to the policy.
    key: str
    should_abort: ShouldAbort | None
    #: Where the episode notes how far it has come.
    progress: Progress
    #: The name of the task's route, in a mix.
    environment: str | None = None
    #: Whether it goes on after a server's own abort, as when that loads weights. If not, it ends as aborted.
    waits_out_aborts: bool = True
    #: Whether the whole episode has a time limit, which replaces that of each hook.
    timed: bool = False

    def aborting(self) -> bool:
        return self.should_abort is not None and self.should_abort()


def sampling_seed(seed: int, task: Task, sample: int) -> int:
    return derive_seed(seed, *task.key, sample)


def env_seed(group_seed: int, task: Task) -> int:
    # That of sample 0, which is what a seeded run with one sample a task has always played.
    return seed_for(task, derive_seed(group_seed, *task.key, 0))
