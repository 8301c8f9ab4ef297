"""One episode to play, with the settings that a trainer gives for each episode."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from rollgym.core.task import Task
from rollgym.policies.policy import Sampling
from rollgym.rollout.episode import Stage


class Assignment(NamedTuple):
    task: Task
    sample: int = 0
    should_abort: Callable[[], bool] | None = None
    sampling: Sampling | None = None
    #: Caps on the response and on the whole sequence. They can only lower the engine's.
    tokens: int | None = None
    context: int | None = None
    key: str | None = None
    seed: int | None = None
    #: For a step search: the text to pause at, and a seed for sampling alone.
    pause: str | None = None
    branch: int | None = None

    def adjust(self, stage: Stage) -> Stage:
        if not (self.sampling or self.tokens or self.context):
            return stage
        limits = replace(
            stage.limits,
            tokens=min(filter(None, (self.tokens, stage.limits.tokens)), default=None),
            context=min(filter(None, (self.context, stage.limits.context)), default=None),
        )
        return dataclasses.replace(stage, limits=limits, sampling=self.sampling or stage.sampling)
