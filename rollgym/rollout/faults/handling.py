"""The one place that decides what follows when an error cuts an episode short."""

import math
import traceback
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from rollgym.core.secrets.hiding import hide
from rollgym.core.task import valid_text
from rollgym.envs.episode.forfeits import EscapedPenalty
from rollgym.errors import EpisodeFailed, Fault, Hung, InputError, ServerError, TooLong, fault_of, first_line
from rollgym.rollout.context.framing import PromptTooLong
from rollgym.rollout.faults.watchdog import Blocked

OnError = Literal["stop", "skip"]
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


@dataclass(frozen=True)
class Faults:
    """What an engine does about an episode that raises or hangs.

    With `on_error="stop"` the exception reaches the caller. With "skip" the episode is `failed`, and its
    `notes` hold the traceback. An episode that takes over `episode_seconds` is stopped, and `failed` too.
    Without that limit, each hook and the scorer have an hour.
    """

    on_error: OnError = "stop"
    episode_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.on_error not in get_args(OnError):
            raise InputError(f"on_error is stop or skip, not {self.on_error!r}")
        if self.episode_seconds is not None and not 0 < self.episode_seconds < math.inf:
            raise InputError(
                f"the limit on an episode's seconds must be positive, not {self.episode_seconds}"
            )


def failure_from(error: BaseException, faults: Faults) -> Failure | None:
    """How this exception fails its episode, or None if it must reach the caller."""
    fault = fault_of(error)
    if isinstance(error, Hung):
        return Failure.of(fault, str(error), error.stack)
    if isinstance(error, Blocked):
        trace = "".join(traceback.format_tb(error.__traceback__)[:-1])  # the last is the signal's handler
        return Failure.of(fault, str(error), trace)
    if isinstance(error, EpisodeFailed | TooLong):
        return Failure.of(fault, str(error), "\n".join(getattr(error, "__notes__", ())) or None)
    # The first two would meet every episode, and a filtered task is no failure.
    if faults.on_error == "stop" or isinstance(error, ServerError | EscapedPenalty | PromptTooLong):
        return None
    reason = f"{type(error).__name__}: {hide(first_line(error))[:300]}"
    return Failure.of(fault, reason, "".join(traceback.format_exception(error)))
