"""trajectories.jsonl, open for writing: each episode stands in it once, and a replay replaces a failure."""

import logging
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from rollgym.core.routing import BySource
from rollgym.core.task import Task
from rollgym.data.paths import atomic_write
from rollgym.errors import InputError
from rollgym.rollout.group_shaping import is_group_shaped
from rollgym.rollout.trajectory import Trajectory, encode
from rollgym.runs.integrity import EpisodeDecoder
from rollgym.runs.json_lines import Damaged, mend_last_line, read_json_lines
from rollgym.runs.summary import Summary

log = logging.getLogger(__name__)
EpisodeKey = tuple[str, str, int]


class EpisodeFile:
    """A run's episodes, open for adding to.

    A line is removed by writing spaces over it and its newline, which makes them the next line's indent.

    That needs no room on the disk, and leaves valid JSON lines.
    `group_sizes` gives the size of each source's distinct groups, which are kept only if they are whole.
    """

    def __init__(
        self, path: Path, decode: EpisodeDecoder, summary: Summary, group_sizes: BySource[int] | None = None
    ) -> None:
        self._path, self._decode, self._summary, self._group_sizes = path, decode, summary, group_sizes
        #: Where each episode lies that had a reward before this run, or that a group shape may change.
        self.graded: dict[EpisodeKey, int] = {}
        #: Where each episode that failed before this run lies. It stays there until it is played again.
        self.failed: dict[EpisodeKey, int] = {}
        self._has_gaps = False
        #: The models that a server's replies have named.
        self._models: set[str] = set()
        self._recover()
        self._model_before = next(iter(self._models)) if len(self._models) == 1 else None
        self._file = path.open("ab", buffering=0)

    def append(self, episode: Trajectory) -> None:
        self._check_model(episode)
        line, offset = memoryview(encode(episode) + b"\n"), self._file.tell()
        while line:
            line = line[self._file.write(line) :]
        if episode.key in self.failed:
            self._summary.forget(self._read(self.failed[episode.key]))
            self._erase(self.failed.pop(episode.key))
        if episode.key in self.graded:
            self._summary.forget(self._read(self.graded[episode.key]))
            self._erase(self.graded.pop(episode.key))
        if is_group_shaped(episode):
            self.graded[episode.key] = offset
        self._summary.add(episode)

    def graded_of(self, task: Task, n: int) -> list[Trajectory]:
        """The stored part of a task's group. `append` replaces each, once it has been shaped again."""
        keys = ((*task.key, sample) for sample in range(n))
        return [self._read(self.graded[key]) for key in keys if key in self.graded]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        # Closing the gaps is only for looks, so it is left where the disk has little room.
        with suppress(OSError):
            if self._has_gaps and shutil.disk_usage(self._path).free > 2 * self._path.stat().st_size:
                with self._path.open("rb") as lines, atomic_write(self._path, locked=True) as tidy:
                    tidy.writelines(line.lstrip(b" ") for line in lines)

    def _check_model(self, episode: Trajectory) -> None:
        """A resume must begin with the run's model. Within a run, a router may choose among several."""
        if named := _models_of(episode):
            if self._model_before not in (None, *named):
                raise InputError(
                    f"{self._path.parent} was played by the model {self._model_before}, and the server now "
                    f"reports {min(named)}. Name the earlier one with --model, or use a new folder."
                )
            if self._models and not named <= self._models:
                log.warning(
                    "the server has reported several models: %s", ", ".join(sorted(named | self._models))
                )
            self._model_before, self._models = None, self._models | named

    def _recover(self) -> None:
        """Note what is there. After a kill, a failure may still stand before its replay."""
        surplus = []
        try:
            broken = self._broken_groups()
            for _, offset, episode in read_json_lines(self._path, self._decode):
                if episode is None:
                    continue
                if episode.key in self.graded or episode.key[:2] in broken:
                    surplus.append(offset)
                    continue
                if episode.key in self.failed:
                    self._summary.forget(self._read(self.failed[episode.key]))
                    surplus.append(self.failed.pop(episode.key))
                if episode.reward is None:
                    self.failed[episode.key] = offset
                else:
                    self.graded[episode.key] = offset
                self._summary.add(episode)
                self._models |= _models_of(episode)
        except Damaged as error:
            raise InputError(f"{error}. Delete that line to have its episode played again.") from None
        for offset in surplus:
            self._erase(offset)
        with self._path.open("a+b") as file:
            mend_last_line(file, self._decode)

    def _broken_groups(self) -> set[tuple[str, str]]:
        """The tasks whose distinct group has neither all its members graded nor all of them failed.

        The rest of such a group would follow another thought, so all of it must be played again.
        """
        if self._group_sizes is None or not any(self._group_sizes.values):
            return set()
        is_graded: defaultdict[tuple[str, str], dict[int, bool]] = defaultdict(dict)
        for _, _, episode in read_json_lines(self._path, self._decode):
            if episode is not None and self._group_sizes.pick(episode.source):
                is_graded[episode.key[:2]][episode.sample] = episode.reward is not None
        broken = {
            (source, task)
            for (source, task), members in is_graded.items()
            if len(members) < self._group_sizes.pick(source) or len(set(members.values())) > 1
        }
        if broken:
            log.warning("%d groups were left unfinished, and are played again from their start", len(broken))
        return broken

    def _read(self, offset: int) -> Trajectory:
        with self._path.open("rb") as file:
            file.seek(offset)
            return self._decode(file.readline())

    def _erase(self, offset: int) -> None:
        with self._path.open("r+b") as file:
            file.seek(offset)
            length = len(file.readline())
            file.seek(offset)
            file.write(b" " * length)
        self._has_gaps = True


def _models_of(episode: Trajectory) -> set[str]:
    return {segment.model for segment in episode.all_segments if segment.origin == "policy" and segment.model}
