"""Finds out which guards really hold, by trying each from inside the sandbox."""

import tempfile
from collections.abc import Awaitable, Callable, Iterable

from rollgym.errors import InputError, Unavailable
from rollgym.tools.python.records import Caps, Outcome, Program

#: Each guard, and what it needs.
GUARDS = {
    "files": "seccomp, and either Landlock (Linux 5.13) or bubblewrap (the program bwrap)",
    "network": "Linux with seccomp",
    "processes": "Linux with seccomp",
    "signals": "Linux with seccomp",
    "memory": "a limit on address space",
    "threads": "Linux 5.5 with seccomp notifications",
    "scratch": "Linux 5.5 with seccomp notifications",
}

_CAPS = Caps(seconds=30, memory_mb=256, threads=2, files=2)
_TRIALS = """
import _socket, _thread, mmap, time

outside = sys.stdin.read()

def either(first, second):
    try:
        first()
    except OSError:
        second()

trials = {
    "files": lambda: either(lambda: open(outside), lambda: os.utime(outside)),
    "network": _socket.socket,
    "processes": lambda: os.waitpid(os.fork() or os._exit(0), 0),
    "signals": lambda: os.kill(os.getppid(), 0),
    "memory": lambda: mmap.mmap(-1, 512 << 20),
    "threads": lambda: [_thread.start_new_thread(time.sleep, (60,)) for _ in range(3)],
    "scratch": lambda: [open(name, "w") for name in "abc"],
}
for name, trial in trials.items():
    try:
        trial()
    except (OSError, RuntimeError):
        print(name)
"""


def parse_names(names: str | Iterable[str]) -> set[str]:
    given = set(names.replace(",", " ").split() if isinstance(names, str) else names)
    if unknown := sorted(given - GUARDS.keys()):
        raise InputError(f"the sandbox has no guard {unknown[0]!r}. Its guards: {', '.join(GUARDS)}")
    return given


async def find_guards(run: Callable[[Program, bytes, Caps], Awaitable[Outcome]]) -> list[str]:
    with tempfile.NamedTemporaryFile(prefix="rollgym-") as outside:
        outcome = await run(Program(_TRIALS), outside.name.encode(), _CAPS)
    if outcome.status != "ok":
        raise Unavailable(f"the sandbox cannot run Python ({outcome.status}): {outcome.stderr[-300:]!r}")
    return outcome.stdout.decode().split()


def describe(held: list[str], waived: set[str]) -> str:
    """Raises `InputError` if a guard is missing and the user has not named it."""
    missing = [name for name in GUARDS if name not in held]
    if not waived.issuperset(missing):
        needs = "".join(f"\n  {name}: needs {GUARDS[name]}" for name in missing)
        raise InputError(
            f"on this machine the sandbox lacks these guards:{needs}\n"
            f"To run a model's code without them, set the option unguarded={','.join(missing)}"
        )
    stated = f"the sandbox guards {', '.join(held) or 'only time and output'}"
    return f"{stated}, but NOT {', '.join(missing)}" if missing else stated
