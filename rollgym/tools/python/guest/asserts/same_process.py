"""Runs tests in the solution's own process and namespace. A solution that tries to can pass them all."""

import os
import sys
from types import FrameType
from typing import Any, NoReturn

from .. import wire
from . import running


def main(scope: dict[str, Any], tests: str, compiled: str | bytes, proof: bytes) -> NoReturn:
    """`scope` is the program's, which has run. Writing `proof` tells a pass from an early exit."""
    # The tests patch `__main__.name` or `solution.name`, and their own classes are told by their module.
    sys.modules["__main__"] = sys.modules["solution"]
    scope["__name__"] = "__main__"
    for name, helper in running.HELPERS.items():
        scope.setdefault(name, helper)
    called = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code.co_filename == wire.PROGRAM_FILE:
            called.append(event)
            sys.setprofile(None)

    sys.setprofile(watch)
    try:
        running.run_file(compiled, tests, scope)
        assert called, "the tests never called the solution"
    except BaseException as error:
        running.fail(error, tests, wire.CHANNEL)
    os.write(wire.CHANNEL, proof)
    os._exit(wire.PASSED)
