"""Divides an episode's wall time among its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

#: Where phases overlap, as when an agent makes two requests at once, the time goes to the earlier one here.
Phase = Literal["model", "paused", "containers", "group", "tools", "scorer", "grade", "reset", "teardown"]
PHASES: tuple[Phase, ...] = get_args(Phase)
#: Before a tool's name, among an episode's seconds.
TOOL_PREFIX = "tools/"
_ALWAYS_GIVEN = ("reset", "model", "tools", "grade", "paused")


class Stopwatch:
    """Each moment belongs to one phase, or to "other", so that they add up to the total."""

    def __init__(self) -> None:
        self._started = self._since = time.monotonic()
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._open: list[Phase] = []
        self.current: Phase | Literal["other"] = "other"

    def begin(self, phase: Phase) -> None:
        self._open.append(phase)
        self._switch()

    def end(self, phase: Phase, *, last_stretch_was: Phase | None = None) -> None:
        """`last_stretch_was` is for a caller that learns only now what the time since the last change was."""
        if last_stretch_was and self.current == phase:
            self.current = last_stretch_was
        self._open.remove(phase)
        self._switch()

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        self.begin(phase)
        try:
            yield
        finally:
            self.end(phase)

    def add_call(self, tool: str, seconds: float) -> None:
        """Count a call towards its tool's own time, which stands beside the phases."""
        self._spent[TOOL_PREFIX + tool] += seconds

    def paused_seconds(self) -> float:
        """How long the scheduler has held the episode back."""
        running = time.monotonic() - self._since if self.current == "paused" else 0.0
        return self._spent["paused"] + running

    def now(self) -> float:
        """The time on a clock that stands still while the episode is paused. Limits go by this one."""
        return time.monotonic() - self.paused_seconds()

    def seconds(self) -> dict[str, float]:
        """The total so far, each phase's part of it, and the time of each tool's calls."""
        self._switch()
        spent = {"total": self._since - self._started} | dict.fromkeys(_ALWAYS_GIVEN, 0.0) | self._spent
        return {phase: round(seconds, 6) for phase, seconds in spent.items()}

    def _switch(self) -> None:
        now = time.monotonic()
        self._spent[self.current] += now - self._since
        self._since = now
        self.current = min(self._open, key=PHASES.index) if self._open else "other"
