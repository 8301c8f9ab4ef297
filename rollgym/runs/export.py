"""Writes episodes as training data."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rollgym.rollout.record import Record, restore
from rollgym.rollout.transcripts import turns_of


def write_examples(records: Iterable[Record], path: Path) -> int:
    """JSON lines with both chat messages and the exact ids. Returns how many."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w", encoding="ascii") as file:
            count = sum(bool(file.write(f"{json.dumps(_example(record))}\n")) for record in records)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return count


def _example(record: Record) -> dict[str, Any]:
    messages = (*record.messages, *turns_of(restore(record)))
    return {
        **{name: getattr(record, name) for name in ("task_id", "source", "sample", "reward")},
        "messages": [{"role": message.role, "content": message.content} for message in messages],
        "input_ids": record.prompt_ids + record.response_ids,
        "loss_mask": [0] * len(record.prompt_ids) + record.loss_mask,
    }
