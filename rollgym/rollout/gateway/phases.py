"""Tells an agent's phases from its requests, which are all that the gateway sees of it."""

from collections.abc import Sequence

from rollgym.concurrency.stopwatch import Phase, Stopwatch
from rollgym.core.records import Call


class AgentPhases:
    """The reset lasts until the first request, tools run between two, and the grade follows the last."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._phase: Phase | None = None
        #: The tool that the last reply called, and when. Several calls of one reply cannot be told apart.
        self._call: tuple[str, float] | None = None

    def __enter__(self) -> None:
        self._phase = "reset"
        self._stopwatch.begin("reset")

    def __exit__(self, *exception: object) -> None:
        if self._phase:
            self._stopwatch.end(self._phase, last_stretch_was="grade" if self._phase == "tools" else None)
        self._phase = None

    def asked(self) -> None:
        if self._phase == "reset":
            self._stopwatch.end("reset")
            self._stopwatch.begin("tools")
            self._phase = "tools"
        if self._call:
            tool, started = self._call
            self._stopwatch.add_call(tool, self._stopwatch.now() - started)
            self._call = None

    def replied(self, calls: Sequence[Call], offered: Sequence[str]) -> None:
        if len(calls) == 1 and calls[0].name in offered:
            self._call = calls[0].name, self._stopwatch.now()
