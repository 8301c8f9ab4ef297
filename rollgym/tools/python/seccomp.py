"""Assembles the two seccomp filters.

The kernel compiles a filter each time one is installed. So the long allow-list is installed once, by the
fork server, and each child adds a short filter that takes away what only the server needs.
"""

import errno
import struct
from typing import NamedTuple

from rollgym.tools.python.guest.wire import OWN_PID, SERVERS_FOLDER_MODE

ALLOW, ASK_SERVER, KILL, ERRNO = 0x7FFF0000, 0x7FC00000, 0x80000000, 0x00050000
DENY = ERRNO | errno.EPERM
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALL = 0xFFFFFFFF
# C libraries try calls from this number up, such as clone3, and fall back only on ENOSYS.
_FIRST_NEW_CALL = 424

_CLONE_THREAD = 0x10000
_O_ACCMODE, _O_CREAT, _O_TRUNC, _O_TMPFILE = 3, 0o100, 0o1000, 0o20000000
_AF_UNIX, _SOCK_STREAM = 1, 1
# Duplicating, flags and record locks. The others can send signals, or hold up a file's other users.
_FCNTLS = (0, 1, 2, 3, 4, 5, 6, 7, 1030)
# FIONREAD, FIONBIO, FIONCLEX, FIOCLEX, and the server's two for seccomp's questions.
_IOCTLS = (0x541B, 0x5421, 0x5450, 0x5451, 0xC0502100, 0xC0182101)

Instruction = tuple[int, int, int, int]
#: By `platform.machine()`: the kernel's tag for the architecture, and the column below.
ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

#: Allowed with any arguments. Where they take a path, Landlock decides.
HARMLESS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63), "write": (1, 64), "close": (3, 57), "fstat": (5, 80), "lseek": (8, 62), "mmap": (9, 222),
    "mprotect": (10, 226), "munmap": (11, 215), "brk": (12, 214), "mremap": (25, 216), "msync": (26, 227),
    "madvise": (28, 233), "pread64": (17, 67), "pwrite64": (18, 68), "readv": (19, 65), "writev": (20, 66),
    "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "rt_sigpending": (127, 136), "rt_sigtimedwait": (128, 137), "rt_sigsuspend": (130, 133),
    "sigaltstack": (131, 132), "restart_syscall": (219, 128), "stat": (4, None), "lstat": (6, None),
    "newfstatat": (262, 79), "statx": (332, 291), "access": (21, None), "faccessat": (269, 48),
    "faccessat2": (439, 439), "readlink": (89, None), "readlinkat": (267, 78), "getdents64": (217, 61),
    "getcwd": (79, 17), "chdir": (80, 49), "fchdir": (81, 50), "ftruncate": (77, 46), "rename": (82, None),
    "renameat": (264, 38), "renameat2": (316, 276), "unlink": (87, None), "unlinkat": (263, 35),
    "rmdir": (84, None), "pipe": (22, None), "pipe2": (293, 59), "dup": (32, 23), "dup2": (33, None),
    "dup3": (292, 24), "close_range": (436, 436), "poll": (7, None), "ppoll": (271, 73), "select": (23, None),
    "pselect6": (270, 72), "epoll_create1": (291, 20), "epoll_ctl": (233, 21), "epoll_wait": (232, None),
    "epoll_pwait": (281, 22), "eventfd2": (290, 19), "sendto": (44, 206), "recvfrom": (45, 207),
    "shutdown": (48, 210), "getsockname": (51, 204), "getpeername": (52, 205), "getsockopt": (55, 209),
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "getcpu": (309, 168), "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115), "pause": (34, None), "alarm": (37, None), "getitimer": (36, 102),
    "setitimer": (38, 103), "time": (201, None), "gettimeofday": (96, 169), "clock_gettime": (228, 113),
    "clock_getres": (229, 114), "times": (100, 153), "getrusage": (98, 165), "getrlimit": (97, 163),
    "setrlimit": (160, 164), "sysinfo": (99, 179), "uname": (63, 160), "getrandom": (318, 278),
    "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174),
    "geteuid": (107, 175), "getgid": (104, 176), "getegid": (108, 177), "exit": (60, 93),
    "exit_group": (231, 94), "wait4": (61, 260), "recvmsg": (47, 212),
}  # fmt: skip

#: Allowed with some arguments, or to the fork server alone.
RULED: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "openat": (257, 56), "mkdir": (83, None), "mkdirat": (258, 34), "clone": (56, 220),
    "kill": (62, 129), "tgkill": (234, 131), "prlimit64": (302, 261), "ioctl": (16, 29), "fcntl": (72, 25),
    "socketpair": (53, 199), "fsync": (74, 82), "fdatasync": (75, 83), "prctl": (157, 167),
    "seccomp": (317, 277), "capset": (126, 91), "landlock_create_ruleset": (444, 444),
    "landlock_add_rule": (445, 445), "landlock_restrict_self": (446, 446),
}  # fmt: skip


class When(NamedTuple):
    """Take `action` if the low half of an argument, under a mask, is `value`; or `unless` it is."""

    argument: int
    value: int
    action: int
    mask: int = _ALL
    unless: bool = False


#: A call's cases in order, then the action if none applies.
Rule = tuple[list[When], int]


def server_filter(machine: str, ask: int) -> bytes:
    """`ask` is the action for a new thread or file: ASK_SERVER, or ALLOW where the kernel cannot ask."""

    def opening(flags: int) -> Rule:
        # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is not opened for writing.
        truncating = [When(flags, _O_TRUNC | mode, DENY, _O_TRUNC | _O_ACCMODE) for mode in (0, 3)]
        return [*truncating, When(flags, 0, ALLOW, _O_CREAT | _O_TMPFILE)], ask

    def making(mode: int) -> Rule:
        # A folder that its owner cannot enter could not be cleared away.
        return [When(mode, SERVERS_FOLDER_MODE, ALLOW), When(mode, 0o700, ask, 0o700)], DENY

    rules: dict[str, Rule] = {
        **dict.fromkeys(HARMLESS, ([], ALLOW)),
        **dict.fromkeys(("kill", "tgkill", "prctl", "seccomp"), ([], ALLOW)),
        **{f"landlock_{name}": ([], ALLOW) for name in ("create_ruleset", "add_rule", "restrict_self")},
        # These succeed and do nothing, since flushing would stall the disk's other users.
        **dict.fromkeys(("fsync", "fdatasync"), ([], ERRNO)),
        "open": opening(1),
        "openat": opening(2),
        "mkdir": making(1),
        "mkdirat": making(2),
        "clone": ([When(0, _CLONE_THREAD, ask, _CLONE_THREAD)], ALLOW),
        "prlimit64": ([When(0, 0, ALLOW)], DENY),
        "fcntl": ([When(1, command, ALLOW) for command in _FCNTLS], DENY),
        "ioctl": ([When(1, request, ALLOW) for request in _IOCTLS], ERRNO | errno.ENOTTY),
        # asyncio needs a pair. One of datagram sockets could still send to any path.
        "socketpair": ([When(0, _AF_UNIX, DENY, unless=True), When(1, _SOCK_STREAM, ALLOW, 0xF)], DENY),
    }
    tag, _ = ARCHITECTURES[machine]
    native = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, tag), (_RETURN, 0, 0, KILL)]
    unknown = [(_IF_AT_LEAST, 0, 1, _FIRST_NEW_CALL), (_RETURN, 0, 0, ERRNO | errno.ENOSYS)]
    return _pack([*native, *_dispatch(machine, rules), *unknown, (_RETURN, 0, 0, DENY)])


def child_filter(machine: str) -> bytes:
    """The child puts its own id in place of OWN_PID."""
    rules: dict[str, Rule] = {
        "clone": ([When(0, _CLONE_THREAD, ALLOW, _CLONE_THREAD)], DENY),
        **dict.fromkeys(("kill", "tgkill"), ([When(0, OWN_PID, ALLOW)], DENY)),
        **dict.fromkeys(("prctl", "seccomp", "landlock_create_ruleset"), ([], DENY)),
        "mkdir": ([When(1, SERVERS_FOLDER_MODE, DENY)], ALLOW),
        "mkdirat": ([When(2, SERVERS_FOLDER_MODE, DENY)], ALLOW),
    }
    return _pack([*_dispatch(machine, rules), (_RETURN, 0, 0, ALLOW)])


def _dispatch(machine: str, rules: dict[str, Rule]) -> list[Instruction]:
    known = numbers(machine)
    program = [(_LOAD, 0, 0, 0)]
    for name, (cases, otherwise) in rules.items():
        if name in known:
            body = [*(step for case in cases for step in _test(case)), (_RETURN, 0, 0, otherwise)]
            program += [(_IF_EQUAL, 0, len(body), known[name]), *body]
    return program


def _test(case: When) -> list[Instruction]:
    masking = [] if case.mask == _ALL else [(_AND, 0, 0, case.mask)]
    load = (_LOAD, 0, 0, 16 + 8 * case.argument)
    compare = (_IF_EQUAL, int(case.unless), int(not case.unless), case.value)
    return [load, *masking, compare, (_RETURN, 0, 0, case.action)]


def _pack(program: list[Instruction]) -> bytes:
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in program)


def numbers(machine: str) -> dict[str, int]:
    """The numbers of the system calls that the filters name. x86-64 has older calls that arm64 lacks."""
    _, column = ARCHITECTURES[machine]
    return {name: n for name, pair in (HARMLESS | RULED).items() if (n := pair[column]) is not None}
