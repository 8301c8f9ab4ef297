"""Keeps many episodes going at once, and gives up in a lasting outage."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from itertools import islice

from rollgym.concurrency.cancelling import cancel_all
from rollgym.errors import Unavailable
from rollgym.rollout.faults.breaker import Breaker
from rollgym.rollout.plan import EpisodePlan, ShouldAbort
from rollgym.rollout.runner import Runner
from rollgym.rollout.trajectory import Trajectory


async def as_finished(
    runner: Runner, plans: Iterator[EpisodePlan], concurrency: int, should_stop: ShouldAbort | None = None
) -> AsyncGenerator[tuple[EpisodePlan, asyncio.Task[Trajectory]], None]:
    """Each plan with its finished task. None is begun while `should_stop()` is true."""
    running: dict[asyncio.Task[Trajectory], EpisodePlan] = {}
    finished: asyncio.Queue[asyncio.Task[Trajectory]] = asyncio.Queue()
    try:
        while True:
            if not (should_stop and should_stop()):
                for plan in islice(plans, concurrency - len(running)):
                    playing = runner.spawn(runner.result(plan))
                    playing.add_done_callback(finished.put_nowait)
                    running[playing] = plan
            if not running:
                return
            done = await finished.get()
            yield running.pop(done), done
    finally:
        await cancel_all(running)


class FailureLimit:
    """Stops a stream once `max_failures` episodes in a row have failed, unless a few tasks are to blame."""

    def __init__(self, max_failures: int) -> None:
        self._breaker = Breaker(max_failures)

    def check(self, episode: Trajectory) -> None:
        failed = episode.status == "failed"
        # An outage between the prompt and the first token is the model's, which no task can help.
        unanswered = bool(episode.prompt or episode.messages) and not episode.segments
        model_is_out = unanswered and episode.fault == "service"
        self._breaker.record(failed, None if model_is_out else (episode.source, episode.task_id))
        if failed and self._breaker.tripped:
            count = self._breaker.failures
            raise Unavailable(f"stopped after {count} failed episodes in a row: {episode.reason}")
