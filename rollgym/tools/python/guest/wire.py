"""What the sandbox, its fork server and the children say to each other.

Messages carry only numbers and file descriptors. Children inherit the server's memory, so no program,
input or test may pass through it.
"""

from struct import Struct
from typing import NamedTuple


class ChildRequest(NamedTuple):
    action: int
    job: int
    #: With several, the descriptors are split evenly, and the job ends when the last process does.
    processes: int = 0
    seconds: float = 0.0
    memory_mb: int = 0
    output_bytes: int = 0
    threads: int = 0
    files: int = 0
    scratch_bytes: int = 0


class Reply(NamedTuple):
    job: int
    ending: int
    #: Of the first and the last process: an exit status, or minus a signal.
    first: int = 0
    last: int = 0


REQUEST, REPLY = Struct("=BQBdQQQQQ"), Struct("=QBii")
# Actions. A process begun with START_PAUSING stops itself after each cell, until RESUME.
START, START_PAUSING, RESUME, KILL = range(4)
# Endings. READY is the server's greeting, as job 0.
READY, EXITED, PAUSED, OUT_OF_TIME, OUT_OF_SCRATCH, KILLED, FAULT = range(7)

# A child's descriptors after the standard three. It reads ORDERS, and leaves a note there.
ORDERS, CHANNEL = 3, 4
DESCRIPTORS = 5
# A note's first byte. Bytecode follows COMPILED.
COMPILED, NOT_COMPILED, CELL_DONE, CELL_RAISED = b"c", b"n", b"d", b"r"

#: The file name in a program's tracebacks.
PROGRAM_FILE = "<program>"

# Exit statuses. Only the tests' process is believed when it gives the last three.
RAISED, OUT_OF_MEMORY, PASSED, FAILED, SOLUTION_LOST = 1, 120, 121, 122, 123

# However busy the machine, a job ends after this many times its limit, plus the grace in seconds.
WALL_FACTOR, WALL_GRACE = 30, 10.0

OWN_PID = 0x7EADBEEF
#: Marks the server's own mkdir, about which it cannot be asked.
SERVERS_FOLDER_MODE = 0o1700


class Setup(NamedTuple):
    """The server's first message. The filters are empty where none is known for the platform."""

    root: str
    #: The listed packages: the path of each module, and of each distribution's metadata.
    modules: dict[str, str]
    metadata: dict[str, str]
    #: What a child may read, and a folder that it may list as well, so that it can import from it.
    readable: list[str]
    stdlib: str
    preload: list[str]
    calls: dict[str, int]
    asking_filter: bytes
    plain_filter: bytes
    child_filter: bytes
    in_bubblewrap: bool = False
