"""The run folder on disk. Whatever stops a run, the episodes that it wrote stay readable."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn
from zipfile import BadZipFile

import filelock
import msgspec
import numpy as np

from rollgym.core.choices import Trie
from rollgym.core.routing import BySource
from rollgym.data.atomic import atomic_write
from rollgym.errors import InputError, RollgymError
from rollgym.policies.precision import coarsest
from rollgym.rollout.trajectory import Trajectory, decode, encode
from rollgym.rollout.upgrade import FormatOf
from rollgym.runs.episodes import EpisodeFile, EpisodeKey
from rollgym.runs.integrity import Counts, Description, EpisodeDecoder, read_json
from rollgym.runs.json_lines import Damaged, Line, read_json_lines
from rollgym.runs.score_cache import FORMAT
from rollgym.runs.settings.changes import amend, changes, is_code_change, upgraded
from rollgym.runs.settings.description import precision_of
from rollgym.runs.settings.task_set import TaskSet
from rollgym.runs.summary import Summary

log = logging.getLogger(__name__)

SETTINGS = "run.json"
TRAJECTORIES = "trajectories.jsonl"
SUMMARY = "summary.json"
LOCK = ".lock"
CHOICES = "choices.npz"
TASK_DIGESTS = ".tasks.npy"
#: The key in run.json that says why the run cannot go on with its code as it is.
BARRED = "resume_barred"


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SETTINGS}")
    return read_json(path, Description)


def read_counts(folder: Path) -> Counts:
    """What summary.json says. A training record has none, and a run that was killed may have none."""
    path = folder / SUMMARY
    return msgspec.convert(read_json(path, Counts), Counts) if path.exists() else Counts()


def warn_if_unfinished(folder: Path) -> None:
    """Quick episodes end first, so those of an unfinished run are no fair sample."""
    if (planned := planned_episodes(folder, read_settings(folder))) and not read_counts(folder).finished:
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
    path, description = folder / TRAJECTORIES, read_settings(folder)
    # Before the lines, of which a run that is going on only writes more.
    written = read_counts(folder).written
    task_count = description["settings"].get("task_count")
    tasks, count = set(), 0
    for line in _each_once(path, read_json_lines(path, EpisodeDecoder(description, format_of))):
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


def _each_once(path: Path, lines: Iterable[Line[Trajectory]]) -> Iterator[Line[Trajectory]]:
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
    read_settings(folder)
    return (episode for _, _, episode in read_lines(folder, format_of) if episode is not None)


def planned_episodes(folder: Path, description: dict[str, Any]) -> int | None:
    """How many episodes the run is to have. None for a trainer's recording."""
    settings = description.get("settings", {})
    if not (settings.get("n") and settings.get("task_count")):
        return None
    return int(settings["n"] * (settings["task_count"] - read_counts(folder).overlong_prompts.filtered))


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
        if path.exists() and not (path / SETTINGS).exists() and any(map(_is_foreign, path.iterdir())):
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
        description: dict[str, Any],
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
            if self._holds_no_episode():
                (self.path / CHOICES).unlink(missing_ok=True)
                self._replace(SETTINGS, [_pretty(description)])
            elif tasks is not None:
                self._amend(description, tasks, code_changed)
            self.claim(description, tries)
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
            # Until the run ends, so that a kill leaves no summary that says it has.
            self._write_summary(finished=False)

    def bar_resume(self, reason: str) -> None:
        """Refuse a resume until the code has changed, since its remaining episodes may not show the fault."""
        self._replace(SETTINGS, [_pretty(read_settings(self.path) | {BARRED: reason})])

    def claim(self, description: dict[str, Any], tries: Mapping[str, Trie]) -> None:
        """Write the settings, or check them against those that are there."""
        if not (self.path / SETTINGS).exists():
            self._replace(SETTINGS, [_pretty(description)])
        else:
            self._check_settings(description)
        if tries and not (self.path / CHOICES).exists():
            self._write_choices(tries)

    def share(self, description: dict[str, Any], tries: Mapping[str, Trie]) -> None:
        """Join a trainer's recording. Settings that differ from its first are listed beside them."""
        if not (self.path / SETTINGS).exists():
            self.claim(description, tries)
            return
        stored, known = read_settings(self.path), read_choices(self.path)
        # One tokenizer and one table of choices must read every episode.
        self.check_shareable(description["fingerprints"]["tokenizer"])
        if any(not np.array_equal(known[name].table, tries[name].table) for name in known.keys() & tries):
            raise InputError(f"{self.path} was recorded with other choices; record into another folder")
        if tries.keys() - known.keys():
            self._write_choices({**known, **tries})
        others = stored.get("other_settings", [])
        if all(changes(entry, description) for entry in (stored, *others)):
            self._replace(SETTINGS, [_pretty(stored | {"other_settings": [*others, description]})])

    def check_shareable(self, tokenizer: str | None) -> None:
        """Refuse a folder that a trainer cannot record into. `tokenizer` is a fingerprint, if it is known."""
        stored = read_settings(self.path) if (self.path / SETTINGS).exists() else {}
        if stored.get("settings", {}).get("n"):
            raise InputError(f"{self.path} holds a run of `rollgym run`; record into another folder")
        if tokenizer and stored.get("fingerprints", {}).get("tokenizer", tokenizer) != tokenizer:
            raise InputError(f"{self.path} was recorded with another tokenizer; record into another folder")

    def append(self, episode: Trajectory) -> None:
        with self._writing():
            self.episodes.append(episode)

    def finish(self) -> None:
        with self._writing():
            self.episodes.sync()
            self._write_summary(finished=self.summary.finished)

    def stored_episodes(self) -> Iterator[Trajectory]:
        """Unlike `read_episodes`, this takes lost and repeated episodes, which a resume mends."""
        lines = read_json_lines(self.path / TRAJECTORIES, decode)
        return (episode for _, _, episode in lines if episode is not None)

    def _write_choices(self, tries: Mapping[str, Trie]) -> None:
        tables: dict[str, Any] = {name: trie.table for name, trie in tries.items()}
        with atomic_write(self.path / CHOICES, locked=True) as file:
            np.savez(file, **tables)

    def _write_summary(self, *, finished: bool) -> None:
        self._replace(
            SUMMARY, [_pretty({"format": FORMAT} | self.summary.to_dict() | {"finished": finished})]
        )

    def _holds_no_episode(self) -> bool:
        with suppress(Damaged):  # it is reported later, with its cure
            return not any(self.stored_episodes())
        return False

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

    def _amend(self, description: dict[str, Any], tasks: TaskSet, code_changed: bool) -> None:
        """Write the changes that a resume allows into run.json, unless there are others too."""
        stored = upgraded(read_settings(self.path), description)
        if stored["settings"].get("n") and "tasks" not in stored.get("fingerprints", {}):
            raise InputError(f"{self.path / SETTINGS} is damaged: it has no fingerprint of the tasks")
        was, now = (str(one.get("versions", {}).get("rollgym")) for one in (stored, description))
        if was != now:
            log.warning(
                "this run began under rollgym %s, whose rewards may differ from those of %s. "
                "Once it has finished, `rollgym regrade` grades all of its episodes alike.",
                was,
                now,
            )
        known = None
        with suppress(OSError, ValueError, EOFError):
            known = np.load(self.path / TASK_DIGESTS)
        amended, allowed = amend(stored, description, tasks, known, code_changed=code_changed)
        reason = amended.pop(BARRED, None)
        if reason and not any(map(is_code_change, changes(stored, description))):
            raise InputError(str(reason))
        if allowed and not changes(amended, description):
            before = sum(1 for _ in self.stored_episodes())
            history = [*stored.get("history", ()), {"after_episodes": before, "changes": allowed}]
            self._replace(SETTINGS, [_pretty(amended | {"history": history})])
        elif allowed:
            self._refuse(changes(amended, description))

    def _refuse(self, changed: list[str]) -> NoReturn:
        listing = "".join(f"\n  {change}" for change in changed)
        only_code = all(map(is_code_change, changed))
        if only_code:
            listing += "\nIf the change only mends a bug, resume with --code-changed, and then regrade."
        raise InputError(f"{self.path} holds a different run; restore it or use a new folder:{listing}")

    def _check_settings(self, description: dict[str, Any]) -> None:
        stored = read_settings(self.path)
        current = upgraded(stored, description)
        if "origin" in description:  # the files may have moved, or there may be more
            current = current | {"origin": description["origin"]}
        if changed := changes(current, description):
            self._refuse(changed)
        if recorded := precision_of(stored):  # the audit must allow for the noisiest episodes
            current = current | {"precision": coarsest([recorded, precision_of(description)])}
        if current != stored:
            self._replace(SETTINGS, [_pretty(current)])

    def _replace(self, name: str, chunks: Iterable[bytes]) -> None:
        with atomic_write(self.path / name, locked=True) as file:
            file.writelines(chunks)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RollgymError(
                f"cannot write to {self.path}: {error.strerror}. The episodes written so far are safe, "
                "and the same command resumes."
            ) from None


def _is_foreign(path: Path) -> bool:
    # A shell's `> DIR/run.log` makes its file before we start.
    return not path.name.startswith(".") and path.suffix != ".log"


def _pretty(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
