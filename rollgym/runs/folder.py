"""The run folder on disk. Whatever stops a run, the episodes that it wrote stay readable."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import filelock
import msgspec
import numpy as np
from msgspec.structs import replace

from rollgym.core.choices import Trie
from rollgym.core.routing import BySource
from rollgym.data.hub import Commits
from rollgym.data.paths import atomic_write
from rollgym.errors import InputError, RollgymError
from rollgym.policies.precision import coarsest, precision_named
from rollgym.rollout.group_shaping import is_group_shaped
from rollgym.rollout.trajectory import Trajectory, decode, encode
from rollgym.rollout.upgrade import FormatOf
from rollgym.runs.changes import amended, changes
from rollgym.runs.description import RUN_FILE, Description, TaskSet, read_description, read_json, write_json
from rollgym.runs.episodes import EpisodeFile, EpisodeKey
from rollgym.runs.integrity import Counts, EpisodeDecoder
from rollgym.runs.json_lines import Damaged, Line, read_json_lines
from rollgym.runs.summary import Summary
from rollgym.runs.summary_file import SummaryFile

log = logging.getLogger(__name__)

TRAJECTORIES = "trajectories.jsonl"
SUMMARY = "summary.json"
LOCK = ".lock"
CHOICES = "choices.npz"
TASK_DIGESTS = ".tasks.npy"


def read_counts(folder: Path) -> Counts:
    """What summary.json says. A training record has none, and a run that was killed may have none."""
    path = folder / SUMMARY
    return read_json(path, partial(msgspec.convert, type=Counts)) if path.exists() else Counts()


def warn_if_unfinished(folder: Path) -> None:
    """Quick episodes end first, so those of an unfinished run are no fair sample."""
    if (planned := planned_episodes(folder, read_description(folder))) and not read_counts(folder).finished:
        played = sum(1 for _ in read_episodes(folder))
        if played < planned:
            log.warning("%s is unfinished: it has %d of %d episodes", folder, played, planned)


def read_choices(folder: Path) -> dict[str, Trie]:
    """The token ids that constrained turns could choose from."""
    if not (folder / CHOICES).exists():
        return {}
    try:
        with np.load(folder / CHOICES) as tables:
            return {name: Trie(table) for name, table in tables.items()}
    except (ValueError, TypeError, IndexError, EOFError, BadZipFile) as error:
        raise InputError(f"{folder / CHOICES} is damaged: {error}") from None


def read_lines(folder: Path, format_of: FormatOf | None = None) -> Iterator[Line[Trajectory]]:
    """Each episode once, with its place in the file. The record is None for a torn last line.

    Raises `Damaged` at a line that is wrong or repeated, and at the end if episodes have been lost.
    """
    path, description = folder / TRAJECTORIES, read_description(folder)
    # Before the lines, of which a run that is going on only writes more.
    counts = read_counts(folder)
    written = counts.written
    task_count = description.known.task_count
    tasks, count = set(), 0
    for line in _each_once(
        path, read_json_lines(path, EpisodeDecoder(description, format_of)), counts.finished
    ):
        if line.value is not None:
            count += 1
            if task_count is not None:
                tasks.add(line.value.key[:2])
                if len(tasks) > task_count:
                    raise Damaged(f"{path} holds more tasks than the {task_count} of its run")
        yield line
    if count < written:
        raise Damaged(
            f"{path} holds {count} of the {written} episodes that {SUMMARY} counts. Copy it again, or resume "
            f"the run to play the rest. To read it as an unfinished run, delete {SUMMARY}."
        )


def _each_once(path: Path, lines: Iterable[Line[Trajectory]], finished: bool) -> Iterator[Line[Trajectory]]:
    """Leave out a failure whose replay follows it, as after a kill. Refuse any other repeat."""
    replayed = cache(partial(_replayed_offsets, path))
    graded: dict[object, int] = {}
    failed: set[EpisodeKey] = set()
    for line in lines:
        number, offset, episode = line
        if episode is None or (episode.split and episode.reward is None):
            yield line
            continue
        # Training comes back to its tasks, so there a repeat is one that agrees to the microsecond.
        identity = hash(encode(episode)) if episode.split else episode.key
        if identity in graded:
            if not (finished or episode.split) and is_group_shaped(episode):
                continue  # a resume is shaping its group again
            raise Damaged(
                f"{path}, line {number}: {episode.label}: the episode is stored twice, "
                f"first on line {graded[identity]}. Delete one of the two lines."
            )
        if identity in failed:  # it was replayed while we read
            continue
        if episode.reward is not None:
            graded[identity] = number
        elif offset in replayed():
            continue
        else:
            failed.add(episode.key)
        yield line


class _Key(msgspec.Struct, frozen=True):
    source: str
    task_id: str
    sample: int


def _replayed_offsets(path: Path) -> set[int]:
    """Where the lines start whose episode has a later line too."""
    lines = list(read_json_lines(path, msgspec.json.Decoder(_Key).decode, torn_anywhere=True))
    last = {key: offset for _, offset, key in lines}
    return {offset for _, offset, key in lines if offset != last[key]}


def read_episodes(folder: Path, format_of: FormatOf | None = None) -> Iterator[Trajectory]:
    """The episodes that are whole. A folder that holds no run is refused at once."""
    read_description(folder)
    return (episode for _, _, episode in read_lines(folder, format_of) if episode is not None)


def planned_episodes(folder: Path, description: Description) -> int | None:
    """How many episodes the run is to have. None for a trainer's recording."""
    known = description.known
    if not (known.n and known.task_count):
        return None
    return known.n * (known.task_count - read_counts(folder).overlong_prompts.filtered)


class RunFolder:
    """A run folder, open for writing by this process alone."""

    def __init__(self, path: Path, *, wait: float = 0) -> None:
        self.path, self._wait = path, wait
        self.summary = Summary()
        self._stack = ExitStack()

    def __enter__(self) -> "RunFolder":
        path = self.path
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file, not a folder")
        if path.exists() and not (path / RUN_FILE).exists() and any(map(_is_foreign, path.iterdir())):
            raise InputError(f"{path} is neither empty nor a run folder; choose another")
        try:
            path.mkdir(parents=True, exist_ok=True)
            # The system drops the lock when its holder dies, so none is ever stale.
            self._stack.enter_context(filelock.FileLock(path / LOCK, timeout=self._wait))
        except filelock.Timeout:
            raise InputError(f"another process is writing {path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def begin(
        self,
        description: Description,
        tries: Mapping[str, Trie],
        tasks: TaskSet | None = None,
        *,
        code_changed: bool = False,
        group_sizes: BySource[int] | None = None,
    ) -> None:
        """Start the run, or take it up again if it is the same one or has only grown.

        With `code_changed`, the user's code may differ too. `group_sizes` is as for `EpisodeFile`.
        """
        with self._writing():
            if self.holds_no_episode():
                (self.path / CHOICES).unlink(missing_ok=True)
                self._write_description(description)
            else:
                description = self._take_up(description, tasks, code_changed)
            self.description = description
            if tries and not (self.path / CHOICES).exists():
                self._write_choices(tries)
            if tasks is not None:
                with suppress(OSError), atomic_write(self.path / TASK_DIGESTS, locked=True) as file:
                    np.save(file, tasks.digests)
            self.episodes = EpisodeFile(
                self.path / TRAJECTORIES, EpisodeDecoder(description), self.summary, group_sizes
            )
            self._stack.callback(self.episodes.close)
            if tasks is not None:
                self._refuse_other_tasks(tasks)
            with suppress(InputError):  # a damaged summary is written anew
                self.summary.planned = planned_episodes(self.path, description)
                self.summary.wall_seconds = read_counts(self.path).wall_seconds
            if not self.summary.episodes:
                self.summary.wall_seconds = 0.0
            self._summary_file = SummaryFile(self.path / SUMMARY, self.summary, self.episodes.sync)
            self._stack.callback(self._summary_file.close)

    def bar_resume(self, reason: str) -> None:
        """Refuse a resume until the code has changed, since its remaining episodes may not show the fault."""
        self._write_description(replace(self.description, resume_barred=reason))

    def share(self, description: Description, tries: Mapping[str, Trie]) -> None:
        """Join a trainer's recording. Settings that differ from its first are listed beside them."""
        if not (self.path / RUN_FILE).exists():
            self._write_description(description)
        stored, known = read_description(self.path), read_choices(self.path)
        # One tokenizer and one table of choices must read every episode.
        self.check_shareable(description.fingerprints["tokenizer"])
        if any(not np.array_equal(known[name].table, tries[name].table) for name in known.keys() & tries):
            raise InputError(f"{self.path} was recorded with other choices; record into another folder")
        if tries.keys() - known.keys():
            self._write_choices({**known, **tries})
        if all(changes(entry, description) for entry in (stored, *stored.other_settings)):
            self._write_description(replace(stored, other_settings=[*stored.other_settings, description]))

    def check_shareable(self, tokenizer: str | None) -> None:
        """Refuse a folder that a trainer cannot record into. `tokenizer` is a fingerprint, if it is known."""
        if not (self.path / RUN_FILE).exists():
            return
        stored = read_description(self.path)
        if stored.known.n:
            raise InputError(f"{self.path} holds a run of `rollgym run`; record into another folder")
        if tokenizer and stored.fingerprints.get("tokenizer", tokenizer) != tokenizer:
            raise InputError(f"{self.path} was recorded with another tokenizer; record into another folder")

    def append(self, episode: Trajectory) -> None:
        with self._writing(), self._summary_file.changing():
            self.episodes.append(episode)

    def finish(self) -> None:
        with self._writing():
            self._summary_file.finish()

    def stored_episodes(self) -> Iterator[Trajectory]:
        """Read every whole line.

        Unlike `read_episodes`, this takes lost and repeated episodes, which a resume mends.
        """
        lines = read_json_lines(self.path / TRAJECTORIES, decode)
        return (episode for _, _, episode in lines if episode is not None)

    def _write_choices(self, tries: Mapping[str, Trie]) -> None:
        tables: dict[str, Any] = {name: trie.table for name, trie in tries.items()}
        with atomic_write(self.path / CHOICES, locked=True) as file:
            np.savez(file, **tables)

    def holds_no_episode(self) -> bool:
        with suppress(Damaged):  # it is reported later, with its cure
            return not any(self.stored_episodes())
        return False

    def task_commits(self) -> Commits:
        """The Hub's commits that a resume must read its tasks at. The folder need not be open."""
        if not (self.path / RUN_FILE).is_file() or self.holds_no_episode():
            return {}
        return read_description(self.path).origin.task_commits

    def _refuse_other_tasks(self, tasks: TaskSet) -> None:
        others = {key[:2] for key in (*self.episodes.graded, *self.episodes.failed)}
        if others:
            others.difference_update(task.key for task in tasks.tasks)
        if others:
            source, task_id = min(others)
            raise InputError(
                f"{self.path / TRAJECTORIES} holds task {task_id} of the source {source!r}, "
                "which is none of the run's. Delete its lines."
            )

    def _take_up(self, wanted: Description, tasks: TaskSet | None, code_changed: bool) -> Description:
        """The stored description with the changes that a resume allows. Any other change is refused."""
        stored = current = read_description(self.path)
        if tasks is not None:
            if "tasks" not in stored.fingerprints:
                raise InputError(f"{self.path / RUN_FILE} is damaged: it has no fingerprint of the tasks")
            known = None
            with suppress(OSError, ValueError, EOFError):
                known = np.load(self.path / TASK_DIGESTS)
            current = amended(stored, wanted, tasks, known, code_changed=code_changed)
        if stored.resume_barred and not any(change.is_code for change in changes(stored, wanted)):
            raise InputError(stored.resume_barred)
        if refused := changes(current, wanted):
            listing = "".join(f"\n  {change.text}" for change in refused)
            if all(change.is_code for change in refused):
                listing += "\nIf the change only mends a bug, resume with --code-changed, and then regrade."
            raise InputError(f"{self.path} holds a different run; restore it or use a new folder:{listing}")

        allowed = [change.text for change in changes(stored, current)] + _tell_of_changes(stored, wanted)
        current = replace(current, origin=wanted.origin, keys=wanted.keys, resume_barred=None)
        if allowed:
            entry = {"after_episodes": sum(1 for _ in self.stored_episodes()), "changes": allowed}
            current.history = [*stored.history, entry]
        if stored.versions.get("rollgym") != wanted.versions.get("rollgym"):
            # What the run could not record when it began is taken to be as it is now.
            current.fingerprints = wanted.fingerprints | current.fingerprints
        if recorded := precision_named(stored.precision):  # the audit must allow for the noisiest episodes
            current.precision = coarsest([recorded, wanted.precision])
        if current != stored:
            self._write_description(current)
        return current

    def _write_description(self, description: Description) -> None:
        write_json(self.path / RUN_FILE, description.to_json())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RollgymError(
                f"cannot write to {self.path}: {error.strerror}. The episodes written so far are safe, "
                "and the same command resumes."
            ) from None


def _tell_of_changes(stored: Description, wanted: Description) -> list[str]:
    """Warn of what a resume goes on under, although it may matter. Returns the entries for its history."""
    was, now = stored.versions.get("rollgym"), wanted.versions.get("rollgym")
    if was != now:
        log.warning(
            "this run began under rollgym %s, whose rewards may differ from those of %s. "
            "Once it has finished, `rollgym regrade` grades all of its episodes alike.",
            was,
            now,
        )
    rotated = [name for name, digest in wanted.keys.items() if stored.keys.get(name, digest) != digest]
    for name in rotated:
        log.warning(
            "the hidden value of `%s` has changed. It is taken for a new key, so the run goes on.", name
        )
    return [f"the hidden value of {name} changed" for name in rotated]


def _is_foreign(path: Path) -> bool:
    # A shell's `> DIR/run.log` makes its file before we start.
    return not path.name.startswith(".") and path.suffix != ".log"
