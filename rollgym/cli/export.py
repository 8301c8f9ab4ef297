"""rollgym export"""

from enum import StrEnum
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rollgym.cli.terminal import say

if TYPE_CHECKING:
    from rollgym.rollout.record import Record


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
    from rollgym.runs.folder import read_records

    statuses = status or [Status.completed, Status.truncated]
    low = -inf if min_reward is None else min_reward
    high = inf if max_reward is None else max_reward

    def wanted(record: "Record") -> bool:
        # Validation episodes must not slip into a set to train on.
        if (record.split or Split.train) != split or record.status not in statuses:
            return False
        if record.reward is None:
            return (low, high) == (-inf, inf)
        return low <= record.reward <= high

    count = write_examples(filter(wanted, read_records(folder)), out, forms or [Form.ids])
    say(f"wrote {count} episodes to {out}")
