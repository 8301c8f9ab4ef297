"""Tells a lasting outage from scattered failures, and from a few tasks that always fail."""

from collections.abc import Hashable
from time import monotonic
from typing import NamedTuple

from rollgym.errors import Unavailable
from rollgym.rollout.trajectory import Trajectory

#: After a retriever's own 20 s of retries, this still leaves time to stop within a minute.
LASTING_SECONDS = 20.0
#: Failures of fewer tasks than this may be the fault of those tasks, however many samples they have.
_FEW_TASKS = 8


class _FailedTry(NamedTuple):
    ended: float
    task: Hashable
    by_service: bool
    #: Its task, if that may be to blame, and otherwise an object that equals nothing else.
    suspect: Hashable


class OutageWatch:
    """An outage begins with a failed try, and goes on while at least `share` of the tries since have failed.

    It is lasting once it holds `max_failures` failures. A small step or a rare route would take too long
    to fail so often, so a quarter as many are enough if services caused them over `LASTING_SECONDS`.
    """

    def __init__(self, max_failures: int, share: float = 1.0) -> None:
        self._max_failures, self._share = max_failures, share
        self._failures: list[_FailedTry] = []
        self._tries = 0

    def record(self, episode: Trajectory, *, retried: bool = False) -> None:
        """Count a try. `retried` says that a service's failure is tried again, so no task is to blame."""
        if episode.status == "failed":
            task, by_service = (episode.source, episode.task_id), episode.fault == "service"
            # An outage between the prompt and the first token is the model's, which no task can help.
            unanswered = bool(episode.prompt or episode.messages) and not episode.segments
            suspect = object() if by_service and (retried or unanswered) else task
            self._failures.append(_FailedTry(monotonic(), task, by_service, suspect))
        self._tries += 1
        if len(self._failures) < self._share * self._tries:
            self._failures, self._tries = [], 0

    def verdict(self) -> str | None:
        """What shows that the outage is lasting, if anything does."""
        failures = self._failures
        summary = f"{len(failures)} of the last {self._tries} tries failed"
        if _are_enough(failures, self._max_failures):
            return summary
        services = [failure for failure in failures if failure.by_service]
        # One task may be alone in what it asks of a service.
        if _are_enough(services, self._max_failures / 4) and len({failure.task for failure in services}) > 1:
            seconds = services[-1].ended - services[0].ended
            if seconds >= LASTING_SECONDS:
                return f"{summary}, over {seconds:.0f} s"
        return None

    def check(self, episode: Trajectory) -> None:
        """Count a stream's episode, and raise `Unavailable` if the outage is lasting."""
        self.record(episode)
        if episode.status == "failed" and self.verdict():
            raise Unavailable(f"stopped after {self._tries} failed episodes in a row: {episode.reason}")


def _are_enough(failures: list[_FailedTry], count: float) -> bool:
    return len(failures) >= count and len({failure.suspect for failure in failures}) >= min(count, _FEW_TASKS)
