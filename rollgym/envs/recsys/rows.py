"""Reads OpenOneRec's rows, MiniOneRec's CSV, and users' sequences."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from rollgym.core.task import Message, Task
from rollgym.data.columns import ANSWER, ID, PROMPT, QUESTION, SOURCE, bare_task, find, pick, to_name, unpack
from rollgym.data.rows import read_rows
from rollgym.envs.recsys.catalog_files import item_name
from rollgym.envs.recsys.sids import sid_format_of
from rollgym.errors import InputError

Split = Literal["train", "validation", "test"]

_SEQUENCE = ("sequence", "items", "item_ids")
_HISTORY_ITEMS, _HISTORY_SIDS = ("history_item_id", "history_items"), ("history_item_sid", "history")
_TARGET_ITEMS, _TARGET_SIDS = ("answer_pid", "answer_iid", "item_id", "target_item"), ("item_sid",)
_COLUMNS = (*_SEQUENCE, *_HISTORY_ITEMS, *_HISTORY_SIDS, *PROMPT, *QUESTION)


def split_row(row: Mapping[str, Any], split: Split) -> Iterator[Mapping[str, Any]]:
    """Leave-one-out: a sequence's last item is for `test`, the one before for `validation`.

    A task needs one item of history, so a short sequence gives none to the earlier splits.
    """
    if (sequences := _sequences(row)) is None:
        yield row
        return
    source = {"source": name} if (name := pick(row, SOURCE)) else {}
    for user, items in sequences:
        if len(items) < 2:
            raise InputError(f"user {user} has {len(items)} items, and a task needs a history and a target")
        last = len(items) - 1
        for at in {"test": [last], "validation": [last - 1], "train": range(1, last - 1)}[split]:
            if at > 0:
                named = {} if user is None else {"id": f"{user}/{at}" if split == "train" else user}
                yield {**named, **source, "history_item_id": items[:at], "item_id": items[at]}


def task_from_row(row: Mapping[str, Any], index: int) -> Task:
    """The answer is the targets' SIDs as text, or empty where only the catalogue knows them.

    A row without a prompt of its own gets text that lists its history, for the environment to word.
    """
    if find(row, _SEQUENCE) and not find(row, PROMPT + QUESTION):
        [row] = split_row(row, "test")
    metadata = unpack(pick(row, ("metadata",)))
    details = {**(metadata if isinstance(metadata, dict) else {}), **row}
    history_items = _history_items(details)
    # OpenOneRec pads its lists of ids with 0.
    padded = find(details, _TARGET_ITEMS[:2])
    items = [item for item in _names(pick(details, _TARGET_ITEMS)) if not (padded and item == "0")]
    history = _text(pick(row, _HISTORY_SIDS))
    if find(row, PROMPT + QUESTION):
        task = bare_task(row, index)
        if isinstance(task.prompt, str):
            task = replace(task, prompt=(Message("user", task.prompt),))
    elif history or history_items:
        task = bare_task({**row, "prompt": history or " ".join(history_items)}, index)
    else:
        raise InputError(
            f"no prompt or history: expected a value under one of {', '.join(_COLUMNS)}; "
            f"the row has {', '.join(list(map(str, row))[:20])}"
        )
    answer = _text(pick(details, _TARGET_SIDS) or task.answer or pick(details, ANSWER))
    if isinstance(task.prompt, tuple) and task.prompt[-1].role == "assistant" and len(task.prompt) > 1:
        written = task.prompt[-1].content
        # Even a SID in its thought alone may give the target away.
        if sid_format_of(written):
            task, reply = replace(task, prompt=task.prompt[:-1]), written.rpartition("</think>")[2]
            answer = answer or (reply if sid_format_of(reply) else "")
    if not (sid_format_of(answer) if answer else items):
        raise InputError(
            "no target: expected SIDs such as <s_a_1><s_b_2><s_c_3> in a last assistant message, "
            f"metadata.answer, item_sid or answer, or an item_id; found {answer!r:.80}"
        )
    return replace(task, answer=answer, extra={"target_items": items, "history_items": history_items})


def count_items(path: Path) -> Counter[str]:
    """How often each item occurs in a file's histories. A sequence's last two items are held out."""
    counts: Counter[str] = Counter()
    for row in read_rows(path):
        with row.blame():
            for _, items in _sequences(row.fields) or ():
                counts.update(items[:-2])
            counts.update(_history_items(row.fields))
    if not counts:
        raise InputError(f"{path}: no sequences or `history_item_id` column to count popularity from")
    return counts


def _sequences(row: Mapping[str, Any]) -> list[tuple[str | None, list[str]]] | None:
    """From a row of one user, or from an object of them all."""
    only_lists = row and all(isinstance(items, list) for items in row.values())
    if only_lists and (len(row) > len(_COLUMNS) or not find(row, _COLUMNS)):
        return [(user, _names(items)) for user, items in row.items()]
    if (key := find(row, _SEQUENCE)) is None or find(row, PROMPT + QUESTION):
        return None
    user = pick(row, (*ID, "user_id", "user", "uid"))
    return [(None if user is None else to_name(user), _names(row[key]))]


def _history_items(row: Mapping[str, Any]) -> list[str]:
    """A column that is just called `history` may hold SIDs or items."""
    either = pick(row, ("history",))
    return _names(pick(row, _HISTORY_ITEMS, None if sid_format_of(_text(either)) else either))


def _names(value: Any) -> list[str]:
    value = unpack(value)
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    if value is None:
        return []
    return list(map(item_name, value if isinstance(value, list | tuple) else [value]))


def _text(value: Any) -> str:
    value = unpack(value)
    return "".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")
