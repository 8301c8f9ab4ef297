"""Decides when failed tries are a lasting outage, which must stop training."""

from collections import deque
from collections.abc import Hashable
from time import monotonic

from rollgym.rollout.faults.breaker import Breaker

#: After a retriever's own 20 s of retries, this still leaves time to stop within a minute.
LASTING_SECONDS = 20.0
#: An outage is one failure in this many tries, or more. Episodes that need no tool succeed throughout.
_ONE_IN = 4


class OutageWatch:
    """Watches the tries of one route, or of all.

    It trips once `max_failures` of the last `4 * max_failures` tries have failed. A small step, or a rare
    route, would take too long to fail so often, so a quarter as many are enough if they go on for a while.
    """

    def __init__(self, max_failures: int) -> None:
        self._max_failures = max_failures
        self._breaker = Breaker(max_failures, window=_ONE_IN * max_failures)
        #: The tries since the outage began: when each ended, and its task if a service failed it.
        self._spell: deque[tuple[float, Hashable | None]] = deque(maxlen=_ONE_IN * max_failures)

    def record(self, task: Hashable, *, failed: bool, own_fault: bool) -> None:
        """`own_fault` says that the episode raised or hung, which no service is to blame for."""
        self._breaker.record(failed, task if own_fault else None)
        if failed and not own_fault:
            self._spell.append((monotonic(), task))
        elif self._spell:
            self._spell.append((monotonic(), None))
            if _ONE_IN * len(self._failures()) < len(self._spell):
                self._spell.clear()

    def verdict(self) -> str | None:
        """What shows that the outage lasts, if anything does."""
        if self._breaker.tripped:
            return f"{self._breaker.failures} of the last {self._breaker.outcomes} tries failed"
        failures = self._failures()
        # One task may be alone in what it asks of a service.
        if _ONE_IN * len(failures) < self._max_failures or len({task for _, task in failures}) < 2:
            return None
        seconds = failures[-1][0] - failures[0][0]
        if seconds < LASTING_SECONDS:
            return None
        return f"{len(failures)} of the last {len(self._spell)} tries failed, over {seconds:.0f} s"

    def _failures(self) -> list[tuple[float, Hashable]]:
        return [(ended, task) for ended, task in self._spell if task is not None]
