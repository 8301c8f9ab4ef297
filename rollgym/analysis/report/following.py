"""Makes a report again whenever its runs have gained episodes."""

import time
from collections.abc import Callable, Sequence

from rollgym.analysis.report.contents import NoSuchMetric
from rollgym.analysis.report.reading import LoadedRun, NoEpisodes, RunReader
from rollgym.analysis.report.summaries import LineMoved
from rollgym.runs.folder import SUMMARY, read_counts
from rollgym.runs.json_lines import Damaged

_SECONDS = 1.0
#: The wait is at least this many times what a report took, so that a large run's watcher leaves a core free.
_REST = 3
_MOST_MISHAPS = 3


def follow(
    readers: Sequence[RunReader], show: Callable[[list[LoadedRun]], None], waiting: Callable[[str], None]
) -> None:
    """Call `show` after each change, until every run has ended. A training record never says that it has.

    `waiting` is told why there is nothing to show so far, each time that the reason changes.
    """
    shown: object = None
    reason, mishaps = "", 0
    while True:
        started, has_ended = time.monotonic(), False
        try:
            # Asked first, since a run may write its last episodes in between.
            are_at_rest = all(_is_at_rest(reader) for reader in readers)
            runs = [reader.read() for reader in readers]
            has_ended = are_at_rest and all(run.planned is not None and not run.unfinished for run in runs)
            state = [(len(run.episodes), run.episodes[-1], run.planned) for run in runs]
            if state != shown:
                show(runs)
                shown = state
            mishaps = 0
        except (LineMoved, Damaged):
            # A resume changes its file in place, which may look like damage for a moment.
            if (mishaps := mishaps + 1) > _MOST_MISHAPS:
                raise
            has_ended = False
            readers = [RunReader(reader.folder, reader.validation) for reader in readers]
        except (NoEpisodes, NoSuchMetric) as error:
            if has_ended:
                raise
            if str(error) != reason:
                waiting(reason := str(error))
        if has_ended:
            return
        time.sleep(max(_SECONDS, _REST * (time.monotonic() - started)))


def _is_at_rest(reader: RunReader) -> bool:
    """A resume that replays failures has all its episodes from the start."""
    return not (reader.folder / SUMMARY).exists() or read_counts(reader.folder).finished
