"""Runs one program, and leaves none of its processes behind. This file is run as a script.

The first line of its input is a JSON object with the program's `arguments`, `env` and `cwd`. When the input
ends, as it also does if rollgym is killed, the program is killed.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_NOT_FOUND = 127


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _kill_at_end_of_input(leader: int) -> None:
    os.read(0, 1)
    _kill_group(leader)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def main() -> int:
    given = json.loads(sys.stdin.buffer.readline())
    if sys.platform == "linux":
        # Agents start commands in sessions of their own. Once orphaned, those become children of this one.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        program = subprocess.Popen(
            given["arguments"],
            env=given["env"],
            cwd=given["cwd"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        print(f"it could not be started in {given['cwd']}: {error}")
        return _NOT_FOUND
    threading.Thread(target=_kill_at_end_of_input, args=[program.pid], daemon=True).start()
    status = program.wait()
    _kill_group(program.pid)
    while orphans := _children():
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
