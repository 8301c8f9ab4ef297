"""Writes episodes as a data set: their exact ids, their chat messages, or both."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet

from rollgym.core.task import to_messages
from rollgym.core.transcript import Transcript
from rollgym.errors import InputError
from rollgym.formats.template import CallStyle, as_dicts
from rollgym.rollout.record import Record
from rollgym.rollout.trajectory import restore
from rollgym.rollout.transcripts import turns_of
from rollgym.runs.output import gzip_if_named, open_output

_ROWS_AT_ONCE = 512
_COMMON_COLUMNS = {
    "task_id": pa.string(),
    "source": pa.string(),
    "sample": pa.int64(),
    "status": pa.string(),
    "reward": pa.float64(),
}
_COLUMNS = {
    "ids": {
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float64()),
        "prompt_length": pa.int64(),
    },
    "messages": {"messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))},
}
# Parquet has no type for free-form objects, so there the tools and a call's arguments are JSON text.
_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_CALL = pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})
_MESSAGE_TEXTS = dict.fromkeys(("role", "content", "tool_call_id", "name"), pa.string())
_COLUMNS_WITH_CALLS = {
    "messages": pa.list_(pa.struct(_MESSAGE_TEXTS | {"tool_calls": pa.list_(_CALL)})),
    "tools": pa.string(),
}


def write_examples(records: Iterable[Record], path: Path, forms: Collection[str]) -> int:
    """Write a row for each episode, and return how many there are. No empty file is written.

    `forms` holds "ids", "messages" or both.
    """
    name = path.name.lower()
    if not name.endswith((".parquet", ".jsonl", ".jsonl.gz")):
        raise InputError(f"{path}: an export is named .parquet, .jsonl or .jsonl.gz")
    rows = (_row(record, forms) for record in records)
    with open_output(path) as file:
        if name.endswith(".parquet"):
            count = _write_parquet(rows, file, forms)
        else:
            count = _write_lines(rows, file, path)
        if not count:
            raise InputError("no episode passes the filters, so nothing was written")
    return count


def _row(record: Record, forms: Collection[str]) -> dict[str, Any]:
    row = {name: getattr(record, name) for name in _COMMON_COLUMNS}
    if "ids" in forms:
        if record.is_text:
            raise InputError("a chat API played this run, so it has no token ids; export it --as messages")
        prompt_length = len(record.prompt_ids)
        row["input_ids"] = record.prompt_ids + record.response_ids
        row["prompt_length"] = prompt_length
        row["loss_mask"] = [0] * prompt_length + record.loss_mask
        row["logprobs"] = [0.0] * prompt_length + record.logprobs
    if "messages" in forms:
        if record.prompt_ids and not record.messages:
            raise InputError(
                f"task {record.task_id} came as a rendered prompt, so it can be exported only as ids"
            )
        # A transcript gives back the opening of a thought that the template wrote.
        turns = Transcript.of("", turns_of(restore(record).segments, structured=True)).turns
        row["messages"] = as_dicts((*record.messages, *turns), CallStyle())
        if record.tools:
            row["tools"] = list(record.tools)
    if record.segments and (beam := record.segments[-1].ranked):
        row["ranked"] = [text for text, _ in beam]
    return row


def _write_lines(rows: Iterator[dict[str, Any]], file: IO[bytes], path: Path) -> int:
    count = 0
    with gzip_if_named(file, path) as sink:
        for row in rows:
            sink.write(msgspec.json.encode(row) + b"\n")
            count += 1
    return count


def _write_parquet(rows: Iterator[dict[str, Any]], file: IO[bytes], forms: Collection[str]) -> int:
    batch = list(islice(rows, _ROWS_AT_ONCE))
    columns = _COMMON_COLUMNS | {name: kind for form in forms for name, kind in _COLUMNS[form].items()}
    if any("ranked" in row for row in batch):
        columns["ranked"] = pa.list_(pa.string())
    if any(map(_has_calls, batch)):
        columns |= _COLUMNS_WITH_CALLS
    count = 0
    with pyarrow.parquet.ParquetWriter(file, pa.schema(columns)) as writer:
        while batch:
            if "tools" not in columns and any(map(_has_calls, batch)):
                raise InputError("only the later episodes have native calls; export them as .jsonl")
            writer.write_table(pa.Table.from_pylist(list(map(_with_json_text, batch)), writer.schema))
            count += len(batch)
            batch = list(islice(rows, _ROWS_AT_ONCE))
    return count


def _has_calls(row: dict[str, Any]) -> bool:
    return "tools" in row or any("tool_calls" in message for message in row.get("messages", ()))


def _with_json_text(row: dict[str, Any]) -> dict[str, Any]:
    if not _has_calls(row):
        return row
    messages = as_dicts(to_messages(row["messages"]), CallStyle(arguments_as_text=True))
    return row | {"messages": messages, "tools": msgspec.json.encode(row.get("tools", [])).decode()}
