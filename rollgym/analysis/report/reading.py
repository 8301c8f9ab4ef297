"""Reads a run folder or verl's dumps, and later only what they have gained."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rollgym.analysis.report.dumps import dump_files, read_dump
from rollgym.analysis.report.summaries import EpisodeSummary, summary_of
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.description import RUN_FILE, Description, read_description
from rollgym.runs.episodes import EpisodeKey
from rollgym.runs.folder import TRAJECTORIES, planned_episodes, read_lines
from rollgym.runs.integrity import EpisodeDecoder
from rollgym.runs.json_lines import Damaged, Line, read_json_lines
from rollgym.runs.spending import spending_of
from rollgym.runs.timing import Timing


class LoadedRun(NamedTuple):
    name: str
    folder: Path
    #: None for verl's dumps.
    description: Description | None
    episodes: list[EpisodeSummary]
    timing: Timing
    #: That of the records which time only the model and the tools.
    older_timing: Timing
    #: How many episodes the run is to have. None for a trainer's, which has no plan.
    planned: int | None = None

    @property
    def is_shaped(self) -> bool:
        """Whether a scorer or a shape had a part in any reward."""
        return any(episode.env_reward is not None for episode in self.episodes)

    @property
    def unfinished(self) -> str | None:
        """A warning, if some of the planned episodes have not been played."""
        if self.planned is None or len(self.episodes) >= self.planned:
            return None
        return (
            f"{self.name} is unfinished: it has {len(self.episodes):,} of {self.planned:,} episodes. "
            "Quick episodes end first, so its figures may be biased."
        )


class NoEpisodes(InputError):
    """A run has none so far."""


class RunReader:
    """Reads a run folder, or a folder of verl's training dumps, as often as it is asked to.

    `validation` lists folders of verl's validation dumps, to go with them.
    """

    def __init__(self, folder: Path, validation: Sequence[Path] = ()) -> None:
        self.folder, self.validation = folder, validation
        self._recorded = _Recorded(folder)
        #: Each dump's size and time of change, and its episodes.
        self._dumps: dict[Path, tuple[tuple[int, int], list[EpisodeSummary]]] = {}

    def read(self) -> LoadedRun:
        """The run as it is now. An episode that was read before is the same object as then."""
        folder, description = self.folder, None
        if (folder / RUN_FILE).exists() or not dump_files(folder):
            description = read_description(folder)
            if not self._recorded.read_on(description):
                self._recorded = _Recorded(folder)
                self._recorded.read_on(description)
            episodes = list(self._recorded.episodes)
        else:
            episodes = list(self._dumped(folder, "train"))
        episodes += (episode for other in self.validation for episode in self._dumped(other, "validation"))
        if not episodes:
            raise NoEpisodes(f"{folder} holds no episodes")
        planned = planned_episodes(folder, description) if description else None
        timings = self._recorded.timing, self._recorded.older_timing
        return LoadedRun(str(folder), folder, description, episodes, *timings, planned)

    def _dumped(self, folder: Path, split: str) -> Iterator[EpisodeSummary]:
        if not (paths := dump_files(folder)):
            raise InputError(f"{folder} has no files named for steps, as verl's dumps are")
        for path in paths:
            status = path.stat()
            state = status.st_size, status.st_mtime_ns
            if path not in self._dumps or self._dumps[path][0] != state:
                self._dumps[path] = state, list(read_dump(path, split))
            yield from self._dumps[path][1]


class _Recorded:
    """The episodes of a trajectories.jsonl, as far as it has been read."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / TRAJECTORIES
        self.episodes: list[EpisodeSummary] = []
        #: The episodes' seconds, which take less memory here than in their summaries.
        self.timing, self.older_timing = Timing(), Timing()
        self._keys: set[EpisodeKey] = set()
        self._last_line = b""

    def read_on(self, description: Description) -> bool:
        """Read the new lines. False if earlier ones have changed, as when a resume replays a failure."""
        if not self.episodes:
            return self._add(read_lines(self._path.parent))
        last = self.episodes[-1]
        if last.read_line() != self._last_line:
            return False
        try:
            lines = read_json_lines(self._path, EpisodeDecoder(description), start=last.offset)
            return self._add(islice(lines, 1, None))
        except Damaged:
            return False  # a reading from the start says where

    def _add(self, lines: Iterable[Line[Trajectory]]) -> bool:
        for _, offset, episode in lines:
            if episode is None:
                continue
            if not episode.split:  # training comes back to its tasks
                if episode.key in self._keys:
                    return False
                self._keys.add(episode.key)
            spending = spending_of(episode)
            self.timing.add(spending)
            if not spending.is_timed:
                self.older_timing.add(spending._replace(is_timed=True))
            self.episodes.append(summary_of(episode, spending, self._path, offset))
        if self.episodes:
            self._last_line = self.episodes[-1].read_line()
        return True
