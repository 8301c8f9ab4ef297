"""Makes a report again whenever its runs have gained episodes."""

import time
from collections.abc import Callable, Iterator, Sequence

from rollgym.analysis.report.contents import NoSuchMetric, Report
from rollgym.analysis.report.reading import LoadedRun, NoEpisodes, RunReader

_SECONDS = 1.0
#: The wait is at least this many times what a report took, so that a large run's watcher leaves a core free.
_REST = 3


def follow(
    readers: Sequence[RunReader],
    report_on: Callable[[list[LoadedRun]], Report],
    waiting: Callable[[str], None],
) -> Iterator[Report]:
    """Ends when every run has all its episodes, which a training run never has.

    `waiting` is told why there is no report so far, each time that the reason changes.
    """
    seen: object = None
    reason = ""
    while True:
        started, is_whole = time.monotonic(), False
        try:
            runs = [reader.read() for reader in readers]
            is_whole = all(run.planned is not None and not run.unfinished for run in runs)
            # The last episode is another object once the file has been read again.
            state = [(len(run.episodes), id(run.episodes[-1]), run.planned) for run in runs]
            if state != seen:
                seen = state
                yield report_on(runs)
        except (NoEpisodes, NoSuchMetric) as error:
            if is_whole:
                raise
            if reason != (reason := str(error)):
                waiting(reason)
        if is_whole:
            return
        time.sleep(max(_SECONDS, _REST * (time.monotonic() - started)))
