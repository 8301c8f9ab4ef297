"""Locks on open files, which hold across processes and which the system drops when their holder dies."""

import fcntl
from typing import IO


def try_lock(file: int | IO[bytes]) -> bool:
    """Take the lock if it is free, without waiting."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
