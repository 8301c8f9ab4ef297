"""Lets a training loop of the user's own write a record that `report`, `audit` and `export` read."""

import uuid
from collections.abc import Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Literal, Self, get_args

from msgspec.structs import replace

from rollgym.errors import InputError
from rollgym.rollout.engine import Engine
from rollgym.rollout.shaping import with_trainers_reward
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.recording import Recording

Split = Literal["train", "validation"]


class TrainingRecord:
    """The record of a training loop. Use it as `with TrainingRecord(engine, folder) as record`.

    The engine must be open. Several processes may write one folder. If training starts again from a
    checkpoint, the steps that it replays replace their earlier episodes.
    """

    def __init__(self, engine: Engine, folder: str | PathLike[str]) -> None:
        self._engine, self._recording = engine, Recording(Path(folder).expanduser().absolute())
        self._is_open = False

    def __enter__(self) -> Self:
        self._recording.open(self._engine)
        self._is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        self._recording.close()

    def add(
        self,
        episodes: Sequence[Trajectory],
        *,
        step: int,
        split: Split = "train",
        rewards: Sequence[float | None] | None = None,
    ) -> None:
        """Record all these episodes of a step. Those of one task form a group.

        `split` is "train" or "validation". Give `rewards` if the loop trains on others than the episodes'
        own. None there masks an episode. Roles' own rewards can be changed only by a shape.
        """
        if not self._is_open:
            raise RuntimeError("the record is not open; use it in `with`")
        if split not in get_args(Split) or not (isinstance(step, Integral) and step >= 0):
            raise InputError(
                f"a step is a count from 0, and a split is train or validation; not {step!r}, {split!r}"
            )
        if rewards is not None:
            if len(rewards) != len(episodes):
                raise InputError(f"there are {len(rewards)} rewards for {len(episodes)} episodes")
            episodes = [
                with_trainers_reward(*pair, "the training loop")
                for pair in zip(episodes, rewards, strict=True)
            ]
        step, name = int(step), uuid.uuid4().hex[:12]
        if self._recording.replays((split, step)):
            self._recording.supersede((split, step))
        for episode in episodes:
            if episode.status != "aborted":
                # A task that was drawn twice has another seed each time.
                group = f"{name}-{episode.env_seed}"
                self._recording.append(replace(episode, step=step, group=group, split=split))
