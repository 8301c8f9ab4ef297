"""Files of written responses, as `rollgym score` and the `script:` policy read them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rollgym.data.columns import SOURCE, pick, to_name
from rollgym.data.rows import read_rows
from rollgym.errors import InputError


class Response(NamedTuple):
    place: str
    task_id: str | None
    source: str | None
    written: str | list[str]


def read_responses(path: Path) -> Iterator[Response]:
    for row in read_rows(path):
        # An empty response is a response, so it must not be taken for a missing one.
        present = {key: [value] for key, value in row.fields.items()}
        [written] = pick(present, ("response",), [None])
        turns = written if isinstance(written, list) else [written]
        if not all(isinstance(turn, str) for turn in turns):
            raise InputError(f"{row.place}: `response` must be text or a list of texts, not {written!r:.60}")
        names = (pick(row.fields, ("task_id",)), pick(row.fields, SOURCE))
        task_id, source = (None if name is None else to_name(name) for name in names)
        yield Response(row.place, task_id, source, written)
