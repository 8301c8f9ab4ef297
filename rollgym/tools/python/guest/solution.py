"""The solution's side of a function test: it answers calls, and never sees what is expected."""

import json
import sys
from typing import Any

from .asserts.link import Link
from .wire import CHANNEL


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


class Tests(Link):
    """The tests, as the solution's process sees them. `serve` does what they ask until they are done."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__()
        self._names = names

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if operation == "look_up":
            found = _look_up(self._names, *arguments)
            if isinstance(found, type):
                self.codec.exported.append(found)
            return found
        try:
            return super().perform(operation, arguments, keywords)
        except Exception as error:
            if operation == "__call__":
                show(error)
            raise
        finally:
            sys.stdout.flush()

    def lose(self, error: BaseException) -> Any:
        if not isinstance(error, EOFError | ConnectionError):
            show(error)
        super().lose(error)


def show(error: BaseException) -> None:
    """Print a traceback without the sandbox's own frames."""
    sys.__excepthook__(type(error), without_our_frames(error), error.__traceback__)


def without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__package__")).partition(".")[0] == __package__:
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
