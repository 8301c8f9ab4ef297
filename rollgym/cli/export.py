"""rollgym export"""

from enum import StrEnum
from functools import partial
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from rollgym.cli.arguments import (
    Assignments,
    ColumnNames,
    RunsEnv,
    RunsTasks,
    assignments,
    column_names,
    count_option,
)
from rollgym.cli.terminal import say
from rollgym.core.ranges import Range
from rollgym.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterator

    from rollgym.data.files import TaskFiles
    from rollgym.envs.spec import EnvSpec
    from rollgym.rollout.trajectory import Trajectory
    from rollgym.runs.origin import Sources


class Form(StrEnum):
    ids = "ids"
    messages = "messages"
    tasks = "tasks"


class Status(StrEnum):
    completed = "completed"
    truncated = "truncated"
    failed = "failed"


class Split(StrEnum):
    train = "train"
    validation = "validation"


def export(
    context: typer.Context,
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder or a training record.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write: .parquet, .jsonl or .jsonl.gz.")],
    forms: Annotated[
        list[Form] | None,
        Option(
            "--as",
            help="What to write: the episodes' token ids, which is the default; their chat messages; "
            "both, if repeated; or the rows of the tasks that have a pass rate in a range.",
        ),
    ] = None,
    status: Annotated[
        list[Status] | None,
        Option(help="Keep episodes of this status. By default completed and truncated. Repeatable."),
    ] = None,
    min_reward: Annotated[
        float | None, Option(help="Keep episodes with at least this reward, or --metric.")
    ] = None,
    max_reward: Annotated[
        float | None, Option(help="Keep episodes with at most this reward, or --metric.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            help="What --min-reward, --max-reward and --max-per-task go by: `reward` for the shaped reward, "
            "`env_reward` for the environment's alone, or a metric such as `exact_match`. By default, the "
            "reward before any shape, with a scorer's share."
        ),
    ] = None,
    split: Annotated[
        Split, Option(help="Which of a training record's episodes to use. The others are left out.")
    ] = Split.train,
    max_per_task: Annotated[
        int | None,
        count_option(
            "Keep each task's N episodes with the highest reward, or --metric, so that easy tasks do not "
            "fill the data set. The shaped reward breaks ties."
        ),
    ] = None,
    deduplicate: Annotated[
        bool,
        Option(
            "--deduplicate", help="Keep one of a task's episodes in which the policy wrote the same text."
        ),
    ] = False,
    min_pass_rate: Annotated[
        float | None,
        Option(
            min=0, max=1, help="For --as tasks: keep those whose graded episodes pass at least this often."
        ),
    ] = None,
    max_pass_rate: Annotated[
        float | None,
        Option(
            min=0, max=1, help="For --as tasks: keep those whose graded episodes pass at most this often."
        ),
    ] = None,
    passing: Annotated[
        float | None,
        Option(
            help="For --as tasks: the least reward that passes, before any scorer or shape. By default 1."
        ),
    ] = None,
    env: RunsEnv = None,
    tasks: RunsTasks = None,
    options: Assignments = None,
    columns: ColumnNames = None,
    tokenizer: Annotated[
        str | None,
        Option(
            help="For --as tasks, if slime applied the chat template: a copy of the record's tokenizer. "
            "By default, the one that the record names."
        ),
    ] = None,
) -> None:
    """Write a run's episodes as a data set, or the tasks of some difficulty as a task file."""
    from rollgym.rollout.roles import by_role
    from rollgym.runs.export import best_of_each_task, merit_of, write_examples
    from rollgym.runs.folder import read_episodes, warn_if_unfinished
    from rollgym.runs.origin import Sources
    from rollgym.runs.output import check_output

    given = assignments(context, "--set", options, typed=False)
    check_output(out, (env, tasks, given), runs=[folder])
    warn_if_unfinished(folder)
    if Form.tasks in (forms or ()):
        for_episodes = (status, min_reward, max_reward, metric, max_per_task, deduplicate or None)
        if set(forms or ()) != {Form.tasks} or any(flag is not None for flag in for_episodes):
            raise InputError("--as tasks writes no episodes, so it takes no other form and no filter of them")
        sources = Sources(folder)
        spec = sources.spec(env, given)
        check_output(out, [route.spec.given for route in spec.routes.values])  # a mix's file names more
        files = sources.tasks(spec, tasks, column_names(context, columns))
        rates = Range(min_pass_rate or 0.0, 1.0 if max_pass_rate is None else max_pass_rate)
        _export_tasks(sources, spec, files, tokenizer, split, 1.0 if passing is None else passing, rates, out)
        return
    for_tasks = (min_pass_rate, max_pass_rate, passing, env, tasks, options, columns, tokenizer)
    if any(flag is not None for flag in for_tasks):
        raise InputError(
            "pass rates, --passing, --env, --tasks, --set, --column and --tokenizer are for --as tasks"
        )

    if metric and (min_reward, max_reward, max_per_task, deduplicate) == (None, None, None, False):
        raise InputError(
            "--metric is what --min-reward, --max-reward and --max-per-task go by; give one of them"
        )
    merit = partial(merit_of, metric=metric)
    statuses = status or [Status.completed, Status.truncated]
    low = -inf if min_reward is None else min_reward
    high = inf if max_reward is None else max_reward

    def wanted(record: "Trajectory") -> bool:
        # Validation episodes must not slip into a set to train on.
        if (record.split or Split.train) != split or record.status not in statuses:
            return False
        if record.left_out:
            return False
        if (low, high) == (-inf, inf):
            return True
        return record.reward is not None and low <= merit(record) <= high

    def read() -> "Iterator[Trajectory]":
        return filter(wanted, (own for record in read_episodes(folder) for own in by_role(record)))

    def chosen_episodes() -> "Iterator[Trajectory]":
        thinned = max_per_task is not None or deduplicate
        return best_of_each_task(read, merit, max_per_task, distinct=deduplicate) if thinned else read()

    episodes, rows = write_examples(chosen_episodes, out, forms or [Form.ids])
    say(f"wrote {episodes} episodes to {out}" + (f", as {rows} sequences" if rows > episodes else ""))


def _export_tasks(
    sources: "Sources",
    spec: "EnvSpec",
    files: "TaskFiles",
    tokenizer: str | None,
    split: Split,
    passing: float,
    wanted: Range,
    out: Path,
) -> None:
    from rollgym.analysis.difficulty import pass_rates, write_tasks
    from rollgym.runs.folder import read_episodes
    from rollgym.trainers.played_rows import PlayedTask, RowFinder, refuse_renumbered, write_tasks_of_record

    def read() -> "Iterator[Trajectory]":
        episodes = read_episodes(sources.folder)
        return (one for one in episodes if one.reward_parts and (one.split or Split.train) == split)

    def is_wanted(rate: float) -> bool:
        return wanted.low <= rate <= wanted.high

    if sources.settings.n is None:  # a training record
        finder = RowFinder(sources.folder, spec, files, tokenizer)
        written, rated = write_tasks_of_record(finder, read, passing, is_wanted, out)
    elif tokenizer:
        raise InputError("--tokenizer has no effect here: it is for a record of slime's")
    else:
        refuse_renumbered(set(map(PlayedTask.of, read())), files)
        rates = pass_rates(read(), passing)
        written = write_tasks(files, {key for key, rate in rates.items() if is_wanted(rate)}, out)
        rated = len(rates)
    say(f"wrote {written} of {rated} tasks to {out}")
