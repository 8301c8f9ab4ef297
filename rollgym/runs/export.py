"""Chooses episodes, and writes them as a data set: their exact ids, their chat messages, or both."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from math import inf
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet
from msgspec.structs import replace

from rollgym.core.records import MAIN_ROLE
from rollgym.core.task import Message, to_messages
from rollgym.core.thoughts import CLOSE, OPEN, THINK_TAGS
from rollgym.errors import InputError
from rollgym.formats.template import CallStyle, as_dicts
from rollgym.rollout.roles import played_roles
from rollgym.rollout.segments import EpisodeSequence
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import turns_of
from rollgym.runs.integrity import require_sampled_ids
from rollgym.runs.output import check_holds_no_other_data, gzip_if_named, open_output

_ROWS_AT_ONCE = 512
# The label that PyTorch's cross-entropy leaves out, and so transformers and TRL do.
_NO_LABEL = -100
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
        "labels": pa.list_(pa.int32()),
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
#: What a graded episode is chosen by.
Merit = Callable[[Trajectory], float]


class Written(NamedTuple):
    episodes: int
    rows: int


def write_examples(read: Callable[[], Iterable[Trajectory]], path: Path, forms: Collection[str]) -> Written:
    """Write a row for each sequence of each episode, but for an untrained role's. No empty file is written.

    `forms` holds "ids", "messages" or both. `read` is called twice, since all rows need the same columns.
    """
    name = path.name.lower()
    if not name.endswith((".parquet", ".jsonl", ".jsonl.gz")):
        raise InputError(f"{path}: an export is named .parquet, .jsonl or .jsonl.gz")
    check_holds_no_other_data(path)
    episodes, numbered, has_roles = set(), False, False
    for record in read():
        roles = [sequence.role for sequence in record.sequences]
        numbered, has_roles = numbered or len(roles) > 1, has_roles or set(roles) != {MAIN_ROLE}
        episodes.add((record.key, record.step, record.group))  # which may come once for each role
    rows = (row for record in read() for row in _rows(record, forms, numbered, has_roles))
    with open_output(path) as file:
        if name.endswith(".parquet"):
            count = _write_parquet(rows, file, forms)
        else:
            count = _write_lines(rows, file, path)
        if not count:
            raise InputError("no episode passes the filters, so nothing was written")
    return Written(len(episodes), count)


def _rows(
    record: Trajectory, forms: Collection[str], numbered: bool, has_roles: bool
) -> Iterator[dict[str, Any]]:
    common = {name: getattr(record, name) for name in _COMMON_COLUMNS}
    if "ids" in forms and record.is_text:
        raise InputError("a chat API played this run, so it has no token ids; export it --as messages")
    if "ids" in forms:
        require_sampled_ids(record)
    for number, sequence in enumerate(record.sequences):
        if not sequence.trained or (record.later_sequences and not sequence.segments):
            continue
        row = common | {"sequence": number} if numbered else dict(common)
        if has_roles:
            row["role"] = sequence.role
        if "ids" in forms:
            row |= _ids(sequence)
        if "messages" in forms:
            row |= _messages(sequence, record.task_id)
        last = sequence.segments[-1] if sequence.segments else None
        if last and last.origin == "policy" and (beam := last.ranked):
            row["ranked"] = [text for text, _ in beam]
        yield row


def _ids(sequence: EpisodeSequence) -> dict[str, Any]:
    prompt_length = len(sequence.prompt_ids)
    ids, mask = sequence.prompt_ids + sequence.response_ids, [0] * prompt_length + sequence.loss_mask
    logprobs = [0.0] * prompt_length + sequence.logprobs
    return {
        "input_ids": ids,
        "labels": [token if trained else _NO_LABEL for token, trained in zip(ids, mask, strict=True)],
        "prompt_length": prompt_length,
        "loss_mask": mask,
        "logprobs": [logprob if trained else 0.0 for logprob, trained in zip(logprobs, mask, strict=True)],
    }


def _messages(sequence: EpisodeSequence, task_id: str) -> dict[str, Any]:
    if sequence.prompt and not sequence.messages:
        raise InputError(f"task {task_id} came as a rendered prompt, so it can be exported only as ids")
    turns = list(map(_with_opened_thought, turns_of(sequence.segments, structured=True)))
    prompt = list(sequence.messages)
    if sequence.cause and turns and prompt[-1].role == "assistant":  # which the first turn continues
        turns[0] = replace(turns[0], content=prompt.pop().content + turns[0].content)
    row: dict[str, Any] = {"messages": as_dicts((*prompt, *turns), CallStyle())}
    return row | {"tools": list(sequence.tools)} if sequence.tools else row


def _with_opened_thought(turn: Message) -> Message:
    """Gives a closed thought its opening tag, which the template may have written."""
    if turn.role != "assistant":
        return turn
    text = turn.content.strip()
    thought = text.removeprefix(OPEN).lstrip()
    first = next(THINK_TAGS.thoughts(thought, False), None)
    closed = CLOSE in thought.partition(OPEN)[0] if text.startswith(OPEN) else first and not first.opened
    return replace(turn, content=f"{OPEN}\n{thought}" if closed else thought)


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
    if any("sequence" in row for row in batch):
        columns["sequence"] = pa.int64()
    if any("role" in row for row in batch):
        columns["role"] = pa.string()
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


def merit_of(episode: Trajectory, metric: str | None) -> float:
    """By default, the reward before any shape: a penalty for length does not make an answer wrong."""
    assert episode.reward is not None and episode.reward_parts is not None
    if not metric:
        return episode.reward_parts.unshaped
    values = episode.metrics | {"reward": episode.reward}
    if metric not in values:
        raise InputError(f"{episode.label} has no metric {metric!r}; it has {', '.join(values)}")
    return values[metric]


def best_of_each_task(
    read: Callable[[], Iterable[Trajectory]], merit: Merit, most: int | None, *, distinct: bool
) -> Iterator[Trajectory]:
    """Up to `most` episodes of each task, by merit, then reward, then sample. `read` is called twice.

    With `distinct`, episodes in which the policy wrote the same text count as one.
    """
    candidates: defaultdict[tuple[str, ...], list[tuple[tuple[float, float], int, int, bytes]]] = defaultdict(
        list
    )
    for place, record in enumerate(read()):
        rank = (inf, inf) if record.reward is None else (-merit(record), -record.reward)
        role = record.role if len(played_roles(record)) == 1 else MAIN_ROLE
        candidates[record.source, record.task_id, role].append((rank, record.sample, place, _digest(record)))
    chosen: set[int] = set()
    for episodes in candidates.values():
        first_places: dict[object, int] = {}
        for _, _, place, digest in sorted(episodes):
            first_places.setdefault(digest if distinct else place, place)
        chosen.update(list(first_places.values())[:most])
    return (record for place, record in enumerate(read()) if place in chosen)


def _digest(record: Trajectory) -> bytes:
    written = [segment.text for segment in record.all_segments if segment.origin == "policy"]
    return hashlib.blake2b(ascii(written).encode(), digest_size=16).digest()
