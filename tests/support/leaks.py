"""Works a sandbox hard, and looks for what it leaves behind."""

import asyncio
import os
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox

_KINDS = (
    ("print(input())", "ok"),
    ("os.mkdir('d'); open('d/f', 'w').write('x')", "ok"),
    ("import _thread, time; _thread.start_new_thread(time.sleep, (99,))", "ok"),
    ("1 / 0", "error"),
    ("x = (", "compile"),
    ("bytearray(1 << 31)", "memory"),
    ("def f(): return 1", "wrong"),
)
_ENDLESS = ("while True: pass", "import time; time.sleep(99)")


def descendants(pid):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(") ")[2].split()[1])
    found = [pid]
    for parent in found:
        found += [child for child in parents if parents[child] == parent]
    return found[1:]


def _in_sessions(leaders):
    """A fork server leads a session, which its children stay in even as orphans or zombies."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found += [path.name] * (os.getsid(int(path.name)) in leaders)
    return found


def _descriptors():
    return Counter(path.readlink() for path in list(Path("/proc/self/fd").iterdir()) if path.is_symlink())


async def churn(executions, *, timeouts, kills):
    """Returns the count of each status, the number of servers killed, and what is left over."""
    statuses, servers, wrong = Counter(), set(), 0
    numbers = iter(range(executions))

    async def work(sandbox):
        nonlocal wrong
        for n in numbers:
            servers.add((server := sandbox._servers[()].process).pid)
            if n % (executions // kills) == executions // kills // 2:
                server.kill()
            source, expected = _KINDS[n % len(_KINDS)]
            caps = Caps()
            if n % (executions // timeouts) == 0:
                source, expected, caps = _ENDLESS[statuses["timeout"] % 2], "timeout", Caps(seconds=0.03)
            if expected == "wrong":
                outcome = await sandbox.check(Program(source), "assert f() == 2", ("f",), caps)
            else:
                outcome = await sandbox.run(Program(source), b"1\n", caps)
            statuses[outcome.status] += 1
            wrong += outcome.status != expected

    with tempfile.TemporaryDirectory() as folder, patch.object(tempfile, "tempdir", folder):
        before = _descriptors()
        async with Sandbox() as sandbox:
            await asyncio.gather(*(work(sandbox) for _ in range(4)))
        after, files = _descriptors(), list(Path(folder).iterdir())
    for _ in range(500):  # the system reaps the children of a killed server
        if not (processes := _in_sessions(servers)):
            break
        await asyncio.sleep(0.01)
    descriptors = list((after - before).elements())
    left = {"wrong statuses": wrong, "processes": processes, "descriptors": descriptors, "files": files}
    return statuses, len(servers) - 1, left
