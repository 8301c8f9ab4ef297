"""The filters for both architectures, run by a small interpreter, since a machine has only one."""

import errno
import re
import struct
import subprocess
from shutil import which

import pytest

from rollgym.tools.python import seccomp
from rollgym.tools.python.guest.wire import OWN_PID
from rollgym.tools.python.seccomp import ALLOW, ASK_SERVER, DENY, ERRNO, KILL

HEADERS = {"x86_64": "asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}


def decide(code, tag, number, *arguments):
    data = struct.pack("<IIQ6Q", number, tag, 0, *arguments, *[0] * (6 - len(arguments)))
    program, at, value = list(struct.iter_unpack("<HBBI", code)), 0, 0
    while True:
        operation, yes, no, k = program[at]
        at += 1
        match operation:
            case 0x20:
                [value] = struct.unpack_from("<I", data, k)
            case 0x54:
                value &= k
            case 0x15 | 0x35:
                at += yes if (value == k if operation == 0x15 else value >= k) else no
            case 0x06:
                return k


@pytest.mark.parametrize("machine", HEADERS)
def test_the_numbers_are_those_of_the_kernels_headers(machine):
    wanted = [f"#define __ARCH_WANT_{name}" for name in ("RENAMEAT", "NEW_STAT", "SET_GET_RLIMIT")]
    lookups = [f"@{name}=__NR_{name}" for name in seccomp.HARMLESS | seccomp.RULED]
    source = "\n".join([*wanted, f"#include <{HEADERS[machine]}>", *lookups])
    done = which("cpp") and subprocess.run(["cpp", "-P"], input=source, text=True, capture_output=True)
    if not done or done.returncode:
        pytest.skip(f"needs cpp and {HEADERS[machine]}")
    assert seccomp.numbers(machine) == {name: int(n) for name, n in re.findall(r"@(\w+)=(\d+)", done.stdout)}


@pytest.mark.parametrize("machine", HEADERS)
def test_the_filters_decide_alike_on_each_architecture(machine):
    tag, calls = seccomp.ARCHITECTURES[machine][0], seccomp.numbers(machine)
    server, child = seccomp.server_filter(machine, ASK_SERVER), seccomp.child_filter(machine)

    def both(name, *arguments):
        return tuple(decide(code, tag, calls[name], *arguments) for code in (server, child))

    assert both("read") == both("openat", 0, 0, 0) == both("kill", OWN_PID) == (ALLOW, ALLOW)
    assert both("clone", 17) == both("kill", 1) == both("prctl") == (ALLOW, DENY)
    assert both("clone", 0x3D0F00) == both("openat", 0, 0, 0o1101) == (ASK_SERVER, ALLOW)
    assert both("openat", 0, 0, 0o1000) == both("socketpair", 2, 1) == (DENY, ALLOW)
    unlisted = set(range(600)) - set(calls.values()) | {0x40000000 | calls["read"]}
    assert {decide(server, tag, number) for number in unlisted} == {DENY, ERRNO | errno.ENOSYS}
    assert decide(server, 0x40000003, calls["read"]) == KILL
