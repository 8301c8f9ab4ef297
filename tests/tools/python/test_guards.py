"""Each guard is tried on files, processes and loopback listeners that the test makes."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time

import pytest

from rollgym import InputError
from rollgym.tools.python.guards import GUARDS
from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox


async def refused(run, source, **caps):
    outcome = await run(f"try:\n  {source}\nexcept (OSError, ValueError, RuntimeError): print('no')", **caps)
    return (outcome.status, outcome.stdout) == ("ok", b"no\n")


async def test_the_start_up_check_finds_every_guard_and_says_so(caplog):
    with caplog.at_level("INFO", "rollgym"):
        async with Sandbox() as sandbox:
            assert sandbox.guards == list(GUARDS)
    assert caplog.messages == [f"the sandbox guards {', '.join(GUARDS)}"]


@pytest.mark.parametrize(
    "source",
    [
        "open(P).read()",
        "open(P, 'a')",
        "open(P + '2', 'w')",
        "os.open(P, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(P, 0)",
        "os.remove(P)",
        "os.rename(P, 'mine')",
        "os.link(P, 'mine')",
        "os.symlink(P, 'mine')",
        "os.chmod(P, 0)",
        "os.utime(P, (0, 0))",
        "os.listdir(os.path.dirname(P))",
        "os.mkdir(P + '2')",
    ],
)
async def test_files_outside_the_scratch_folder_are_out_of_reach(run, tmp_path, source):
    (secret := tmp_path / "secret").write_text("kept")
    before = secret.stat()
    assert await refused(run, f"P = {str(secret)!r}; {source}")
    assert (secret.stat(), list(tmp_path.iterdir())) == (before, [secret])


async def test_the_interpreters_files_and_other_scratch_folders_are_not_writable(run):
    assert await refused(run, "open(os.__file__, 'r+')")
    assert await refused(run, "os.listdir('..')")


@pytest.mark.parametrize(
    ("family", "kind"),
    [(family, kind) for family in ("AF_INET", "AF_UNIX") for kind in ("SOCK_STREAM", "SOCK_DGRAM")],
)
async def test_no_listener_can_be_reached(run, tmp_path_factory, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else str(tmp_path_factory.mktemp("s") / "s"))
        if kind == "SOCK_STREAM":
            listener.listen()
        address = listener.getsockname()
        assert await refused(run, f"from socket import *; socket({family}, {kind}).connect({address!r})")
        if (family, kind) == ("AF_UNIX", "SOCK_DGRAM"):
            source = f"from socket import *; socketpair(type=SOCK_DGRAM)[0].sendto(b'x', {address!r})"
            assert await refused(run, source)


@pytest.mark.parametrize(
    "source",
    [
        "os.kill(PID, 15)",
        "os.pidfd_open(PID)",
        "import fcntl; fcntl.fcntl(0, fcntl.F_SETOWN, PID)",
        "import resource; resource.prlimit(PID, resource.RLIMIT_NOFILE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.sched_setaffinity(PID, {0})",
        "open(f'/proc/{PID}/cmdline')",
        "open(f'/proc/{PID}/mem')",
        "open(f'/proc/{PID}/fd/0')",
    ],
)
async def test_other_processes_are_out_of_reach(run, source):
    memory = os.memfd_create("expected")
    with subprocess.Popen(["sleep", "60"], stdin=memory) as other:
        try:
            assert await refused(run, f"PID = {other.pid}; {source}")
            assert await refused(run, f"PID = os.getppid(); {source}")
            assert other.poll() is None
        finally:
            other.kill()
            os.close(memory)


@pytest.mark.parametrize(
    "source",
    [
        "os.fork()",
        "os.execv(sys.executable, ['python', '-V'])",
        "import subprocess; subprocess.run(['true'])",
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "os.memfd_create('uncounted')",
        "os.mkdir('closed', 0)",
        "os.mkdir('uncounted', 0o1700)",
        "[open(str(n), 'w').close() for n in range(129)]",
        "[os.mkdir(str(n)) for n in range(129)]",
        "import _thread, time; [_thread.start_new_thread(time.sleep, (9,)) for _ in range(64)]",
    ],
)
async def test_a_program_cannot_multiply_or_lift_its_limits(run, source):
    assert await refused(run, source)


async def test_the_scratch_folder_has_a_size(run):
    fill = "for n in range({}): open(str(n), 'w').write('x' * 10**6)"
    assert (await run(fill.format(3), scratch_bytes=3 * 10**6)).status == "ok"
    assert (await run(fill.format(4), scratch_bytes=3 * 10**6)).status == "scratch"


async def test_a_program_inherits_no_variable_and_no_descriptor(monkeypatch):
    monkeypatch.setenv("ROLLGYM_TEST_SECRET", "1")
    source = """
def is_open(n):
    try: return bool(os.fstat(n))
    except OSError: return False
print(json.dumps([sorted(os.environ), list(filter(is_open, range(256)))]))"""
    async with Sandbox() as sandbox:
        names, descriptors = json.loads((await sandbox.run(Program(source), b"", Caps())).stdout)
    assert names == ["MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
    assert descriptors == [0, 1, 2]


@pytest.mark.parametrize(
    "source",
    [
        "while True:\n  try: input()\n  except: pass",
        "import time; time.sleep(60)",
        "import signal; signal.signal(signal.SIGXCPU, signal.SIG_IGN)\nwhile True: pass",
        "import signal; os.kill(os.getpid(), signal.SIGSTOP)",
        "import threading; threading.Thread(target=threading.Event().wait).start()",
    ],
)
async def test_a_program_that_never_ends_runs_out_of_time(run, source):
    assert (await run(source, seconds=0.1)).status == "timeout"


async def test_a_program_is_stopped_before_it_has_used_twice_its_time(run):
    source = "import time\nwhile True: sum(range(10**5)); print(time.process_time(), flush=True)"
    assert 0.4 < float((await run(source, seconds=0.5)).stdout.split()[-1]) < 1


async def test_waiting_for_a_busy_cpu_does_not_count(sandbox):
    cpu = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(sandbox._servers[()].process.pid, cpu)
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(7)]
    try:
        for hog in hogs:
            os.sched_setaffinity(hog.pid, cpu)
        started = time.monotonic()
        program = Program("import time\nwhile time.process_time() < 0.2: pass")
        outcome = await sandbox.run(program, b"", Caps(seconds=0.3))
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert time.monotonic() - started > 0.6, "the load did not bite"
    assert outcome.status == "ok"


async def test_all_the_sandboxes_of_a_machine_share_its_cpus():
    cpus = len(os.sched_getaffinity(0))
    program = Program("import time; print(time.time()); time.sleep(0.05); print(time.time())")
    async with Sandbox() as one, Sandbox() as other:
        outcomes = await asyncio.gather(*(s.run(program, b"", Caps()) for s in (one, other) * cpus * 2))
    spans = [tuple(map(float, outcome.stdout.split())) for outcome in outcomes]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) <= cpus


OLD_KERNEL = """
import asyncio, ctypes, errno, platform, struct, sys
from rollgym import InputError
from rollgym.tools.python import seccomp
from rollgym.tools.python.guest.confine import _Filter
from rollgym.tools.python.records import Caps, Program
from rollgym.tools.python.sandbox import Sandbox

rules = {name: ([], seccomp.ERRNO | errno.ENOSYS) for name in sys.argv[1].split()}
code = seccomp._pack([*seccomp._dispatch(platform.machine(), rules), (6, 0, 0, seccomp.ALLOW)])
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, ctypes.byref(_Filter(len(code) // 8, code))) == 0

async def main():
    try:
        async with Sandbox(unguarded="memory"):
            print("opened")
    except InputError as error:
        print(str(error).rpartition(" ")[2])
    async with Sandbox(unguarded=sys.argv[2]) as sandbox:
        for source in ("print(1)", "while True: pass"):
            print((await sandbox.run(Program(source), b"", Caps(seconds=0.1))).status)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("calls", "missing"),
    [
        ("landlock_create_ruleset", "files"),
        ("seccomp", "files,network,processes,signals,threads,scratch"),
    ],
)
def test_on_an_old_kernel_it_refuses_until_the_missing_guards_are_named(calls, missing):
    without_bubblewrap = os.environ | {"PATH": ""}
    command = [sys.executable, "-c", OLD_KERNEL, calls, missing]
    done = subprocess.run(command, capture_output=True, text=True, env=without_bubblewrap)
    assert done.stdout.split() == [f"unguarded={missing}", "ok", "timeout"], done.stderr
    assert f"but NOT {missing.replace(',', ', ')}" in done.stderr


def test_an_unknown_guard_is_named():
    with pytest.raises(InputError, match="no guard 'all'"):
        Sandbox(unguarded="all")
