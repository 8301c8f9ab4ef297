"""Identifies a run's tasks, so that a resume can tell more tasks from other tasks."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollgym.core.task import Task

#: A hash of each task.
Digests = NDArray[np.uint64]


@dataclass(frozen=True)
class TaskSet:
    tasks: Iterable[Task]
    count: int
    #: Of all the tasks, in their order.
    fingerprint: str
    digests: Digests

    def extends(self, count: int, fingerprint: str, known: Digests | None) -> bool:
        """Whether these are an earlier set's tasks, unchanged, and some more."""
        if self.count <= count:
            return False
        if known is not None and len(known) == count and np.isin(known, self.digests).all():
            return True
        # Without the digests, a run can grow only at its end.
        return survey(islice(self.tasks, count)).fingerprint == fingerprint


def survey(tasks: Iterable[Task]) -> TaskSet:
    """Read every task once, which also finds a bad row before any episode runs."""
    whole, digests = hashlib.sha256(), array("Q")
    for task in tasks:
        content = json.dumps(as_json(task)).encode()
        whole.update(content)
        digests.append(int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()))
    return TaskSet(tasks, len(digests), whole.hexdigest()[:16], np.array(digests, np.uint64))


def as_json(value: Any) -> Any:
    """The value as it would be read back from a JSON file, with its keys in a fixed order."""
    plain = msgspec.to_builtins(value, enc_hook=repr, str_keys=True, order="deterministic")
    return json.loads(json.dumps(plain))
