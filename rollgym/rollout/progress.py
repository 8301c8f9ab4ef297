"""How far a running episode has come, so that it can be named while it stalls and kept when it fails."""

import time
from collections.abc import Callable

from rollgym.concurrency.hangs import waiting_at
from rollgym.envs.episode.session import Session
from rollgym.rollout.trajectory import Trajectory


class Progress:
    def __init__(self, label: str) -> None:
        self.label = label
        self.started = time.monotonic()
        #: Set while the episode loop runs.
        self.session: Session | None = None
        #: Whether another member of its distinct group is playing their shared start.
        self.awaits_group = False
        #: Makes a trajectory of what has been played so far.
        self.so_far: Callable[[], Trajectory] | None = None

    @property
    def activity(self) -> str:
        """What the episode is waiting for, in words."""
        if self.session is not None:
            return self.session.activity or "the policy"
        if self.awaits_group:
            return "its group's shared draw"
        return "the scorer, or a server that aborted it"

    @property
    def turns(self) -> int:
        return len(self.session.turn_rewards) if self.session else 0

    def stack(self) -> str:
        """Where the episode is waiting, in the layout of a traceback."""
        return waiting_at(self.session and self.session.asyncio_task)
