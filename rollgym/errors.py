"""The exception tree. Any exception outside it is a bug, and keeps its traceback."""

from importlib.util import find_spec


class RollgymError(Exception):
    """The base of rollgym's errors. The message says all that the user needs, so no traceback is shown."""


class InputError(RollgymError, ValueError):
    """A file, option, model or address that cannot be used."""


class ToolError(RollgymError):
    """The model called a tool wrongly. It reads the message as the tool's result."""


class Unavailable(RollgymError):
    """A service is out. The episode fails and gets no reward."""


class ServerError(RollgymError):
    """A server refused a request or broke its contract. Trying again cannot help, so the run stops."""


def require_extra(extra: str, module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f'{purpose} needs the `{extra}` extra. In the rollgym checkout, run: pip install ".[{extra}]"'
        )


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
