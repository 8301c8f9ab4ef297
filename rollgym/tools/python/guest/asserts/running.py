"""Runs a file of tests, and reports the first failure."""

import marshal
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from types import TracebackType
from typing import Any, NoReturn

from .. import nodes, wire
from . import collecting
from .collecting import FILE
from .showing import shown

_NODE_HELPERS = ("ListNode", "TreeNode", "list_node", "tree_node", "is_same_list", "is_same_tree")
#: What LeetCode's tests expect to find.
HELPERS = {name: getattr(nodes, name) for name in _NODE_HELPERS}


def code(given: str | bytes) -> Any:
    """Source comes only if it does not compile, so that the error is reported as any other."""
    return marshal.loads(given) if isinstance(given, bytes) else given


def run_file(compiled: str | bytes, tests: str, scope: dict[str, Any]) -> None:
    collecting.disarm_runners(tests)
    exec(code(compiled), scope)
    collecting.run_all(scope, tests)


def fail(error: BaseException, tests: str, report: int = 2, got: Sequence[Any] = ()) -> NoReturn:
    """Write the failed lines and the test function that they were reached from, and then the exception.

    A blank line parts the two. `got` holds the last value that the solution gave, if that is known.
    """
    frames, lines, test = error.__traceback__, "", ""
    while frames:
        running = frames.tb_frame.f_code
        if running.co_filename == FILE:
            lines = _lines_of(frames, tests)
            if not test and running.co_name.startswith("test"):
                test = f"in {running.co_name}: "
        frames = frames.tb_next
    try:
        reason = str(error)
    except Exception:
        reason = ""
    text = f"{test}{lines[:4000]}\n\n{type(error).__name__}{reason and ': '}{reason[:1000]}"
    for value in got:
        with suppress(Exception):  # the verdict must not depend on the report
            text += f"\nThe program's last result:\n{shown(value)}"
    os.write(report, text.encode(errors="replace"))
    if isinstance(error, MemoryError):
        os._exit(wire.OUT_OF_MEMORY)
    # pytest's is what `raises` gives when nothing was raised.
    is_wrong = isinstance(error, AssertionError) or type(error).__name__ == "Failed"
    os._exit(wire.FAILED if is_wrong else wire.RAISED)


def _lines_of(frames: TracebackType, tests: str) -> str:
    """The lines of the expression that a frame stopped at, without their common indent."""
    positions = islice(frames.tb_frame.f_code.co_positions(), frames.tb_lasti // 2, None)
    last = next(positions)[1] or frames.tb_lineno
    lines = [line.rstrip() for line in tests.split("\n")[frames.tb_lineno - 1 : last] if line.strip()]
    indent = min((len(line) - len(line.lstrip()) for line in lines), default=0)
    return "\n".join(line[indent:] for line in lines)
