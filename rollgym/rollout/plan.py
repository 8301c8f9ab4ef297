"""What is decided about an episode before it is played, its seeds included, and how far it has come."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollgym.concurrency.deadlines import waiting_at
from rollgym.concurrency.stopwatch import Stopwatch
from rollgym.core.seeds import derive_seed, random_seed
from rollgym.core.settings import Limits, Sampling
from rollgym.core.task import Task, seed_for
from rollgym.envs.episode.session import Session
from rollgym.rollout.scheduling.scheduler import Ticket
from rollgym.rollout.trajectory import Trajectory

ShouldAbort = Callable[[], bool]
ABORT_POLL_SECONDS = 0.1


class Progress:
    """How far a running episode has come, to name it while it stalls and to keep it when it fails."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.started = time.monotonic()
        self.stopwatch = Stopwatch()
        #: Those of the members of its distinct group that play the shared start.
        self.waits_on: Sequence[Stopwatch] = ()
        #: Set while the episode loop runs.
        self.session: Session | None = None
        #: Makes a trajectory of what has been played so far.
        self.so_far: Callable[[], Trajectory] | None = None

    @property
    def activity(self) -> str:
        """What the episode is waiting for, in words."""
        if self.stopwatch.current == "paused":
            return "room in the server's cache"
        if self.session is not None:
            return self.session.activity or "the policy"
        if self.stopwatch.current == "group":
            return "its group's shared draw"
        return "the scorer, or a server that aborted it"

    @property
    def turns(self) -> int:
        return len(self.session.turn_rewards) if self.session else 0

    def paused_seconds(self) -> float:
        """How long the scheduler has held back this episode, or one that it waits on."""
        return sum(stopwatch.paused_seconds() for stopwatch in {self.stopwatch, *self.waits_on})

    def stack(self) -> str:
        """Where the episode is waiting, in the layout of a traceback."""
        return waiting_at(self.session and self.session.asyncio_task)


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
    #: Its place with the scheduler while it is played, if there is one.
    ticket: Ticket | None = None

    def aborting(self) -> bool:
        return self.should_abort is not None and self.should_abort()


def sampling_seed(seed: int, task: Task, sample: int) -> int:
    return derive_seed(seed, *task.key, sample)


def env_seed(group_seed: int, task: Task) -> int:
    # Stored runs were played with the seed of sample 0, and a resume must draw the same.
    return seed_for(task, derive_seed(group_seed, *task.key, 0))
