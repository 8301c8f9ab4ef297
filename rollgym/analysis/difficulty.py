"""Writes the tasks whose pass rate in a run lies in a range, under the ids that they had."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from rollgym.analysis.probe.cleaning import CleanCopy
from rollgym.core.task import TaskKey
from rollgym.data.files import TaskFiles
from rollgym.errors import InputError
from rollgym.rollout.roles import by_role
from rollgym.rollout.trajectory import Trajectory
from rollgym.runs.output import gzip_if_named, open_output


def pass_rates(records: Iterable[Trajectory], passing: float) -> dict[TaskKey, float]:
    """The share of each task's graded episodes that earned `passing`, without any scorer's part."""
    passes: defaultdict[TaskKey, list[bool]] = defaultdict(list)
    for record in (own for episode in records for own in by_role(episode)):
        if record.reward_parts:
            passes[record.source, record.task_id].append(record.reward_parts.environment >= passing)
    return {key: fmean(outcomes) for key, outcomes in passes.items()}


def write_tasks(files: TaskFiles, chosen: set[TaskKey], out: Path) -> int:
    """Copy the chosen tasks' rows, and return how many there are."""
    if not chosen:
        raise InputError("no task has a pass rate in that range, so nothing was written")
    keys = [task.key for task in files]
    if missing := chosen.difference(keys):
        source, task_id = min(missing)
        raise InputError(f"the run played task {task_id} of the source {source!r}, which the task files lack")
    if files.paths:
        CleanCopy(files, out, same_ids=True).write(keys, set(keys) - chosen)
    else:
        _write_seeds([key for key in keys if key in chosen], out)
    return len(chosen)


def _write_seeds(keys: list[TaskKey], out: Path) -> None:
    """A generated task's id is its seed, which is all that its row needs."""
    if not out.name.lower().endswith((".jsonl", ".jsonl.gz")):
        raise InputError(f"{out}: a file of generated tasks is named .jsonl or .jsonl.gz")
    with open_output(out) as file, gzip_if_named(file, out) as sink:
        for source, seed in keys:
            sink.write(json.dumps({"seed": int(seed), "data_source": source}).encode() + b"\n")
