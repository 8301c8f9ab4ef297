"""The exception tree. Each class says whose fault an event is, and any exception outside it is a bug.

An edge, such as a policy, a tool or a judge, only raises the class that fits. `rollout.faults` decides
what follows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

#: Whose fault a failed episode is. The model is not among them, since what it does is graded.
Fault = Literal["service", "setup", "bug"]


class RollgymError(Exception):
    """The base of rollgym's errors. The message says all that the user needs, so no traceback is shown."""


class InputError(RollgymError, ValueError):
    """A file, option, model or address that cannot be used. Each argument is one problem."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class ToolError(RollgymError):
    """The model called a tool wrongly. It reads the message as the tool's result."""


class TooLong(RollgymError):
    """The model wrote more than a service can read.

    From `astep`, the episode is truncated and graded. From `agrade`, it earns the `forfeit_reward`.
    """


class EpisodeFailed(RollgymError):
    """One episode cannot be graded, and the others go on. `fault_of` says whose fault that is."""


class Unavailable(EpisodeFailed):
    """A service is out. The episode fails and gets no reward, and another try may succeed."""


class Refused(EpisodeFailed):
    """Something that this episode needs was refused, as by a content filter or for a spent quota.

    The episode fails and gets no reward. It is not tried again at once, and the others go on.
    """


class Hung(EpisodeFailed):
    """A time limit ran out. `stack` shows where the episode was waiting."""

    def __init__(self, message: str, stack: str = "") -> None:
        super().__init__(message)
        self.stack = stack


class ServerError(RollgymError):
    """A server refused a request or broke its contract. Trying again cannot help, so the run stops."""


class Problems(list[str]):
    """Gathers what is wrong with some input, so that the user can mend all of it at once."""

    @contextmanager
    def catch(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(map(str, error.args))

    def raise_any(self) -> None:
        if self:
            raise InputError(*self)


def fault_of(error: BaseException) -> Fault:
    """Whose fault it is, if this error leaves an episode without a grade."""
    if isinstance(error, Unavailable):
        return "service"
    # The session grades a `TooLong` that the model can have caused.
    if isinstance(error, Refused | TooLong | InputError | ServerError):
        return "setup"
    return "bug"


def require_extra(extra: str, module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f'{purpose} needs the `{extra}` extra. In the rollgym checkout, run: pip install ".[{extra}]"'
        )


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_at_least_one(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name} must be at least 1, not {count}")
