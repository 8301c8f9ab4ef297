"""Answers the kernel when a child wants a new thread or file.

No resource limit does this: the one on processes is shared by all of a user's, and root is exempt.
"""

import errno
import fcntl
import struct
from collections.abc import Mapping
from contextlib import suppress

from .confine import ANSWER, CONTINUE, SEND
from .job import Job

_RECEIVE = 0xC0502100
_QUESTION_BYTES = 80


def answer(listener: int, jobs: Mapping[int, Job], clone: int) -> None:
    """`jobs` is by process id, and `clone` is that call's number."""
    question = bytearray(_QUESTION_BYTES)
    # Either step fails if the child has died meanwhile.
    with suppress(OSError):
        fcntl.ioctl(listener, _RECEIVE, question)
        number, thread, _, call = struct.unpack_from("=QIIi", question)
        try:
            refusal = _refusal(thread, jobs, wants_thread=call == clone)
        except (OSError, KeyError):
            refusal = errno.EPERM
        fcntl.ioctl(listener, SEND, ANSWER.pack(number, 0, -refusal, 0 if refusal else CONTINUE))


def _refusal(thread: int, jobs: Mapping[int, Job], *, wants_thread: bool) -> int:
    with open(f"/proc/{thread}/status", "rb") as file:
        status = dict(line.partition(b":")[::2] for line in file)
    job = jobs[int(status[b"Tgid"])]
    if wants_thread:
        return 0 if int(status[b"Threads"]) < job.request.threads else errno.EAGAIN
    return 0 if job.may_make_file() else errno.EDQUOT
