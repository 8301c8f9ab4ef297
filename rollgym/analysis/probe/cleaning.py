"""Copies task files into one, without some of their rows."""

import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

import msgspec

from rollgym.core.task import FOLDER, TaskKey
from rollgym.data.arrow_rows import batches
from rollgym.data.columns import ID, SOURCE, find
from rollgym.data.files import TaskFiles
from rollgym.data.paths import suffix
from rollgym.data.rows import read_rows
from rollgym.errors import InputError, RollgymError
from rollgym.runs.output import check_output, gzip_if_named, open_output

log = logging.getLogger(__name__)
_CHANGED = "a task file changed while it was being probed; run the command again"


class CleanCopy:
    """A copy of task files without some of their rows, to be written to `out`.

    It checks `out` when it is made, so that a long probe does not end in a refusal.
    """

    def __init__(
        self, files: TaskFiles, out: Path, other_inputs: Any = (), *, same_ids: bool = False
    ) -> None:
        """With `same_ids`, a copy whose tasks would get other ids or sources is refused."""
        paths = self._paths = files.paths
        self._files, self._out = files, out
        self._parquet = suffix(out) == ".parquet"
        check_output(out, (paths, other_inputs))
        if not out.name.lower().endswith((".jsonl", ".jsonl.gz", ".parquet")):
            raise InputError(f"{out}: a clean copy is named .jsonl, .jsonl.gz or .parquet")
        folder = next(parent for parent in out.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {out}: {folder} is not a writable folder")
        if self._parquet:
            self._schema = _common_schema(paths, out, same_ids)
            self._refuse_lost_base()

    def _refuse_lost_base(self) -> None:
        """The rows that show that indexes start at 1 may be dropped, and the schema has no room to say so."""
        rows = (row for path in self._paths for row in self._files.rows(path))
        if "index_from_1" in self._schema.names or "index_from_1" in self._files.columns:
            return
        if any("index_from_1" in row.fields for row in rows):
            raise InputError(
                f"{self._out}: these answers are indexes from 1, which a Parquet copy of fewer rows might "
                "not show. Name a .jsonl file, which records it"
            )

    def write(self, keys: Sequence[TaskKey], dropped: Collection[TaskKey]) -> None:
        """Copy all but the `dropped` rows. `keys` names every row of the files, in order."""
        try:
            with open_output(self._out) as file:
                remaining = iter(keys)
                write_rows = self._write_parquet if self._parquet else self._write_lines
                write_rows(file, remaining, dropped)
                if next(remaining, None):
                    raise RollgymError(_CHANGED)
        except OSError as error:
            raise RollgymError(f"cannot write {self._out}: {error.strerror or error}") from None

    def _write_lines(self, file: IO[bytes], keys: Iterator[TaskKey], dropped: Collection[TaskKey]) -> None:
        with gzip_if_named(file, self._out) as sink:
            for row in (row for path in self._paths for row in self._files.rows(path)):
                [key] = _take(keys, 1)
                if key not in dropped:
                    line = json.dumps(_named(row.fields, key), default=msgspec.to_builtins)
                    sink.write(f"{line}\n".encode())

    def _write_parquet(self, file: IO[bytes], keys: Iterator[TaskKey], dropped: Collection[TaskKey]) -> None:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(file, self._schema) as writer:
            for path in self._paths:
                numbers = count()
                for batch in batches(path):
                    skipped = [self._files.was_skipped(path, n) for n in islice(numbers, len(batch))]
                    keep = [not skip and _take(keys, 1)[0] not in dropped for skip in skipped]
                    if any(keep):
                        writer.write_batch(batch.filter(keep))


def _take(keys: Iterator[TaskKey], count: int) -> list[TaskKey]:
    taken = list(islice(keys, count))
    if len(taken) < count:
        raise RollgymError(_CHANGED)
    return taken


def _named(fields: dict[str, Any], key: TaskKey) -> dict[str, Any]:
    """Add the row's source and id, where they came from the file's stem and the row's number."""
    if FOLDER in fields:  # trainers want a prompt
        fields = {"prompt": fields[FOLDER]} | fields
    names = zip((SOURCE, ID), key, strict=True)
    return fields | {columns[0]: value for columns, value in names if find(fields, columns) is None}


def _common_schema(paths: Sequence[Path], out: Path, same_ids: bool) -> Any:
    import pyarrow.parquet

    def refusal(reason: str) -> InputError:
        return InputError(f"cannot write {out} as Parquet, since {reason}; name a .jsonl file")

    schemas = []
    for path in paths:
        if path.suffix.lower() != ".parquet":
            raise refusal(f"{path} is not Parquet")
        next(read_rows(path), None)  # for its message about a damaged file
        schemas.append(pyarrow.parquet.read_schema(path))
        if not schemas[-1].equals(schemas[0]):
            raise refusal(f"{paths[0]} and {path} have different columns")
    columns = dict.fromkeys(schemas[0].names, True)
    if same_ids and not (find(columns, SOURCE) and find(columns, ID)):
        raise refusal("the rows lack an id or a source column, so the tasks would get other names")
    if find(columns, SOURCE) is None:
        if len(paths) > 1:
            raise refusal("the files have no source column, and their sources would merge")
        log.warning("%s has no source column, so %s is a new source; a .jsonl copy is not", paths[0], out)
    if find(columns, ID) is None:
        log.warning("%s has no id column, so row numbers shift in %s; a .jsonl copy keeps ids", paths[0], out)
    return schemas[0]
