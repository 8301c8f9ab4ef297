"""How far a running episode has come, so that it can be named while it stalls and kept when it fails."""

import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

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
        task = self.session and self.session.asyncio_task
        frames = _awaiting(task.get_coro()) if task else ()
        return "".join(traceback.StackSummary.extract((frame, frame.f_lineno) for frame in frames).format())


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await
