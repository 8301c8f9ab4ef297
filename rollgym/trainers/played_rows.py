"""Finds the rows of task files that a run's episodes were played on, for `export --as tasks`.

A trainer passes on neither a row's file nor its number. So a task without an id is named for its prompt and
answer, as that trainer read them, and a task without a source is named for the trainer. To find its row, the
files are read again in each trainer's way.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollgym.analysis.difficulty import pass_rates
from rollgym.analysis.probe.cleaning import CleanCopy
from rollgym.core.seeds import short_digest
from rollgym.core.task import GeneratedTask, Rendered, Task, TaskKey, gold_text, valid_text
from rollgym.data.columns import ID, PROMPT, QUESTION, find, pick, plain_name, source_of
from rollgym.data.columns.names import GOLD
from rollgym.data.files import TaskFiles
from rollgym.data.survey import Survey
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import question_of
from rollgym.runs.description import read_description
from rollgym.runs.tokenizer import NoTokenizer, load_run_tokenizer
from rollgym.trainers.rows import to_task
from rollgym.trainers.slime.rows import KeptColumns
from rollgym.trainers.verl.rows import task_of

#: The length of the id that a trainer makes of a prompt and an answer.
_DIGEST_LENGTH = 12
#: Columns that only number a row.
_NUMBERING = ("index", "extra_info")
_MOST_PROBLEMS = 10


class PlayedTask(NamedTuple):
    """What an episode tells of its task."""

    source: str
    id: str
    question: str | None
    #: None if the task had no answer, or an earlier release did not store it.
    gold: str | None
    #: Whether its prompt came as a chat template's text.
    is_rendered: bool

    @classmethod
    def of(cls, episode: Trajectory) -> "PlayedTask":
        is_rendered = bool(episode.prompt) and not episode.messages
        return cls(episode.source, episode.task_id, episode.question, episode.gold, is_rendered)

    def __str__(self) -> str:
        asked = f", which asked {self.question!r:.100}" if self.question else ""
        return f"task {self.id} of the source {self.source!r}{asked}"


class _FileRow(NamedTuple):
    #: As `rollgym run` would name it.
    key: TaskKey
    path: Path
    location: str
    fields: dict[str, Any]


class _Match(NamedTuple):
    key: TaskKey
    location: str
    #: A digest of what decides how it is played and graded.
    content: str
    has_the_source: bool


#: The tasks that one trainer may have made of a row, each as a call that fails if it could not have.
_Reading = Callable[[_FileRow], Iterable[Callable[[], Task]]]


def write_tasks_of_record(
    finder: "RowFinder",
    read: Callable[[], Iterable[Trajectory]],
    passing: float,
    is_wanted: Callable[[float], bool],
    out: Path,
) -> tuple[int, int]:
    """Copy the rows whose pass rate is wanted. Returns how many they are, and how many have a pass rate.

    `read` gives the graded episodes, and is called twice.
    """
    # Another row number is no loss, since no trainer goes by it.
    copy = CleanCopy(finder.files, out)
    played = dict.fromkeys(map(PlayedTask.of, read()))
    rows = finder.find(played)
    # Tasks that lead to the same rows are one, as after a launch that called their source otherwise.
    targets = list(dict.fromkeys(rows.get(one, one) for one in played))
    numbers = {target: str(number) for number, target in enumerate(targets)}

    def renamed(episode: Trajectory) -> Trajectory:
        one = PlayedTask.of(episode)
        return replace(episode, source="", task_id=numbers[rows.get(one, one)])

    chosen: set[TaskKey] = set()
    for (_, number), rate in pass_rates(map(renamed, read()), passing).items():
        if not is_wanted(rate):
            continue
        if isinstance(target := targets[int(number)], PlayedTask):
            raise InputError(
                f"no row of the task files is {target}. Give --tasks every file that the trainer read, "
                "with the prompts and answers that it got"
            )
        chosen.update(target)
    if not chosen:
        raise InputError("no task has a pass rate in that range, so nothing was written")
    copy.write(finder.keys, set(finder.keys) - chosen)
    return len(chosen), len({key for keys in rows.values() for key in keys}) + len(played) - len(rows)


def refuse_renumbered(played: Collection[PlayedTask], files: TaskFiles) -> None:
    """A run of `rollgym run` names a row without an id by its number, which another row may have now."""
    asked = {(one.source, one.id): one.question for one in played if one.id.isdecimal()}
    for task in files:
        if (question := asked.get(task.key)) and question.strip() not in (_question(task) or ""):
            raise InputError(f"task {task.label} is another question now; the run asked {question!r:.100}")


class RowFinder:
    """Finds the rows behind the training record in `folder`. `tokenizer` replaces the one that it names."""

    def __init__(self, folder: Path, spec: EnvSpec, files: TaskFiles, tokenizer: str | None) -> None:
        self._folder, self.files, self._given_tokenizer = folder, files, tokenizer
        self._maker, self._routes = spec.task_maker(), spec.routes
        #: Those of all the rows, in their order.
        self.keys = [task.key for task in files]
        self._survey = Survey({path: partial(files.rows, path) for path in files.paths})

    def find(self, played: Collection[PlayedTask]) -> dict[PlayedTask, tuple[TaskKey, ...]]:
        """The row of each task that the files hold, or its rows if they are copies of one another.

        Refuses a task that may have come from either of two different rows.
        """
        found: dict[PlayedTask, list[_Match]] = {}
        if rendered := [one for one in played if one.is_rendered]:
            found |= self._by_id(rendered, partial(self._as_slime, render=self._renderer()))
        for reading in (self._as_verl, self._as_trl, self._as_slime):
            found |= self._by_id([one for one in played if one not in found], reading)
        found |= self._as_own_loop([one for one in played if one not in found])

        rows, problems = {}, []
        for one, matches in found.items():
            by_row: defaultdict[TaskKey, list[_Match]] = defaultdict(list)
            for match in [match for match in matches if match.has_the_source] or matches:
                by_row[match.key].append(match)
            # A row may match in several readings, of which any may be the one that was played.
            first, *others = by_row.values()
            contents = [match.content for match in first]
            if other := next((own for own in others if [match.content for match in own] != contents), None):
                problems.append(
                    f"{first[0].location} and {other[0].location} differ, and both could be {one}"
                )
            rows[one] = tuple(by_row)
        if problems:
            raise InputError(
                *problems[:_MOST_PROBLEMS],
                "Their results cannot be told apart. Give the rows ids before you train. For now, delete one "
                "row of each pair from a copy of the file, and the other takes the results of both.",
            )
        return rows

    def _by_id(self, wanted: Collection[PlayedTask], reading: _Reading) -> dict[PlayedTask, list[_Match]]:
        by_id, found = defaultdict(list), defaultdict(list)
        for one in wanted:
            by_id[one.id].append(one)
        for row in self._rows() if wanted else ():
            for read in reading(row):
                try:
                    task = read()
                except Exception:  # a user's environment may fail in any way on columns that it never got
                    continue
                for one in by_id.get(task.id, ()):
                    if match := self._match(one, row, task, has_the_id=True):
                        found[one].append(match)
        return found

    def _as_own_loop(self, wanted: Collection[PlayedTask]) -> dict[PlayedTask, list[_Match]]:
        """Match the tasks that `read_tasks` makes, which number the rows that have no id.

        A number counts only in its own file, since rows in memory may have been in any order. Elsewhere the
        question and the answer decide. So they do for a bare question that a script has put into a prompt.
        """
        by_question, by_id, by_content = defaultdict(list), defaultdict(list), defaultdict(list)
        for one in wanted:
            by_question[one.question].append(one)
        for row, task in zip(self._rows(), self.files, strict=True) if wanted else ():
            is_numbered = _is_number(task.id) and not (
                find(row.fields, ID) or isinstance(task, GeneratedTask)
            )
            for one in by_question.get(_question(task), ()):
                has_the_id = one.id == task.id and not is_numbered
                if not (match := self._match(one, row, task, has_the_id=has_the_id)):
                    continue
                if has_the_id or (one.source, one.id) == (self.files.source_of_file(row.path), task.id):
                    by_id[one].append(match)
                elif is_numbered and one.question and (_is_number(one.id) or isinstance(task.prompt, str)):
                    by_content[one].append(match)
        return by_content | by_id

    def _match(self, one: PlayedTask, row: _FileRow, task: Task, *, has_the_id: bool) -> _Match | None:
        """None unless the task, which was made of the row, agrees with all that the record tells."""
        has_the_source = task.source == one.source
        # slime also gives its own name to a row that stands in its file under two sources.
        may_have_any_source = task.source == self.files.source_of_file(row.path) or one.source == "slime"
        if not (has_the_source or (may_have_any_source and self._share_a_route(one.source, row.key[0]))):
            return None
        if _question(task) != one.question:
            return None
        # Where all else agrees, the answer may have been mended since.
        if not (has_the_id and has_the_source and one.question) and one.gold not in (
            None,
            gold_text(task.answer),
        ):
            return None
        extra = {name: value for name, value in task.extra.items() if name not in _NUMBERING}
        content = short_digest(ascii((task.prompt, task.answer, extra)).encode())
        return _Match(row.key, row.location, content, has_the_source)

    def _share_a_route(self, first: str, second: str) -> bool:
        return self._routes.pick(first) is self._routes.pick(second)

    def _rows(self) -> Iterator[_FileRow]:
        rows = ((path, row) for path in self.files.paths for row in self.files.rows(path))
        for key, (path, row) in zip(self.keys, rows, strict=True):
            yield _FileRow(key, path, row.location, row.fields)

    def _as_verl(self, row: _FileRow) -> Iterator[Callable[[], Task]]:
        def read() -> Task:
            task = task_of(self._maker, row.fields, self._survey, [row.path])
            return replace(task, source=row.key[0]) if task.source == "verl" else task

        yield read

    def _as_trl(self, row: _FileRow) -> Iterator[Callable[[], Task]]:
        fields = row.fields
        if fields.get("prompt") == pick(fields, QUESTION):  # a mere copy, which TRL requires
            fields = {name: value for name, value in fields.items() if name != "prompt"}
        yield partial(to_task, self._maker, fields, row.key[0], self._survey, [row.path])

    def _as_slime(
        self, row: _FileRow, render: Callable[[Any, Any], Rendered] | None = None
    ) -> Iterator[Callable[[], Task]]:
        """slime's flags name the three columns that it keeps. No record has them, so each is tried."""
        fields = row.fields

        def read(prompt: str, called: str, label: str | None, metadata: Mapping[str, Any]) -> Task:
            text = render(fields[prompt], fields.get("tools")) if render else fields[prompt]
            kept = KeptColumns(called, label, None).as_row(text, fields.get(label or ""), metadata)
            source = metadata.get("source_name") or source_of(fields) or row.key[0]
            return to_task(self._maker, kept, source, self._survey, [row.path])

        prompts = [name for name in fields if plain_name(name) in (*PROMPT, *QUESTION, "input")]
        labels = [name for name in fields if plain_name(name) in GOLD]
        mappings = [
            fields[name] for name in ("metadata", "extra_info") if isinstance(fields.get(name), Mapping)
        ]
        for prompt, label, metadata in product(prompts, [*labels, None], [*mappings, {}]):
            # To slime, a column that --column has renamed was a prompt.
            for called in dict.fromkeys([prompt, "prompt"]):
                yield partial(read, prompt, called, label, metadata)

    def _renderer(self) -> Callable[[Any, Any], Rendered]:
        """What slime's --apply-chat-template makes of a row's prompt and tools."""
        try:
            tokenizer = load_run_tokenizer(self._folder, self._given_tokenizer)
        except NoTokenizer as error:
            raise InputError(
                f"the record's prompts came through a chat template, and {error}; "
                "name a copy of its tokenizer with --tokenizer"
            ) from None
        arguments = read_description(self._folder).known.template_args

        def render(prompt: Any, tools: Any) -> Rendered:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tools = json.loads(tools) if isinstance(tools, str) else tools
            text = tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, **arguments
            )
            return Rendered(text)

        return render


def _question(task: Task) -> str | None:
    """As an episode stores it."""
    question = question_of(task)
    return question and valid_text(question)


def _is_number(task_id: str) -> bool:
    return task_id.isdecimal() and len(task_id) < _DIGEST_LENGTH
