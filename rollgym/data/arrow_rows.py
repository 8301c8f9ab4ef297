"""Streams the rows of a Parquet or Arrow file."""

import gzip
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any, Literal

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rollgym.data.columns import plain_name
from rollgym.data.json_rows import check_unique
from rollgym.errors import InputError, first_line

_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20


class ArrowRows:
    """`location` is the current row's number."""

    def __init__(self, data: Any, kind: Literal["Parquet", "Arrow"], answers: Collection[str]) -> None:
        """`answers` are the plain names of the columns whose numbers must keep the digits that were typed."""
        self._answers = answers
        self._data = data
        self._kind = kind
        self.location = "row 1"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        number = 0
        try:
            for batch in self._batches():
                check_unique(batch.schema.names)
                for row in self._as_typed(batch).to_pylist():
                    number += 1
                    self.location = f"row {number}"
                    yield row
        except pyarrow.ArrowException as error:
            raise InputError(f"not a readable {self._kind} file: {first_line(error)}") from None

    def _as_typed(self, batch: Any) -> Any:
        """Python would widen a 32-bit 0.1 to 0.10000000149. By way of text, it stays 0.1."""
        for position, column in enumerate(batch.schema):
            wide = _widened(column.type, pyarrow.float64())
            if wide != column.type and plain_name(column.name) in self._answers:
                texts = batch.column(position).cast(_widened(column.type, pyarrow.string()))
                batch = batch.set_column(position, column.name, texts.cast(wide))
        return batch

    def _batches(self) -> Iterator[Any]:
        with ExitStack() as stack:
            source = self._data
            if isinstance(source, gzip.GzipFile):  # these formats are read from their end
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(self._data, source)
                source.seek(0)
            yield from batches(source) if self._kind == "Parquet" else _arrow_batches(source)


def _widened(kind: Any, wide: Any) -> Any:
    """The type, with another in place of each 32-bit float in it."""
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_widened(field.type, wide)) for field in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(_widened(kind.value_type, wide)))
    return wide if pyarrow.types.is_float32(kind) else kind


def batches(source: Any) -> Iterator[Any]:
    """A Parquet file's rows, a few megabytes at a time."""
    # Without a buffer, a whole row group is read at once.
    with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            sizes = file.metadata.row_group(group)
            rows = _rows_in_a_batch(sizes.num_rows, sizes.total_byte_size)
            yield from file.iter_batches(rows, [group], use_threads=False)


def _arrow_batches(source: Any) -> Iterator[Any]:
    """From Arrow's file format, which is also Feather's, or its stream format, which `datasets` writes."""
    if source.peek(6).startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(source)
        stored = map(file.get_batch, range(file.num_record_batches))
    else:
        stored = pyarrow.ipc.open_stream(source)
    for batch in stored:
        rows = _rows_in_a_batch(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, rows):
            yield batch.slice(start, rows)


def _rows_in_a_batch(rows: int, size: int) -> int:
    """As few as one, since a row may hold 100 MB of tests."""
    fitting = _BATCH_BYTES * rows // max(size, 1)
    return min(max(fitting, 1), _BATCH_ROWS)
