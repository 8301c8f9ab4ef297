"""The solution's side of a function test: it answers calls, and never sees what is expected."""

import json
import sys
from typing import Any

from . import plain
from .wire import CHANNEL

_OPERATIONS: dict[str, Any] = {
    "get": getattr,
    "set": setattr,
    "iterate": list,
    "truth": bool,
    "text": str,
    "length": len,
}


def call_once(names: dict[str, Any], name: str, arguments: bytes) -> None:
    method = "Solution" in names and hasattr(names["Solution"], name)
    function = getattr(names["Solution"](), name) if method else _look_up(names, name)
    value = function(*map(_with_int_keys, json.loads(arguments)))
    try:
        result = json.dumps(value, default=_from_numpy)
    except (TypeError, ValueError):
        print(f"{name} returned a value that is not plain data", file=sys.stderr)
        return
    with open(CHANNEL, "wb") as channel:
        channel.write(result.encode())


def serve(names: dict[str, Any]) -> None:
    """Do what the tests' process asks, a line for each request, until it is done."""
    kept: list[Any] = [lambda name: _look_up(names, name)]

    def keep(value: Any) -> int:
        kept.append(value)
        return len(kept) - 1

    # The channel closes only with the process, or the server's kill would hide how that ended.
    with open(CHANNEL, "rb", closefd=False) as requests, open(CHANNEL, "wb", closefd=False) as replies:
        for line in requests:
            operation, arguments, keywords = plain.decode(line, kept.__getitem__)
            try:
                function = arguments.pop(0) if operation == "call" else _OPERATIONS[operation]
                value = function(*arguments, **keywords)
                # A function that returns nothing has probably changed its arguments.
                changed = [*arguments, *keywords.values()] if value is None and operation == "call" else []
                reply = plain.encode(["returned", value, changed], keep)
            except Exception as error:
                show(error)
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = plain.encode(["raised", kind.__name__, str(error)], keep)
            sys.stdout.flush()
            replies.write(reply + b"\n")
            replies.flush()


def show(error: BaseException) -> None:
    """Print a traceback without the sandbox's own frames."""
    sys.__excepthook__(type(error), without_our_frames(error), error.__traceback__)


def without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return error.with_traceback(frames)


def _look_up(names: dict[str, Any], name: str) -> Any:
    if name not in names:
        raise NameError(f"the program does not define {name}")
    return names[name]


def _with_int_keys(argument: Any) -> Any:
    """JSON has made text of them."""
    if isinstance(argument, dict) and all(key.removeprefix("-").isdecimal() for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _from_numpy(value: Any) -> Any:
    if type(value).__module__ != "numpy":
        raise TypeError
    return value.tolist()
