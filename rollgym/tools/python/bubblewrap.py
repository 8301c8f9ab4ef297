"""Starts a fork server under bubblewrap, which hides the machine's files where the kernel has no Landlock."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rollgym.tools.python.guest import confine
from rollgym.tools.python.readable import Readable

_STREAMS = ("stdin", "stdout", "stderr")


def command(bwrap: str, arguments: Sequence[str], scratch: str, packages: Iterable[str]) -> list[str]:
    """Python with `arguments`, able to read what Landlock would let it, and to write only `scratch`."""
    python = os.path.realpath(sys.executable)
    readable = Readable([python, f"{sys.prefix}/pyvenv.cfg", str(Path(confine.__file__).parent), *packages])
    # As the first process of its own namespace, the server sees no others, and its children die with it.
    options = ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--cap-drop", "ALL"]
    for path, allowed in readable.rules.items():
        options += ["--ro-bind", str(path), str(path)] if allowed else ["--tmpfs", str(path)]
    for link in _links(readable):
        options += ["--symlink", str(link.resolve()), str(link)]
    for path, allowed in readable.rules.items():
        options += [] if allowed else ["--remount-ro", str(path)]
    for device in (os.devnull, *confine.DEVICES):
        options += ["--dev-bind", device, device]
    for number, stream in enumerate(_STREAMS):
        options += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{stream}"]
    options += ["--proc", "/proc", "--remount-ro", "/proc", "--tmpfs", scratch, "--remount-ro", "/"]
    return [bwrap, *options, "--chdir", scratch, "--", python, *arguments]


def _links(readable: Readable) -> list[Path]:
    """Those on the way to a readable path, such as /lib, that no mount shows already."""
    steps = {step for path in readable.named if path.exists() for step in (path, *path.parents)}
    links = {step.parent.resolve() / step.name for step in steps if step.is_symlink()}
    return sorted(link for link in links if not readable.allows(link))
