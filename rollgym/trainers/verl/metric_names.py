"""verl needs the same metrics in every row of every worker, so their names are fixed before any episode."""

import asyncio
from contextlib import suppress

from rollgym.core.task import Task
from rollgym.envs.episode.written import grade_response
from rollgym.errors import Unavailable
from rollgym.rollout import scoring
from rollgym.trainers.player import Player

_WAIT_SECONDS = 30.0


class MetricNames:
    """They are those of an episode with no turn, on the first task that can be graded so."""

    def __init__(self, player: Player) -> None:
        self._player, self._config = player, player.config
        self._names = (*player.config.metrics, *(scoring.METRICS if player.config.scorer else ()))
        self._learning, self._known = asyncio.Lock(), asyncio.Event()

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

    async def _of_unplayed(self, task: Task) -> list[str]:
        pool = self._player.route(task).pool
        for _ in range(self._config.retries):
            with suppress(Unavailable):
                return list((await grade_response(pool.new(), task, [])).metrics)
        return list((await grade_response(pool.new(), task, [])).metrics)
