"""Streams the rows of a Parquet file."""

import gzip
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow
import pyarrow.parquet

from rollgym.errors import InputError, first_line

_BATCH_ROWS, _BATCH_BYTES = 256, 4 << 20


class ParquetRows:
    def __init__(self, data: Any) -> None:
        self._data, self.place = data, "row 1"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            with ExitStack() as stack:
                source = self._data
                if isinstance(source, gzip.GzipFile):  # Parquet is read from its end
                    shutil.copyfileobj(self._data, source := stack.enter_context(tempfile.TemporaryFile()))
                rows = (row for batch in batches(source) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    self.place = f"row {number}"
                    yield row
        except pyarrow.ArrowException as error:
            raise InputError(f"not a readable Parquet file: {first_line(error)}") from None


def batches(source: Any) -> Iterator[Any]:
    """Of a few megabytes, or one row, since a row may hold 100 MB of tests."""
    # Without a buffer, a whole row group is read at once.
    with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            sizes = file.metadata.row_group(group)
            fitting = _BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)
            yield from file.iter_batches(min(max(fitting, 1), _BATCH_ROWS), [group], use_threads=False)
