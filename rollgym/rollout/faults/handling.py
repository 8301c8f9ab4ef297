"""Decides what follows when an error cuts an episode short, and when failures make a lasting outage."""

import traceback
from collections.abc import Hashable
from time import monotonic
from typing import NamedTuple

from rollgym.concurrency import deadlines
from rollgym.core.secrets.hiding import hide
from rollgym.core.settings import Faults
from rollgym.core.task import valid_text
from rollgym.envs.episode.forfeits import EscapedPenalty
from rollgym.errors import EpisodeFailed, Fault, Hung, ServerError, TooLong, Unavailable, fault_of, first_line
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.faults.watchdog import Blocked
from rollgym.rollout.trajectory import Trajectory

_TRACEBACK = "traceback"
_TRACEBACK_CHARACTERS = 20_000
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


class Failure(NamedTuple):
    fault: Fault
    reason: str
    notes: dict[str, str]

    @classmethod
    def of(cls, fault: Fault, reason: str, trace: str | None = None) -> "Failure":
        trace = trace and hide(trace)  # before the cut, which could halve a secret
        if trace is not None and len(trace) > _TRACEBACK_CHARACTERS:
            half = _TRACEBACK_CHARACTERS // 2
            trace = f"{trace[:half]}\n[...]\n{trace[-half:]}"
        return cls(fault, valid_text(reason), {} if trace is None else {_TRACEBACK: valid_text(trace)})


def failure_from(error: BaseException, faults: Faults) -> Failure | None:
    """How this exception fails its episode, or None if it must reach the caller."""
    fault = fault_of(error)
    if isinstance(error, Hung):
        return Failure.of(fault, str(error), error.stack)
    if isinstance(error, Blocked):
        trace = "".join(traceback.format_tb(error.__traceback__)[:-1])  # the last is the signal's handler
        return Failure.of(fault, str(error), trace)
    if isinstance(error, EpisodeFailed | TooLong):
        return Failure.of(fault, str(error))
    # The first two would meet every episode, and a filtered task is no failure.
    if faults.on_error == "stop" or isinstance(error, ServerError | EscapedPenalty | PromptTooLong):
        return None
    reason = f"{type(error).__name__}: {hide(first_line(error))[:300]}"
    return Failure.of(fault, reason, "".join(traceback.format_exception(error)))


def hook_seconds(faults: Faults) -> float | None:
    """How long one hook or score may take. A limit on the whole episode replaces that."""
    return None if faults.episode_seconds else deadlines.HOOK_SECONDS
