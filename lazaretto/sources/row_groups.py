"""Reading a Parquet file from any row on, a few rows at a time. This needs pyarrow."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lazaretto.errors import UsageError
from lazaretto.sources.text.raw import RawFile

# A row, and the end of a sentence on why it is a poison unit.
Row = tuple[dict[str, Any], str | None]

# Few, since the footer does not show how large a value is that many rows share.
_BATCH_ROWS = 256
_BATCH_BYTES = 4 * 2**20
# For each column. Without a buffer, pyarrow reads all that a row group has of the column at once.
_BUFFER = 2**20
_ALL_BUFFERS = 64 * 2**20
_NO_PYTHON_VALUE = (ValueError, OverflowError, KeyError, pa.ArrowException)


class _Stream:
    """The file as pyarrow reads it. It keeps its own error, which pyarrow may report as damage."""

    closed = False

    def __init__(self, file: RawFile) -> None:
        self._bytes = file.ranges()
        self.seek = self._bytes.seek
        self.tell = self._bytes.tell
        self.error: BaseException | None = None

    def read(self, length: int) -> bytes:
        try:
            return self._bytes.read(length)
        except BaseException as error:
            self.error = error
            raise


class RowGroups:
    """One open Parquet file, of which only the footer has been read.

    Attributes:
        count: how many rows it has.
    """

    def __init__(self, file: RawFile, name: str, columns: list[str] | None) -> None:
        self._name = name
        self._columns = columns
        self._stream = _Stream(file)
        try:
            with self._own_errors():
                self._footer = pq.read_metadata(self._stream)
                share = _ALL_BUFFERS // max(1, self._footer.num_columns)
                self._file = pq.ParquetFile(
                    self._stream,
                    metadata=self._footer,
                    buffer_size=min(_BUFFER, share),
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                names = self._file.schema_arrow.names
        except _Undecodable as error:
            raise self._unreadable(error) from None
        self._check_columns(names)
        groups = range(self._footer.num_row_groups)
        self._sizes = [self._footer.row_group(group).num_rows for group in groups]
        self.count: int = sum(self._sizes)

    def rows_after(self, passed: int) -> Iterator[Row]:
        """All but the first `passed` rows. The row groups before them are not read."""
        for group, size in enumerate(self._sizes):
            if passed >= size:
                passed -= size
                continue
            for batch in self._batches(group):
                if passed < batch.num_rows:
                    yield from _rows(batch.slice(passed))
                passed = max(0, passed - batch.num_rows)

    def _batches(self, group: int) -> Iterator[Any]:
        size = self._sizes[group]
        fitting = _BATCH_BYTES * size // max(1, self._footer.row_group(group).total_byte_size)
        found = 0
        try:
            with self._own_errors():
                # On this thread, since the stream may be a socket of gevent's.
                for batch in self._file.iter_batches(
                    max(1, min(fitting, _BATCH_ROWS)), [group], self._columns, use_threads=False
                ):
                    found += batch.num_rows
                    # For "a.b", pyarrow also reads the field b of a column a.
                    yield batch.select(self._columns) if self._columns else batch
            if found != size:
                raise _Undecodable(f"{found} rows were found")
        except _Undecodable as error:
            first = sum(self._sizes[:group]) + 1
            raise UsageError(
                f"{self._name} cannot be read in the row group of rows {first} to "
                f"{first + size - 1} ({error}). If it is damaged, write or copy it again."
            ) from None

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        """Tells a file that cannot be fetched from one that pyarrow cannot decode."""
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if self._stream.error:
                raise self._stream.error from None
            if isinstance(error, MemoryError):
                raise
            raise _Undecodable(" ".join(str(error).split())[:200]) from None

    def _unreadable(self, error: Exception) -> UsageError:
        self._stream.seek(0)
        start = self._stream.read(4)
        if start == b"PAR1":
            fault = f"is cut short, damaged or still being written ({error}). Write it again"
        elif start == b"PARE":
            fault = "is encrypted. Give a copy that is not"
        elif start.startswith(b"\x1f\x8b"):
            fault = "is not a Parquet file but a gzip file. Unpack it first"
        elif start:
            fault = "is not a Parquet file. For text, use sources.csv, jsonl or lines"
        else:
            fault = "is empty, and so not a Parquet file. Write it again"
        return UsageError(f"{self._name} {fault}.")

    def _check_columns(self, names: list[str]) -> None:
        times = Counter(names)
        for name in self._columns or names:
            if not times[name]:
                known = ", ".join(map(repr, names[:50])) + (", ..." if names[50:] else "")
                raise UsageError(
                    f"{self._name} has no column {name!r}. Give columns= some of these: {known}."
                )
            if times[name] > 1:
                raise UsageError(
                    f"{self._name} has {times[name]} columns named {name!r}, and a row could hold "
                    "only one. Rename them, or leave them out with columns=."
                )


class _Undecodable(Exception):
    """What pyarrow has against some bytes of the file."""


def _rows(batch: Any) -> Iterator[Row]:
    try:
        return zip(batch.to_pylist(), repeat(None))
    except _NO_PYTHON_VALUE:
        columns = [*zip(batch.schema.names, batch.columns, strict=True)]
        return (_row(columns, index) for index in range(batch.num_rows))


def _row(columns: list[tuple[str, Any]], index: int) -> Row:
    """A value that Python cannot hold poisons its row, where text stands in for it."""
    row = {}
    fault = None
    for name, values in columns:
        try:
            row[name] = values[index].as_py()
        except _NO_PYTHON_VALUE as error:
            row[name] = _as_text(values.slice(index, 1))
            fault = fault or _why(name, error)
    return row, fault


def _as_text(value: Any) -> str:
    with suppress(*_NO_PYTHON_VALUE):
        return str(value.cast(pa.string())[0].as_py())
    with suppress(*_NO_PYTHON_VALUE):
        return " ".join(value.to_string().split())
    return f"<{value.type}>"


def _why(column: str, error: Exception) -> str:
    if "nanosecond" in str(error).lower():
        return (
            f"has nanoseconds in the column {column!r}, which Python's own types would lose. "
            "Install pandas, write the column in microseconds, or leave it out with columns=."
        )
    return (
        f"has a value in the column {column!r} that Python cannot hold ({error!s:.200}). "
        "Correct it, or leave the column out with columns=."
    )
