"""summary.json, kept up to date while a run is being written."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rollgym.rollout.trajectory import FORMAT
from rollgym.runs.description import write_json
from rollgym.runs.summary import Summary

log = logging.getLogger(__name__)
_REFRESH_SECONDS = 1.0
#: The most of a core that refreshing may take. It slows only the summary of thousands of sources.
_CPU_SHARE = 0.05


class SummaryFile:
    """Writes the summary at once, and again within a second of each change.

    A thread does that, so that a slow disk holds up no episode, and an episode that blocks the event loop
    holds up no summary. `sync_episodes` puts the episodes on the disk.
    """

    def __init__(self, path: Path, summary: Summary, sync_episodes: Callable[[], None]) -> None:
        self._path, self._summary, self._sync_episodes = path, summary, sync_episodes
        self._began, self._earlier_seconds = time.monotonic(), summary.wall_seconds
        self._summary_lock, self._closed = threading.Lock(), threading.Event()
        # Unfinished until the run ends, so that a kill leaves no summary that says it has.
        self._write(finished=False)
        self._thread = threading.Thread(target=self._refresh, name="rollgym-summary", daemon=True)
        self._thread.start()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold this while an episode is stored and added to the summary."""
        with self._summary_lock:
            self._is_stale = True
            yield

    def finish(self) -> None:
        """Write the summary for the last time."""
        self.close()
        self._write(finished=self._summary.finished)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _refresh(self) -> None:
        cost, has_warned = 0.0, False
        while not self._closed.wait(max(_REFRESH_SECONDS, cost / _CPU_SHARE)):
            if not self._is_stale:
                continue
            before = time.thread_time()
            try:
                self._write(finished=False)
            except OSError as error:
                if not has_warned:
                    log.warning("the run goes on, but %s is out of date: %s", self._path, error.strerror)
                self._is_stale = has_warned = True
            cost = time.thread_time() - before

    def _write(self, *, finished: bool) -> None:
        with self._summary_lock:
            if self._earlier_seconds is not None:
                self._summary.wall_seconds = round(self._earlier_seconds + time.monotonic() - self._began, 3)
            content = {"format": FORMAT} | self._summary.to_dict() | {"finished": finished}
            self._is_stale = False
        # First, since readers refuse a folder that holds fewer episodes than its summary counts.
        self._sync_episodes()
        write_json(self._path, content)
