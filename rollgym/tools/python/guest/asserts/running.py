"""Runs a file of tests, and reports the first failure."""

import marshal
import os
from typing import Any, NoReturn

from .. import nodes, wire
from . import collecting
from .collecting import FILE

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


def fail(error: BaseException, tests: str, report: int = 2) -> NoReturn:
    """Write the failed line, the test function that it was reached from, and the exception."""
    frames, line, test = error.__traceback__, "", ""
    while frames:
        running = frames.tb_frame.f_code
        if running.co_filename == FILE:
            line = "".join(tests.split("\n")[frames.tb_lineno - 1 :][:1]).strip()
            if not test and running.co_name.startswith("test"):
                test = f"in {running.co_name}: "
        frames = frames.tb_next
    try:
        reason = str(error)
    except Exception:
        reason = ""
    text = f"{test}{line[:1000]}\n{type(error).__name__}: {reason[:1000]}"
    os.write(report, text.encode(errors="replace"))
    if isinstance(error, MemoryError):
        os._exit(wire.OUT_OF_MEMORY)
    # pytest's is what `raises` gives when nothing was raised.
    is_wrong = isinstance(error, AssertionError) or type(error).__name__ == "Failed"
    os._exit(wire.FAILED if is_wrong else wire.RAISED)
