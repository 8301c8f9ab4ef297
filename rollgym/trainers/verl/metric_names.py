"""The metrics that go to verl's own legacy worker, where `LegacyManager` is not there to join them.

That worker needs the same metrics in every row of every worker, so their names are fixed before any episode.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from rollgym.core.task import Task
from rollgym.envs.episode.written import grade_response
from rollgym.errors import Unavailable
from rollgym.rollout import scoring
from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.player import Player
from rollgym.trainers.verl.settings import HOOKS

_WAIT_SECONDS = 30.0


class MetricNames:
    """They are those of an episode with no turn, on the first task that can be graded so."""

    def __init__(self, player: Player, only: Sequence[str] | None = None) -> None:
        """With `only`, those are the names, and no task is asked."""
        self._player, self._config = player, player.config
        self._learning, self._known = asyncio.Lock(), asyncio.Event()
        self._names = self._config.metrics
        if self._config.scorer:
            self._names += tuple(scoring.METRICS)
        if self._config.shape:
            self._names += ("env_reward", "masked")
        if only is not None:
            self._names = tuple(only)
            self._known.set()

    async def learn_from(self, task: Task) -> None:
        async with self._learning:
            if self._known.is_set():
                return
            try:
                async with asyncio.timeout(self._config.max_episode_seconds) as deadline:
                    self._names = (*await self._of_unplayed(task), *self._names)
            except Exception as error:
                # The episode will meet the same fault, and be left out. Another task will give the names.
                skipped = self._config.on_error == "skip" and not isinstance(error, Unavailable)
                if not (skipped or deadline.expired()):
                    raise
            else:
                self._known.set()

    async def get(self) -> tuple[str, ...]:
        """The episode of a task that gave no names waits a while for those of another."""
        if not self._known.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._known.wait(), _WAIT_SECONDS)
        return self._names

    def warn_of_others(self, episode: Trajectory) -> None:
        if others := sorted(episode.metrics.keys() - set(self._names)):
            self._player.warn_once(
                f"to see {', '.join(others)} in verl's validation, use {HOOKS}.LegacyManager, "
                "or list them under `metrics`"
            )

    async def _of_unplayed(self, task: Task) -> list[str]:
        pool = self._player.route(task).pool
        for _ in range(self._config.retries):
            with suppress(Unavailable):
                return list((await grade_response(pool.new(), task, [])).metrics)
        return list((await grade_response(pool.new(), task, [])).metrics)
