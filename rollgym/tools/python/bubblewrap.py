"""Starts a fork server under bubblewrap, which hides the machine's files where the kernel has no Landlock."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from rollgym.tools.python.guest import confine

_DEVICES = ("/dev/null", "/dev/urandom", "/dev/zero")
_STREAMS = ("stdin", "stdout", "stderr")


def command(bwrap: str, arguments: Sequence[str], scratch: str, packages: Iterable[str]) -> list[str]:
    """Python with `arguments`, able to read what Landlock would let it, and to write only `scratch`."""
    python = os.path.realpath(sys.executable)
    readable = [
        *(
            python,
            f"{sys.prefix}/pyvenv.cfg",
            sysconfig.get_path("stdlib"),
            f"{sys.base_prefix}/{sys.platlibdir}",
        ),
        *(str(Path(confine.__file__).parent), *packages, *confine.LIBRARIES, *confine.FILES),
        *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep),
    ]
    # As the first process of its own namespace, the server sees no others, and its children die with it.
    options = ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--cap-drop", "ALL"]
    for path in _outermost(set(readable) - set(_DEVICES)):
        options += ["--ro-bind", path, path]
    for device in _DEVICES:
        options += ["--dev-bind", device, device]
    for number, stream in enumerate(_STREAMS):
        options += ["--symlink", f"/proc/self/fd/{number}", f"/dev/{stream}"]
    options += ["--proc", "/proc", "--remount-ro", "/proc", "--tmpfs", scratch, "--remount-ro", "/"]
    return [bwrap, *options, "--chdir", scratch, "--", python, *arguments]


def _outermost(paths: set[str]) -> list[str]:
    """Those that exist and lie in no other. A link's target is needed as well as the link."""
    found = {Path(path) for path in paths}
    found = {path for path in found if path.is_absolute() and path.exists()}
    found |= {path.resolve() for path in found}
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))
