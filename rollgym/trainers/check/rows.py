"""Reads every row as its trainer would pass it on, and keeps one task of each kind to try."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from rollgym.core.records import Observation
from rollgym.core.task import Task
from rollgym.data.columns import ANSWER, PROMPT, QUESTION, SOURCE, find, is_blank, plain_name, scope
from rollgym.data.columns.answers import outranked_by
from rollgym.data.decimal_marks import read_task_rows
from rollgym.data.paths import expand, stem
from rollgym.data.rows import Columns, Row
from rollgym.data.survey import Survey
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError
from rollgym.tools.tool import Tool
from rollgym.trainers.check.findings import Findings, explain
from rollgym.trainers.rows import to_task
from rollgym.trainers.settings_file import Entry
from rollgym.trainers.slime.rows import KeptColumns
from rollgym.trainers.trl.rows import TasksByPrompt
from rollgym.trainers.verl.rows import task_of, with_extra_info

NATIVE_TAG = "tool_call"
_SHOWN_ROWS = 3
#: slime's flags name one column of each kind for a file. We cannot see them, and take the likeliest.
_KEPT = ((*PROMPT, *QUESTION, "input"), ANSWER, ("metadata", "extra_info"))


class SlimeColumns:
    """The columns of one file."""

    def __init__(self) -> None:
        #: Whether each column has a value that its row's metadata does not repeat.
        self._has_own_value: dict[str, bool] = {}

    def add(self, row: Mapping[str, Any]) -> None:
        metadata = row.get("metadata") or row.get("extra_info")
        repeated = metadata if isinstance(metadata, Mapping) else {}
        for name, value in row.items():
            if not is_blank(value):
                is_own = is_blank(repeated.get(name))
                self._has_own_value[name] = self._has_own_value.get(name, False) or is_own

    def warning(self) -> str | None:
        names = {name: name for name in self._has_own_value}
        kept = [name for kind in _KEPT if (name := find(names, kind))]
        dropped = [
            name
            for name, is_own in self._has_own_value.items()
            # The adapter reads the file once more for a row's source.
            if is_own and name not in kept and plain_name(name) not in SOURCE
        ]
        if not dropped:
            return None
        return (
            f"slime will drop the columns {dropped}, if its flags name {kept}. The rows were checked with "
            "them, and may fail or be graded differently without. Move those that the environment reads "
            "into the metadata column"
        )


class Reader:
    """Reads the rows of one entry."""

    def __init__(self, spec: EnvSpec) -> None:
        self.spec, self._maker = spec, spec.task_maker()
        routes = spec.routes
        self._names = routes.map(lambda route: route.name or Path(spec.name).name)
        self._tags = routes.map(lambda route: _call_tags(route.spec))
        #: The first task with each source and each set of call tags in its prompt.
        self.samples: dict[tuple[str, frozenset[str]], Task] = {}

    def task(self, row: dict[str, Any], trainer: str, survey: Survey, path: Path) -> Task:
        if trainer == "verl":
            return task_of(self._maker, row, survey, [path])
        # Only slime's adapter knows which file a row came from.
        source = stem(path) if trainer == "slime" else trainer
        task = to_task(self._maker, _as_passed(row, trainer), source, survey, [path])
        if trainer == "slime":
            KeptColumns(*(find(row, names) for names in _KEPT)).refuse_loss(row)
        return task

    def add(self, task: Task, findings: Findings) -> None:
        findings.rows[task.source, self._names.pick(task.source)] += 1
        text = Observation(task.prompt).text
        named = frozenset(tag for tag in self._tags.pick(task.source) if f"<{tag}>" in text)
        self.samples.setdefault((task.source, named), task)


def read_all(
    files: Sequence[Path],
    columns: Columns,
    limit: int | None,
    entries: Sequence[Entry],
    readers: Mapping[str | None, Reader],
    findings: Findings,
) -> None:
    """`readers` has one for each entry that is ours and is valid, by its name."""
    trainer, names = entries[0].trainer, [entry.name for entry in entries]
    default = next(entry.name for entry in entries if entry.settings is not None)
    if columns:
        findings.notes.append(_about_renaming(columns, trainer))
    paths = list(_each_file(files, findings))
    survey = Survey({path: partial(_rows_as_passed, path, columns, trainer) for path in paths})
    for path in paths:
        counts: Counter[str] = Counter()
        slime_columns = SlimeColumns()
        trl = TasksByPrompt(readers[None].spec, survey) if trainer == "trl" and readers else None
        with findings.catch("rows"), scope.within(left_alone=outranked_by(columns)):
            for row in islice(read_task_rows(path, columns), limit):
                counts["rows"] += 1
                counts["no prompt"] += "prompt" not in row.fields
                if trainer == "slime":
                    slime_columns.add(row.fields)
                try:
                    name = row.fields.get("agent_name") or default if trainer == "verl" else default
                    if name not in names:
                        raise InputError(f"its agent_name is {name!r}, and the file has only {names}")
                    if trl and "prompt" in row.fields:
                        readers[name].add(trl.add(row.fields, trainer, path), findings)
                    elif name in readers:
                        readers[name].add(readers[name].task(row.fields, trainer, survey, path), findings)
                except Exception as error:
                    counts["bad"] += 1
                    if counts["bad"] <= _SHOWN_ROWS:
                        findings.problems.append(f"{row.location}: {explain(error)}")
            if not counts["rows"]:
                raise InputError(f"{path}: the file has no rows")
            # No problem, since a plain mapping may be for another trainer.
            if trl and (count := counts["no prompt"]):
                findings.notes.append(
                    f"{path}: {count} of {counts['rows']} rows have no `prompt` column, which TRL needs. "
                    "It may be a copy of `question`"
                )
            if warning := slime_columns.warning():
                findings.notes.append(f"{path}: {warning}")
        if counts["bad"] > _SHOWN_ROWS:
            findings.problems.append(f"{path}: {counts['bad']} of {counts['rows']} rows cannot be played")


def _about_renaming(columns: Columns, trainer: str) -> str:
    renamings = ", ".join(f"{theirs} to {ours}" for ours, theirs in columns.items())
    flags = ", or name the prompt and answer with --input-key and --label-key" if trainer == "slime" else ""
    return f"--column holds only for this check. For training, rename {renamings} in the rows{flags}"


def _each_file(files: Sequence[Path], findings: Findings) -> Iterator[Path]:
    for given in files:
        paths = []
        with findings.catch("rows"):
            paths = list(expand(given))
        yield from paths


def _rows_as_passed(path: Path, columns: Columns, trainer: str) -> Iterator[Row]:
    return (row._replace(fields=_as_passed(row.fields, trainer)) for row in read_task_rows(path, columns))


def _as_passed(row: dict[str, Any], trainer: str) -> dict[str, Any]:
    """verl and slime unpack one column into the row, and slime calls the prompt `input` by default."""
    if trainer != "slime":
        return with_extra_info(row) if trainer == "verl" else row
    if "input" in row and not find(row, PROMPT + QUESTION):
        row = row | {"prompt": row["input"]}
    metadata = row.get("metadata")
    return {**row, **metadata} if isinstance(metadata, Mapping) else row


def _call_tags(spec: EnvSpec) -> list[str]:
    """The tags by which a prompt could tell the model to call this environment's tools."""
    tools = spec.tools
    return [NATIVE_TAG, *(tool.name for tool in tools if isinstance(tool, Tool))] if tools else []
