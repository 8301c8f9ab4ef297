"""Landlock, seccomp and resource limits. What the kernel lacks is skipped, for the start-up check to find."""

import ctypes
import errno
import fcntl
import os
import resource
import signal
import stat
import struct
from contextlib import suppress
from math import ceil

from .wire import OWN_PID, START_PAUSING, ChildRequest, Setup

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER = 1, 4, 8
#: The request that answers one of the kernel's questions, its layout, and its flag for going ahead.
SEND, ANSWER, CONTINUE = 0xC0182101, struct.Struct("=QqiI"), 1
# One instruction, which allows every call.
_ALLOW_ALL = struct.pack("<HBBI", 6, 0, 0, 0x7FFF0000)
_CAPABILITY_VERSION = 0x20080522

_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = (1 << bit for bit in (7, 8, 13, 14))
_READ = _READ_FILE | _READ_DIR
_WRITE = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE
DEVICES = ("/dev/urandom", "/dev/zero")

_STACK_BYTES = 256 << 20
_OPEN_FILES = 256


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


class Confinement:
    """Made once, in the server, which it also confines as far as a server can be."""

    def __init__(self, setup: Setup) -> None:
        self._calls, self._child_filter = setup.calls, setup.child_filter
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.argtypes = [ctypes.c_long] + [ctypes.c_void_p] * 5
        self._server = os.getpid()
        self._rights = {setup.stdlib: _READ_DIR} | dict.fromkeys((*setup.readable, *DEVICES), _READ)
        self._landlock = 0
        # Without this, kernels before 5.16 turn on mitigations that slow a program by a third.
        self._flags = _SPEC_ALLOW
        self._base_bytes = _address_space()
        self.filtered = False
        #: Where the kernel asks whether a child may make a thread or a file.
        self.listener: int | None = None

        _set_soft(resource.RLIMIT_STACK, _STACK_BYTES)
        _set_soft(resource.RLIMIT_NOFILE, 1 << 16)
        # Unlike 0, a limit of 1 also keeps a crash away from the system's crash reporter.
        _cap(resource.RLIMIT_CORE, 1 if self._calls else 0)
        if setup.in_bubblewrap:
            # There a child can see /proc. This keeps it out of the memory and descriptors of the others.
            self._call("prctl", _PR_SET_DUMPABLE, 0)
        if self._calls:
            with suppress(OSError):
                self._call("capset", struct.pack("=Ii", _CAPABILITY_VERSION, 0), bytes(24))
                self._call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
                with suppress(OSError):
                    self._landlock = self._call("landlock_create_ruleset", 0, 0, 1)
                self._filter_server(setup)
                self.filtered = True

    def _filter_server(self, setup: Setup) -> None:
        if self._kernel_can_ask():
            self.listener = self._install(setup.asking_filter, _NEW_LISTENER)
            return
        try:
            self._install(setup.plain_filter)
        except OSError:
            self._flags = 0  # gVisor refuses the flag, and so does Linux before 4.17
            self._install(setup.plain_filter)

    def _kernel_can_ask(self) -> bool:
        """Tried in a process of its own, since a filter cannot be taken off again."""
        if (pid := os.fork()) == 0:
            try:
                os._exit(0 if _can_allow(self._install(_ALLOW_ALL, _NEW_LISTENER)) else 1)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1] == 0

    def ruleset(self, scratch: str) -> int | None:
        """Read the files that the setup lists, and read and write `scratch`."""
        if not self._landlock:
            return None
        handled = (1 << {1: 13, 2: 14}.get(self._landlock, 15)) - 1
        ruleset = self._call("landlock_create_ruleset", struct.pack("=Q", handled), 8)
        rights = self._rights | dict.fromkeys((os.devnull, scratch), _READ | _WRITE)
        for path, allowed in rights.items():
            try:
                beneath = os.open(path, os.O_PATH)
            except (FileNotFoundError, PermissionError):
                continue
            try:
                allowed &= handled if stat.S_ISDIR(os.fstat(beneath).st_mode) else _READ_FILE | _WRITE_FILE
                self._call("landlock_add_rule", ruleset, 1, struct.pack("=Qi", allowed, beneath))
            finally:
                os.close(beneath)
        return ruleset

    def enter(self, ruleset: int | None, request: ChildRequest) -> None:
        """In a new child, before it reads anything untrusted."""
        if self._calls:
            self._call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != self._server:
            raise ProcessLookupError("the fork server is gone")
        if ruleset is not None:
            self._call("landlock_restrict_self", ruleset)
        if self.filtered:
            self._install(self._child_filter.replace(_pid_bytes(OWN_PID), _pid_bytes(os.getpid())))
        else:
            os.setpgid(0, 0)  # so that what it forks can be killed with it
            if request.action != START_PAUSING:
                _cap(resource.RLIMIT_CPU, ceil(request.seconds) + 1)
        _cap(resource.RLIMIT_AS, self._base_bytes + (request.memory_mb << 20))
        _cap(resource.RLIMIT_FSIZE, request.output_bytes)
        _cap(resource.RLIMIT_NOFILE, _OPEN_FILES)

    def _install(self, code: bytes, flags: int = 0) -> int:
        program = _Filter(len(code) // 8, code)
        return self._call("seccomp", _SET_MODE_FILTER, flags | self._flags, ctypes.addressof(program))

    def _call(self, name: str, a: int | bytes, b: int | bytes = 0, c: int | bytes = 0) -> int:
        result: int = self._syscall(self._calls[name], a, b, c, 0, 0)
        if result < 0:
            raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
        return result


def _can_allow(listener: int) -> bool:
    """Linux 5.0 to 5.4 can ask, but rejects the answer that lets a call go ahead, so a child would hang."""
    try:
        fcntl.ioctl(listener, SEND, ANSWER.pack(0, 0, 0, CONTINUE))
    except OSError as error:
        # The answer's flags are checked first, and only then is the question found to be missing.
        return error.errno == errno.ENOENT
    return True


def _pid_bytes(pid: int) -> bytes:
    return pid.to_bytes(4, "little")


def _cap(kind: int, value: int) -> None:
    # This fails where the limit is lower already, or, as for memory on macOS, cannot be set.
    try:  # noqa: SIM105  (`suppress` would touch more of the server's pages)
        resource.setrlimit(kind, (value, value))
    except (ValueError, OSError):
        pass


def _set_soft(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    with suppress(ValueError, OSError):
        resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _address_space() -> int:
    """What the warm interpreter has mapped, which does not count against a program."""
    with suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * resource.getpagesize()
    return 0
