"""Opens a sandbox as if on another host, runs programs in it, and prints what happened as JSON.

python other_host.py FAULTS < programs.json

A seccomp filter of its own makes this process's kernel refuse what that host's would. The variable PACKAGES
names the sandbox's packages.
"""

import asyncio
import ctypes
import errno
import json
import os
import platform
import sys

from rollgym.tools.python import seccomp
from rollgym.tools.python.guards import GUARDS
from rollgym.tools.python.guest.confine import _Filter
from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox
from rollgym.tools.python.seccomp import ALLOW, ERRNO, When

INVALID = ERRNO | errno.EINVAL
TSYNC, NOTIF_SEND = 1, 0xC0182101
FAULTS = {
    "no-landlock": {"landlock_create_ruleset": ([], ERRNO | errno.ENOSYS)},
    # gVisor's sys_seccomp.go takes no flag but TSYNC.
    "no-flags": {"seccomp": ([When(1, 0, ALLOW, 0xFFFFFFFF & ~TSYNC)], INVALID)},
    # Before Linux 5.5, seccomp_notify_send refuses an answer with a flag, as every answer that allows has.
    "no-continue": {"ioctl": ([When(1, NOTIF_SEND, INVALID)], ALLOW)},
}


def refuse(faults):
    rules = {call: rule for fault in faults for call, rule in FAULTS[fault].items()}
    code = seccomp._pack([*seccomp._dispatch(platform.machine(), rules), (6, 0, 0, ALLOW)])
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, ctypes.byref(_Filter(len(code) // 8, code))) == 0


async def main(programs):
    """A program is its source, or its source and its asserts."""
    results = []
    async with Sandbox(unguarded=GUARDS, packages=os.environ.get("PACKAGES", "msgspec")) as sandbox:
        for source, *tests in ([each] if isinstance(each, str) else each for each in programs):
            caps = Caps(seconds=0.1 if "while True" in source else 30)
            if tests:
                outcome = await sandbox.check(Program(source), *tests, (), caps)
            else:
                outcome = await sandbox.run(Program(source), b"7", caps)
            results.append(f"{outcome.status} {outcome.stdout.decode()}".strip())
    print(
        json.dumps({"missing": [name for name in GUARDS if name not in sandbox.guards], "results": results})
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        refuse(sys.argv[1:])
    asyncio.run(main(json.load(sys.stdin)))
