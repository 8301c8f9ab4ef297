"""rollgym export"""

from enum import StrEnum
from math import inf
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rollgym.cli.terminal import say


class Form(StrEnum):
    ids = "ids"
    messages = "messages"


class Status(StrEnum):
    completed = "completed"
    truncated = "truncated"
    failed = "failed"


class Split(StrEnum):
    train = "train"
    validation = "validation"


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .parquet, .jsonl or .jsonl.gz file.")],
    forms: Annotated[list[Form] | None, Option("--as", help="By default ids. Repeatable.")] = None,
    status: Annotated[
        list[Status] | None, Option(help="By default completed and truncated. Repeatable.")
    ] = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    split: Annotated[Split, Option(help="Of a run recorded in training.")] = Split.train,
) -> None:
    """Write a run's episodes as a data set."""
    from rollgym.runs.export import write_examples
    from rollgym.runs.folder import read_lines, read_settings

    read_settings(folder)
    statuses = status or [Status.completed, Status.truncated]
    low, high = -inf if min_reward is None else min_reward, inf if max_reward is None else max_reward

    def wanted(reward: float | None) -> bool:
        return (low, high) == (-inf, inf) if reward is None else low <= reward <= high

    # Validation episodes must not slip into a set to train on.
    records = (r for _, _, r in read_lines(folder) if r and (r.split or Split.train) == split)
    records = (r for r in records if r.status in statuses and wanted(r.reward))
    say(f"wrote {write_examples(records, out, forms or [Form.ids])} episodes to {out}")
