"""Finds a task's parts in a row, under the names that data sets use for them."""

from rollgym.data.columns.answers import has_answer
from rollgym.data.columns.cells import golds_in, is_blank, plain, to_name, unpack
from rollgym.data.columns.names import (
    ANSWER,
    ID,
    PROMPT,
    QUESTION,
    SOURCE,
    find,
    pick,
    plain_name,
    source_of,
    with_source,
)
from rollgym.data.columns.tasks import bare_task, to_task, to_users_task

__all__ = [
    "ANSWER",
    "ID",
    "PROMPT",
    "QUESTION",
    "SOURCE",
    "bare_task",
    "find",
    "golds_in",
    "has_answer",
    "is_blank",
    "pick",
    "plain",
    "plain_name",
    "source_of",
    "to_name",
    "to_task",
    "to_users_task",
    "unpack",
    "with_source",
]
