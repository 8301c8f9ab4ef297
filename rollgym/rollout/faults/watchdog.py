"""Watches an engine from a thread of its own, and says who blocks the event loop or stalls the run."""

import asyncio
import logging
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from rollgym.concurrency import heartbeat
from rollgym.rollout.plan import Progress

log = logging.getLogger(__name__)

STALL_SECONDS = 20.0
#: A server says nothing until a generation ends, so only time tells a long one from a hung one.
GENERATION_SECONDS = 600.0
_POLL_SECONDS = 0.1
_NAMED_IN_A_STALL = 3
_OUR_CODE = str(Path(__file__).parents[2])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Ignored by default, and hardly used by anything else.
_INTERRUPT = getattr(signal, "SIGURG", None)


class Blocked(BaseException):
    """Raised inside code that has blocked the loop for longer than an episode or a hook may take.

    It is no `Exception`, so that a retry loop in that code does not swallow it.
    """


class Blocker(NamedTuple):
    episode: Progress
    #: The user's function, with its file and line.
    place: str


class Watchdog:
    """Names the episodes that stall.

    It also interrupts a call that blocks for `seconds`, if the loop runs on the main thread.
    """

    def __init__(self, seconds: float) -> None:
        self._episodes: dict[Progress, None] = {}
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._answered, self._closed = threading.Event(), threading.Event()
        self._warned: set[str] = set()
        self._quiet_seconds, self._next_stall_report = 0.0, STALL_SECONDS
        self._positions: list[tuple[int, str]] = []
        #: How long the model has had work and shown no sign of life.
        self._silent_seconds, self._beats = 0.0, 0
        self._overdue: Progress | None = None
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._interrupt_after = seconds if _INTERRUPT and on_main_thread else None
        if self._interrupt_after is not None:
            self._former_handler = signal.signal(signal.SIGURG, self._interrupt)
        self._thread = threading.Thread(target=self._watch, name="rollgym-watchdog", daemon=True)
        self._thread.start()

    def began(self, episode: Progress) -> None:
        self._episodes[episode] = None

    def ended(self, episode: Progress) -> None:
        del self._episodes[episode]
        self._moved_on()

    def close(self) -> None:
        self._closed.set()
        self._answered.set()
        self._thread.join()
        if self._interrupt_after is not None:
            signal.signal(signal.SIGURG, self._former_handler or signal.SIG_DFL)

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the loop was closed with the engine still open
            while not self._closed.wait(_POLL_SECONDS):
                self._answered.clear()
                self._loop.call_soon_threadsafe(self._on_the_loop)
                self._wait_for_the_loop()

    def _wait_for_the_loop(self) -> None:
        """A busy loop is late too, so only an episode that is found there twice running is blamed."""
        suspect, since = None, 0.0
        while not (self._answered.wait(_POLL_SECONDS) or self._closed.is_set() or self._loop.is_closed()):
            blocker = self._blocker(sys._current_frames().get(self._loop_thread))  # noqa: SLF001
            if blocker is None or blocker.episode is not suspect:
                suspect, since = blocker and blocker.episode, time.monotonic() - _POLL_SECONDS
                continue
            self._warn_of(blocker)
            if self._interrupt_after is not None and time.monotonic() - since > self._interrupt_after:
                self._overdue = suspect
                signal.pthread_kill(self._loop_thread, signal.SIGURG)

    def _blocker(self, frame: FrameType | None) -> Blocker | None:
        """The episode that has the loop, if it is in code that is neither ours nor Python's."""
        task = asyncio.current_task(self._loop)
        if task is None or frame is None:
            return None
        sessions = ((episode, episode.session) for episode in list(self._episodes))
        episode = next((e for e, session in sessions if session and session.runs_in(task)), None)
        place = _users_place(frame, getattr(task.get_coro(), "cr_frame", None))
        return Blocker(episode, place) if episode and place else None

    def _warn_of(self, blocker: Blocker) -> None:
        # Once for each function, whatever the line.
        if (function := blocker.place.rpartition(", line")[0]) not in self._warned:
            self._warned.add(function)
            log.warning(
                "%s blocks the event loop, on %s. Every other episode waits meanwhile; "
                "await its slow call, or run it with asyncio.to_thread.",
                blocker.place,
                blocker.episode.label,
            )

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        # Checked again, since the call may have returned just as the signal was sent.
        blocker, overdue, self._overdue = self._blocker(frame), self._overdue, None
        if blocker is not None and blocker.episode is overdue:
            raise Blocked(f"over {self._interrupt_after:g} s, blocking in {blocker.place}")

    def _on_the_loop(self) -> None:
        self._answered.set()
        self._quiet_seconds += _POLL_SECONDS
        if self._quiet_seconds < STALL_SECONDS / 10:
            return  # which spares a healthy run the count
        phases = {episode.stopwatch.current for episode in self._episodes}
        positions = list(map(_position, self._episodes))
        if positions != self._positions or phases <= {"paused"}:
            self._positions = positions
            self._moved_on()
        self._silent_seconds += _POLL_SECONDS
        if "model" not in phases or heartbeat.beats() != self._beats:
            self._beats, self._silent_seconds = heartbeat.beats(), 0.0
        if self._quiet_seconds >= self._next_stall_report and (stalled := self._stalled(phases)):
            self._next_stall_report = 2 * self._quiet_seconds
            log.warning(
                "no turn has ended for %.0f s. Of %d running episodes: %s",
                self._quiet_seconds,
                len(self._episodes),
                "; ".join(map(_what_it_waits_for, stalled[:_NAMED_IN_A_STALL])),
            )

    def _moved_on(self) -> None:
        self._quiet_seconds = self._silent_seconds = 0.0
        self._next_stall_report = STALL_SECONDS

    def _stalled(self, phases: Set[str]) -> list[Progress]:
        """The episodes that have no good reason to wait, oldest first."""
        excused = {"paused"}
        if self._silent_seconds < GENERATION_SECONDS:
            excused.add("model")
        if not phases.isdisjoint(("model", "paused")):
            excused.update(("group", "containers"))  # these wait for other episodes
        return [episode for episode in self._episodes if episode.stopwatch.current not in excused]


def _position(episode: Progress) -> tuple[int, str]:
    """What changes when an episode gets somewhere. To be paused or let go is not that."""
    phase = episode.stopwatch.current
    return episode.turns, "model" if phase == "paused" else phase


def _what_it_waits_for(episode: Progress) -> str:
    # An agent's activity is its `solve`, even while that waits for a reply.
    activity = "the policy" if episode.stopwatch.current == "model" else episode.activity
    return f"{episode.label} ({time.monotonic() - episode.started:.0f} s old) waits for {activity}"


def _users_place(innermost: FrameType, outermost: FrameType | None) -> str | None:
    """The innermost function of the user's own between two frames, or else the outermost of a library's."""
    found = None
    for frame, line in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        installed = "site-packages" in file or "dist-packages" in file
        standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and not installed
        if not (standard or file.startswith(_OUR_CODE)):
            found = f"{frame.f_code.co_qualname} ({Path(file).name}, line {line})"
            if not installed:
                break
        if frame is outermost:
            break
    return found
