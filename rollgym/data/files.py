"""Tasks from files or from rows in memory, read lazily and as often as needed."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollgym.core.seeds import draw
from rollgym.core.task import FOLDER, GeneratedTask, Task
from rollgym.data.columns import (
    ANSWER,
    SOURCE,
    golds_in,
    has_answer,
    pick,
    plain,
    scope,
    to_name,
    with_source,
)
from rollgym.data.columns.answers import outranked_by
from rollgym.data.columns.choices import index_of
from rollgym.data.columns.names import has_column, renamed
from rollgym.data.decimal_marks import read_task_rows
from rollgym.data.hub import Commits, FoundFiles, HubAddress, find_files, hub_address
from rollgym.data.paths import TASK_FILE, expand, is_shard, stem
from rollgym.data.rows import Columns, Row, read_rows
from rollgym.data.survey import Survey
from rollgym.errors import InputError

log = logging.getLogger(__name__)
Fields = Mapping[str, Any]
#: Files, folders or globs, on disk or at `hf://datasets/OWNER/NAME/PATH`; or dicts or tasks, in a list, a
#: generator, a `datasets.Dataset` or a DataFrame.
Source = str | PathLike[str] | Iterable[Any]
#: The source of a row that is in no file, and names none.
_IN_MEMORY = "rows"
#: How far past a limit an iterator is read, to see where its indexes start.
_LOOK_AHEAD = 1000


class Response(NamedTuple):
    location: str
    task_id: str | None
    source: str | None
    written: str | list[str]


def read_responses(path: Path) -> Iterator[Response]:
    """Read a file of written responses, for `rollgym score` and the `script:` policy."""
    for row in read_rows(path):
        # An empty response is a response, so it must not be taken for a missing one.
        present = {key: [value] for key, value in row.fields.items()}
        [written] = pick(present, ("response",), [None])
        turns = written if isinstance(written, list) else [written]
        if not all(isinstance(turn, str) for turn in turns):
            raise InputError(
                f"{row.location}: `response` must be text or a list of texts, not {written!r:.60}"
            )
        names = (pick(row.fields, ("task_id",)), pick(row.fields, SOURCE))
        task_id, source = (None if name is None else to_name(name) for name in names)
        yield Response(row.location, task_id, source, written)


class TaskFiles:
    """Each pass reads the tasks anew, so memory holds only their keys.

    `route` is given where the source decides how a row is read, and refuses a source that it does not know.
    Every row then names its source before it is split or parsed.
    """

    def __init__(
        self,
        source: Source,
        parse: Callable[[Fields, int], Task],
        split: Callable[[Fields], Iterable[Fields]] = lambda fields: (fields,),
        *,
        route: Callable[[str], object] | None = None,
        columns: Columns | None = None,
        limit: int | None = None,
        subset: int | None = None,
        seed: int = 0,
        skip_blank_answers: bool = False,
    ) -> None:
        for name, count in (("limit", limit), ("subset", subset)):
            if count is not None and count < 1:
                raise InputError(f"{name} must be at least 1, not {count}")
        if isinstance(source, Mapping):
            raise InputError(
                f"tasks are rows, not a mapping of {', '.join(map(str, source))[:80]}; pick one part"
            )
        self._parse = parse
        self._split = split
        self._route = route
        self.columns = columns or {}
        self._outranked = outranked_by(self.columns)
        self._limit = limit
        self._subset = subset
        self._seed = seed
        self.skip_blank_answers = skip_blank_answers
        #: The place of each skipped row, by its file and its number there.
        self._skipped: dict[tuple[Path | None, int], str] = {}
        self._reported = 0

        items: Any = source
        if isinstance(source, str | PathLike):
            items = [source]
        elif hasattr(source, "iloc"):
            items = items.to_dict("records")
        elif isinstance(source, Iterator):
            items = self._kept(source)
        are_paths = isinstance(next(iter(items), None), str | PathLike)
        #: The files on disk, and the addresses on the Hub. Those are read only once the tasks are.
        self.places = [place for given in items for place in _places(given)] if are_paths else []
        self._items = () if are_paths else items
        self._pinned: Commits = {}

    def at_commits(self, commits: Commits) -> "TaskFiles":
        """These tasks as they were at a run's `commits`, wherever the Hub's branches have moved since."""
        branches = {place.branch for place in self.places if isinstance(place, HubAddress)}
        if branches.isdisjoint(commits):
            return self
        for branch in sorted(branches.intersection(commits)):
            log.info("reading %s at the run's commit, %s", branch, commits[branch])
        pinned = copy.copy(self)
        for cached in ("_found", "_survey", "_drawn"):
            vars(pinned).pop(cached, None)
        pinned._pinned, pinned._skipped = commits, {}  # noqa: SLF001
        return pinned

    @property
    def paths(self) -> list[Path]:
        """The files. Those from the Hub are in its cache."""
        return self._found.paths

    @property
    def commits(self) -> Commits:
        """The commit that each of the Hub's branches is read at."""
        return self._found.commits

    def source_of_file(self, path: Path) -> str:
        """The source of those of its rows that name none."""
        return self._found.sources.get(path) or _source_of_file(path)

    @cached_property
    def _found(self) -> FoundFiles:
        return find_files(self.places, self._pinned)

    @cached_property
    def _survey(self) -> Survey:
        wholes = dict.fromkeys(map(_whole_of, self.paths)) or [None]
        return Survey({whole: partial(self._rows_of_whole, whole) for whole in wholes})

    def __iter__(self) -> Iterator[Task]:
        tasks = self._all()
        if self._subset:
            tasks = (task for task in tasks if task.key in self._drawn)
        try:
            yield from islice(tasks, self._limit)
        except GeneratorExit:  # the caller has all the tasks that it wants
            self._report_skipped()
            raise
        self._report_skipped()

    @property
    def skipped(self) -> int:
        """How many of the rows read so far were skipped for a blank answer."""
        return len(self._skipped)

    def was_skipped(self, path: Path, number: int) -> bool:
        """For a file's 0-based row, once the tasks have been read."""
        return (path, number) in self._skipped

    def rows(self, path: Path) -> Iterator[Row]:
        """One for each task, once the tasks have been read. Each is read the same without the others."""
        for number, row in enumerate(self._rows(path)):
            if not self.was_skipped(path, number):
                stated = self._survey.around(row.fields, [_whole_of(path)]).stated_base()
                yield row._replace(fields=row.fields | stated)

    @cached_property
    def _drawn(self) -> set[tuple[str, str]]:
        return set(draw((task.key for task in self._all()), self._subset or 0, self._seed))

    def _kept(self, items: Iterator[Any]) -> list[Any]:
        """What is needed of an iterator, which can be read only once and may have no end."""
        if self._subset or self._limit is None:
            return list(items)
        kept, playable = [], 0
        for number, item in enumerate(items, 1):
            kept.append(item)
            may_be_skipped = self.skip_blank_answers and isinstance(item, Mapping)
            if not may_be_skipped or has_answer(self._row_of(item, number).fields):
                playable += 1
            if playable == self._limit:
                break
        if any(index_of(row.fields) for row in self._rows_in(kept)):
            kept += islice(items, _LOOK_AHEAD)
        return kept

    def _rows_in(self, items: Iterable[Any]) -> Iterator[Row]:
        for number, item in enumerate(items, 1):
            if isinstance(item, Mapping):
                yield from self._parts(self._row_of(item, number), _IN_MEMORY)

    def _rows_of_whole(self, whole: Path | None) -> Iterator[Row]:
        yield from self._rows_in(self._items)
        for path in self.paths:
            if whole in (path, path.parent) and _whole_of(path) == whole:
                yield from self._rows(path)

    def _all(self) -> Iterator[Task]:
        seen: dict[str, set[str]] = {}
        for location, task in self._from_files() if self.paths else self._from_memory():
            ids = seen.setdefault(task.source, set())
            if task.id in ids:
                raise InputError(f"{location}: id {task.id!r} appears twice in source {task.source!r}")
            ids.add(task.id)
            yield task
        if self.paths and not (seen or self._skipped):
            raise InputError("every task was skipped")
        if self._skipped and not seen:
            raise InputError(
                f"{self._first_skipped}: this and every other row has a blank answer. "
                "If the answers are under a name of your own, give it with --column answer=NAME"
            )

    def _from_files(self) -> Iterator[tuple[str, Task]]:
        rows_read: Counter[Path] = Counter()
        for path in self.paths:
            source, whole = self.source_of_file(path), _whole_of(path)
            first = rows_read[path.parent] if is_shard(path) else 0
            number = -1
            for number, row in enumerate(self._rows(path)):
                if task := self._task(row, first + number, source, whole):
                    yield row.location, task
                else:
                    self._skipped[path, number] = row.location
            if number < 0 and path.name != TASK_FILE:
                raise InputError(f"{path}: the file has no rows")
            rows_read[path.parent] += number + 1

    def _from_memory(self) -> Iterator[tuple[str, Task]]:
        index = 0
        for number, item in enumerate(self._items, 1):
            if isinstance(item, Task):
                if self._route:
                    with Row(f"row {number}", {}).blame():
                        self._route(item.source)
                yield f"row {number}", item
                continue
            for row in self._parts(self._row_of(item, number), _IN_MEMORY):
                if task := self._task(row, index, _IN_MEMORY, None):
                    yield row.location, task
                else:
                    self._skipped[None, index] = row.location
                index += 1

    def _row_of(self, item: Any, number: int) -> Row:
        location = f"row {number}"
        with Row(location, {}).blame():
            if not isinstance(item, Mapping):
                raise InputError(f"a row is a dict or a Task, not {item!r:.60}")
            return Row(location, renamed(plain(dict(item)), self.columns))

    def _rows(self, path: Path) -> Iterator[Row]:
        source = self.source_of_file(path)
        for row in read_task_rows(path, self.columns):
            yield from self._parts(row, source)

    def _parts(self, row: Row, source: str) -> Iterator[Row]:
        with row.blame():
            for fields in self._split(with_source(row.fields, source) if self._route else row.fields):
                yield row if fields is row.fields else Row(row.location, dict(fields))

    def _task(self, row: Row, index: int, source: str, whole: Path | None) -> Task | None:
        """None for a row that is skipped."""
        other_rows = self._survey.around(row.fields, [whole])
        with row.blame(), scope.within(left_alone=self._outranked, other_rows=other_rows):
            try:
                task = self._parse(row.fields, index)
            except InputError as error:
                if not self._fails_for_its_answer(row.fields, index):
                    raise
                if self.skip_blank_answers:
                    return None
                cure = "This row's answer is blank; to leave such rows out, pass --skip-blank-answers"
                if not has_column(row.fields, ANSWER):
                    cure += ". If it is in a column of another name, pass --column answer=NAME"
                raise InputError(f"{error}. {cure}") from None
            if self.skip_blank_answers and _is_without_answer(task, row.fields):
                return None
        return task if task.source else replace(task, source=source)

    def _fails_for_its_answer(self, fields: Fields, index: int) -> bool:
        if has_answer(fields) or FOLDER in fields:
            return False
        if has_column(fields, ANSWER):
            return True
        # JSON lines may leave the key out. But some rows never have one, such as code's with their tests.
        try:
            self._parse({**fields, "answer": "A"}, index)
        except InputError:
            return False
        return True

    @property
    def _first_skipped(self) -> str:
        return next(iter(self._skipped.values()))

    def _report_skipped(self) -> None:
        """Once, though the tasks are read several times."""
        if self.skipped > self._reported:
            self._reported = self.skipped
            rows = "1 row" if self.skipped == 1 else f"{self.skipped} rows"
            log.warning("skipped %s with a blank answer; the first is %s", rows, self._first_skipped)


def _places(given: str | PathLike[str]) -> Iterable[Path | HubAddress]:
    return [address] if (address := hub_address(given)) else expand(Path(given))


def _whole_of(path: Path) -> Path:
    """The file, or the saved data set that it is a shard of."""
    return path.parent if is_shard(path) else path


def _source_of_file(path: Path) -> str:
    if path.name == TASK_FILE:
        return Path(os.path.abspath(path)).parents[1].name  # noqa: PTH100  (a link keeps its own place)
    return path.resolve().parent.name if is_shard(path) else stem(path)


def _is_without_answer(task: Task, fields: Fields) -> bool:
    """For an environment that would play it all the same. Some keep their gold elsewhere, as recsys may."""
    if isinstance(task, GeneratedTask) or FOLDER in task.extra or golds_in(task.answer) or has_answer(fields):
        return False
    return task.answer is None or has_column(fields, ANSWER)
