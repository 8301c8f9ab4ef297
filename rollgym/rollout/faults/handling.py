"""The one place that decides what follows when an error cuts an episode short."""

import traceback
from typing import NamedTuple

from rollgym.concurrency import hangs
from rollgym.core.secrets.hiding import hide
from rollgym.core.settings import Faults
from rollgym.core.task import valid_text
from rollgym.envs.episode.forfeits import EscapedPenalty
from rollgym.errors import EpisodeFailed, Fault, Hung, ServerError, TooLong, fault_of, first_line
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.faults.watchdog import Blocked

_TRACEBACK = "traceback"
_TRACEBACK_CHARACTERS = 20_000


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
    return None if faults.episode_seconds else hangs.HOOK_SECONDS
