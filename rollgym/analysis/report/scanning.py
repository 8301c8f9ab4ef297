"""Runs a user's function or a `Judge` over every recorded episode, and caches the verdicts in the run."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, contextmanager
from itertools import count, starmap
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rollgym.analysis.report.diagnosis.checks import Episodes, ReportCheck
from rollgym.analysis.report.diagnosis.finding import Finding, flagging
from rollgym.analysis.report.reading import LoadedRun
from rollgym.analysis.report.signs.hacks import as_evidence
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.concurrency.background import block_on
from rollgym.concurrency.cancelling import in_order
from rollgym.core.records import Reward
from rollgym.core.seeds import short_digest
from rollgym.core.task import valid_text
from rollgym.errors import InputError
from rollgym.plugins import anchored, fingerprint, helper_files, import_place, load
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import transcript_of
from rollgym.runs.cache_file import FORMAT, CacheFile, CacheLine
from rollgym.runs.integrity import EpisodeDecoder
from rollgym.scorers.judge import Judge
from rollgym.scorers.verdicts import UNJUDGED

SCANS = "scans"
_AT_ONCE = 32

Progress = Callable[[int, int], None]


class _Outcome(CacheLine):
    #: A digest of the episode's line.
    episode: str
    flagged: bool
    evidence: str = ""
    #: Whether a judge could give no verdict, as for an episode that is too long for it.
    unjudged: bool = False


#: An episode's summary, the digest of its line, and the episode.
_Read = tuple[EpisodeSummary, str, Trajectory]
_Note = Callable[[EpisodeSummary, _Outcome], None]


class Scan:
    """`target` is `file.py:NAME` or `package.module:NAME`."""

    def __init__(self, target: str) -> None:
        place, _, self.name = anchored(target).rpartition(":")
        if not (place and self.name.isidentifier()):
            raise InputError(f"--scan takes file.py:NAME or package.module:NAME, not {target!r}")
        self._test = load(f"{place}:{self.name}", "function or Judge")
        if not isinstance(self._test, Judge):
            _require_function(self._test, target)
        files = [Path(inspect.getfile(import_place(place)))]
        self._identity = {"name": self.name, "code": fingerprint([*files, *helper_files(files)])}
        #: The name under which an episode is flagged.
        self.flag = f"scan {self.name}"
        self._caches: dict[Path, _Cache] = {}

    @property
    def check(self) -> ReportCheck:
        return ReportCheck(f"the {self.flag}", self._findings, self._scanned)

    def cover(self, run: LoadedRun, progress: Progress) -> int:
        """Give a verdict to each episode that has none. Returns how many of those came from the cache."""
        if run.description is None or any(episode.file.parent != run.folder for episode in run.episodes):
            raise InputError(
                "--scan needs a run folder or a training record; verl's dumps hold no `Trajectory`"
            )
        waiting = [episode for episode in run.episodes if self.flag not in episode.signs]
        if not waiting:
            return 0
        decode = EpisodeDecoder(run.description)
        episodes = ((summary, *_read(summary, decode)) for summary in waiting)
        done = count(1)

        def note(summary: EpisodeSummary, outcome: _Outcome) -> None:
            self._note(summary, outcome)
            progress(next(done), len(waiting))

        if isinstance(self._test, Judge) or _is_async(self._test):
            return len(waiting) - block_on(self._scan_at_once(run.folder, episodes, note))
        return len(waiting) - self._scan_in_turn(run.folder, episodes, note)

    def _scan_in_turn(self, folder: Path, episodes: Iterable[_Read], note: _Note) -> int:
        """A plain function need not be safe for threads. Returns how many episodes it was called on."""
        cache, calls = self._cache_of(folder, self._identity), 0
        for summary, key, episode in episodes:
            if key not in cache.known:
                calls += 1
                with _naming(summary):
                    cache.add(self._outcome(key, self._test(episode)))
            note(summary, cache.known[key])
        return calls

    async def _scan_at_once(self, folder: Path, episodes: Iterable[_Read], note: _Note) -> int:
        async def scan(summary: EpisodeSummary, key: str, episode: Trajectory) -> bool:
            if is_new := key not in cache.known:
                with _naming(summary):
                    cache.add(self._outcome(key, await self._ask(episode)))
            note(summary, cache.known[key])
            return is_new

        async with AsyncExitStack() as stack:
            identity: dict[str, Any] = self._identity
            if isinstance(self._test, Judge):
                # By its model and rubric, so that an edit elsewhere in its file costs nothing.
                identity = (await stack.enter_async_context(self._test)).identity
            cache = self._cache_of(folder, identity)
            async with aclosing(in_order(starmap(scan, episodes), _AT_ONCE)) as calls:
                return sum([was_called async for was_called in calls])

    async def _ask(self, episode: Trajectory) -> object:
        if not isinstance(self._test, Judge):
            return await self._test(episode)
        # Unlike a scorer, a scan reads the thoughts too, since that is where a model says what it is up to.
        turns = transcript_of(replace(episode, question=episode.question or "")).turns
        return bool(turns) and await self._test.grade(
            turns, question=episode.question, reference=episode.gold
        )

    def _outcome(self, key: str, result: object) -> _Outcome:
        if inspect.isawaitable(result) or isinstance(result, Iterator):
            raise InputError(
                f"the {self.flag} returned {result!r:.60}, which is always true; return True or False"
            )
        if isinstance(result, Reward):
            reasons = re.sub(r"(?m)^\W*VERDICT\b.*", "", " ".join(result.notes.values()))
            return _Outcome(
                FORMAT, key, result.value > 0, as_evidence(reasons), bool(result.metrics.get(UNJUDGED))
            )
        said = result[0] if isinstance(result, re.Match) else result
        return _Outcome(
            FORMAT, key, bool(result), as_evidence(valid_text(said)) if isinstance(said, str) else ""
        )

    def _note(self, episode: EpisodeSummary, outcome: _Outcome) -> None:
        episode.signs[self.flag] = outcome.evidence if outcome.flagged else None
        if outcome.unjudged:
            episode.signs[self._unjudged_flag] = outcome.evidence

    @property
    def _unjudged_flag(self) -> str:
        return f"{self.flag} unjudged"

    def _cache_of(self, folder: Path, identity: dict[str, Any]) -> "_Cache":
        path = folder / SCANS / f"{short_digest(json.dumps(identity, sort_keys=True).encode(), 24)}.jsonl"
        if path not in self._caches:
            self._caches[path] = _Cache(path)
        return self._caches[path]

    def _scanned(self, episodes: Episodes) -> Episodes:
        return [episode for episode in episodes if self.flag in episode.signs]

    def _findings(self, episodes: Episodes) -> Iterator[Finding]:
        titles = {
            self.flag: f"The {self.flag} flags episodes",
            self._unjudged_flag: f"The judge {self.name} gave no verdict on some episodes",
        }
        for flag, title in titles.items():
            found = [(e, evidence) for e in episodes if (evidence := e.signs.get(flag)) is not None]
            if found:
                among = f"{len(episodes):,} episodes ({len(found) / len(episodes):.1%})"
                yield flagging("scan" if flag == self.flag else "unjudged", title, flag, found, among)


def load_scans(targets: Sequence[str]) -> list[Scan]:
    scans = list(map(Scan, targets))
    names = [scan.name for scan in scans]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two scans are named {repeated}; rename one")
    return scans


def _require_function(test: object, target: str) -> None:
    try:
        if inspect.isclass(test) or not callable(test):
            raise TypeError
        inspect.signature(test).bind(None)
    except TypeError:
        raise InputError(f"{target} is neither a function of one `Trajectory` nor a `Judge(...)`") from None


def _is_async(test: object) -> bool:
    return inspect.iscoroutinefunction(test) or inspect.iscoroutinefunction(type(test).__call__)


def _read(summary: EpisodeSummary, decode: EpisodeDecoder) -> tuple[str, Trajectory]:
    """A digest of the episode's line, and the episode."""
    digests = []

    def parse(line: bytes) -> Trajectory:
        digests.append(short_digest(line, 24))
        return decode(line)

    episode = summary.trajectory(parse)
    return digests[0], episode


@contextmanager
def _naming(episode: EpisodeSummary) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed = ", which failed and so has no reward" if episode.reward is None else ""
        error.add_note(f"The scan stopped at {episode.label}{failed}. Its verdicts so far are kept.")
        raise


class _Cache:
    def __init__(self, path: Path) -> None:
        self._file = CacheFile(path, "verdicts")
        self.known = {line.episode: line for line in self._file.read(_Outcome)}

    def add(self, outcome: _Outcome) -> None:
        self.known[outcome.episode] = outcome
        self._file.append(outcome)
