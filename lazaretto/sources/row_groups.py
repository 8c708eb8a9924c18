"""Reads a Parquet file from any row on, a few rows at a time. This needs pyarrow.

Some columns are converted to Python values here. Pyarrow's `to_pylist` gets a few of them wrong,
and gives others types that depend on whether pandas or pytz is installed.
"""

import base64
import io
import json
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq

from lazaretto.errors import UsageError
from lazaretto.sources.base import ERROR_COLUMN
from lazaretto.sources.nanoseconds import with_nanoseconds
from lazaretto.sources.text.raw import RawFile

# Makes the value of one of pyarrow's scalars, in which INT96 times were read as microseconds. It
# also gets the same scalar with those times read as nanoseconds.
Convert = Callable[[Any, Any], Any]

_NANOSECONDS_IN = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)


class Conversions:
    """Works out from a file's footer how its columns become Python values.

    Attributes:
        converters: The function for each column that needs one.
        int96: The columns that hold INT96 times.
        refused: For each column that has no Python values, what it holds and the way out.
    """

    def __init__(self, footer: Any, schema: Any) -> None:
        # Only the schema's text shows what a group of columns stands for.
        self._variants = re.findall(r"field_id=\S+ (.*) \(Variant\(", str(footer.schema))
        self._writer = footer.created_by or ""
        # INT96 has no time zone or unit, but pyarrow keeps those in a schema of its own.
        written = []
        with suppress(KeyError, ValueError, OSError, pa.ArrowException):
            data = base64.b64decode((footer.metadata or {})[b"ARROW:schema"])
            written = [*_leaves(pa.struct(pa.ipc.read_schema(pa.py_buffer(data))))]
        if len(written) != footer.num_columns:
            written = [None] * footer.num_columns
        self._leaves = zip(footer.schema, written, strict=True)
        self.converters: dict[str, Convert] = {}
        self.int96: set[str] = set()
        self.refused: dict[str, str] = {}
        for field in schema:
            if convert := self._of_field(field, field.name):
                self.converters[field.name] = convert

    def _of_field(self, field: Any, column: str) -> Convert | None:
        # An extension type is in the field's metadata until its library has registered it.
        metadata = field.metadata or {}
        is_extension = hasattr(field.type, "storage_type")
        name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
        name = field.type.extension_name if is_extension else name
        kind = _stored(field.type)
        is_group = pa.types.is_nested(kind)
        convert = self._of_nested(kind, column) if is_group else self._of_leaf(kind, column)
        if name == "pandas.period":
            self.refused[column] = "pandas periods. Write them with to_timestamp() or astype(str)"
        elif name == "pandas.interval":
            key = b"ARROW:extension:metadata"
            text = field.type.__arrow_ext_serialize__() if is_extension else metadata[key]
            closed = {"closed": json.loads(text)["closed"]}
            ends = convert or _as_py
            convert = lambda one, twin: ends(one, twin) | closed  # noqa: E731
        elif is_group and field.name in self._variants and "metadata: binary" in str(kind):
            self.refused[column] = "VARIANT values. Write them as JSON"
        if convert is None:
            return None
        if is_extension:
            return lambda one, twin: convert(one.value, twin.value) if one.is_valid else None
        return lambda one, twin: convert(one, twin) if one.is_valid else None

    def _of_nested(self, kind: Any, column: str) -> Convert | None:
        fields = [kind.field(index) for index in range(kind.num_fields)]
        found = [self._of_field(field, column) for field in fields]
        if not any(found):
            return None
        if pa.types.is_struct(kind):
            named = [(i, field.name, found[i] or _as_py) for i, field in enumerate(fields)]
            if len({name for _, name, _ in named}) < len(named):
                return _as_py  # which raises, where a dict would drop a field
            return lambda one, twin: {name: each(one[i], twin[i]) for i, name, each in named}
        item = found[0] or _as_py
        if pa.types.is_map(kind):
            return lambda one, twin: [(*e.values(),) for e in map(item, one.values, twin.values)]
        return lambda one, twin: [*map(item, one.values, twin.values)]

    def _of_leaf(self, kind: Any, column: str) -> Convert | None:
        leaf, written = next(self._leaves)
        is_duckdb = self._writer.startswith("DuckDB")
        if leaf.physical_type == "INT96":
            self.int96.add(column)
            zone, unit = getattr(written, "tz", None), getattr(written, "unit", None)
            by_pyarrow = self._writer.startswith("parquet-cpp")
            return lambda one, twin: _datetime(
                _int96(one.value, twin.value, by_pyarrow, unit), zone
            )
        if leaf.converted_type == "INTERVAL":
            return lambda one, _: _interval(one.as_py())
        scale = _NANOSECONDS_IN.get(getattr(kind, "unit", ""), 0)
        if pa.types.is_time(kind):
            # Other writers mark times as UTC that have no zone.
            is_utc = is_duckdb and "isAdjustedToUTC=true" in str(leaf.logical_type)
            return lambda one, _: _time(one.value * scale, UTC if is_utc else None)
        if pa.types.is_duration(kind) and scale == 1:
            return lambda one, _: with_nanoseconds(_delta(one.value), one.value % 1000)
        if pa.types.is_timestamp(kind) and (scale == 1 or kind.tz):
            zone = kind.tz
            if is_duckdb:
                return lambda one, _: _datetime(_finite(one.value) * scale, zone)
            return lambda one, _: _datetime(one.value * scale, zone)
        return None


def _stored(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _leaves(kind: Any) -> Iterator[Any]:
    kind = _stored(kind)
    if not kind.num_fields:
        yield getattr(kind, "value_type", kind)  # that of a categorical
    for index in range(kind.num_fields):
        yield from _leaves(kind.field(index).type)


def _as_py(scalar: Any, _: Any) -> Any:
    return scalar.as_py()


def _int96(micros: int, wrapped: int, by_pyarrow: bool, unit: str | None) -> int:
    """Return the nanoseconds since 1970, of which `wrapped` has only the lowest 64 bits."""
    rest = (wrapped - micros * 1000) % 2**64
    nanos = micros * 1000 + rest
    # Until version 23, pyarrow wrote a negative time of day before 1970, which it reads as 2**64
    # nanoseconds more. That gives a value which the unit that it was written from cannot have.
    too_far = not -(2**63) <= nanos < 2**63
    is_shifted = too_far if unit == "ns" else rest and (unit or too_far)
    return nanos - 2**64 if by_pyarrow and is_shifted else nanos


def _finite(count: int) -> int:
    if abs(count) == 2**63 - 1:
        raise OverflowError("infinity")
    return count


def _delta(nanos: int) -> timedelta:
    return timedelta(0, 0, nanos // 1000)


def _datetime(nanos: int, zone: str | None) -> Any:
    if zone:
        return with_nanoseconds((_UTC_EPOCH + _delta(nanos)).astimezone(_zone(zone)), nanos % 1000)
    return with_nanoseconds(_EPOCH + _delta(nanos), nanos % 1000)


@cache
def _zone(name: str) -> tzinfo | None:
    return datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else ZoneInfo(name)


def _time(nanos: int, zone: tzinfo | None) -> Any:
    if not 0 <= nanos < 86400 * 10**9:
        raise ValueError("a time of day must be from 00:00 to before 24:00")
    return with_nanoseconds((_EPOCH + _delta(nanos)).time().replace(tzinfo=zone), nanos % 1000)


def _interval(data: bytes) -> timedelta:
    months, days, milliseconds = struct.unpack("<3I", data)
    if months:
        raise ValueError(
            f"an interval of {months} months, {days} days and {milliseconds} ms has no fixed length"
        )
    return timedelta(days, milliseconds=milliseconds)


# Rows, and for each the end of a sentence on why it is a poison unit, if it is.
Batch = tuple[list[dict[str, Any]], list[str | None]]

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
        self._stream = _Stream(file)
        with self._own_errors(self._unreadable):
            self._footer = pq.read_metadata(self._stream)
            # In nanoseconds, an INT96 time wraps around outside the years 1677 to 2262.
            self._file = self._open("us")
            schema = self._file.schema_arrow
            self._conversions = Conversions(self._footer, schema)
        groups = range(self._footer.num_row_groups)
        self._sizes = [self._footer.row_group(group).num_rows for group in groups]
        self.count: int = sum(self._sizes)
        self._index = _range_index(schema, self.count)
        if not columns and ERROR_COLUMN in schema.names:
            columns = [name for name in schema.names if name != ERROR_COLUMN]
        self._names = columns or [*schema.names, *self._index]
        self._check_columns([*schema.names, *self._index])
        self._columns = columns and [name for name in columns if name not in self._index]
        self._is_plain = {*self._names}.isdisjoint([*self._conversions.converters, *self._index])

    def _open(self, int96_unit: str) -> Any:
        return pq.ParquetFile(
            self._stream,
            metadata=self._footer,
            buffer_size=min(_BUFFER, _ALL_BUFFERS // max(1, self._footer.num_columns)),
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )

    def rows(self) -> Iterator[dict[str, Any]]:
        return chain.from_iterable(rows for rows, _ in self.batches_after(0))

    def batches_after(self, passed: int) -> Iterator[Batch]:
        """Yield all but the first `passed` rows. The row groups before them are not read."""
        reached = 0
        for group, size in enumerate(self._sizes):
            if passed >= reached + size:
                reached += size
                continue
            for batch, twin in self._batches(group):
                if (skip := max(0, passed - reached)) < batch.num_rows:
                    yield self._rows(batch.slice(skip), twin.slice(skip), reached + skip)
                reached += batch.num_rows

    def with_errors(self, errors: dict[int, str]) -> bytes:
        """Return a Parquet file of the rows at these places, from 0, each with its error."""
        taken = []
        reached = 0
        for batch, _ in chain.from_iterable(map(self._batches, range(len(self._sizes)))):
            if here := [row for row in range(batch.num_rows) if reached + row in errors]:
                taken.append(batch.take(here))
            reached += batch.num_rows
        table = pa.Table.from_batches(taken).replace_schema_metadata()
        for name, values in self._index.items():
            table = table.append_column(name, [[values[place] for place in errors]])
        pq.write_table(
            table.append_column(ERROR_COLUMN, [[*errors.values()]]), file := io.BytesIO()
        )
        return file.getvalue()

    def _batches(self, group: int) -> Iterator[tuple[Any, Any]]:
        """Yield each batch with its twin, which has the INT96 columns in nanoseconds."""
        size = self._sizes[group]
        fitting = _BATCH_BYTES * size // max(1, self._footer.row_group(group).total_byte_size)
        int96 = [name for name in self._names if name in self._conversions.int96]

        def read(file: Any, columns: list[str] | None) -> Iterator[Any]:
            # On this thread, since the stream may be a socket of gevent's.
            for batch in file.iter_batches(
                max(1, min(fitting, _BATCH_ROWS)), [group], columns, use_threads=False
            ):
                # For "a.b", pyarrow also reads the field b of a column a.
                yield batch.select(columns) if columns else batch

        def damaged(why: str) -> UsageError:
            first = sum(self._sizes[:group]) + 1
            return UsageError(
                f"{self._name} cannot be read in the row group of rows {first} to "
                f"{first + size - 1} ({why}). If it is damaged, write or copy it again."
            )

        found = 0
        with self._own_errors(damaged):
            twins = read(self._open("ns"), int96) if int96 else iter(())
            for batch in read(self._file, self._columns):
                found += batch.num_rows
                yield batch, next(twins, batch)
        if found != size:
            raise damaged(f"{found} rows were found")

    def _rows(self, batch: Any, twin: Any, passed: int) -> Batch:
        faults: list[str | None] = [None] * batch.num_rows
        if self._is_plain:
            with suppress(*_NO_PYTHON_VALUE):
                return batch.to_pylist(), faults
        columns: list[Sequence[Any]] = []
        for name in self._names:
            if name in self._index:
                columns.append(self._index[name][passed : passed + batch.num_rows])
                continue
            twins = (twin if name in self._conversions.int96 else batch).column(name)
            convert = self._conversions.converters.get(name)
            columns.append(_values(name, batch.column(name), twins, convert, faults))
        rows = (dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True))
        return [*rows], faults

    @contextmanager
    def _own_errors(self, undecodable: Callable[[str], UsageError]) -> Iterator[None]:
        """Tell a file that cannot be fetched from one that pyarrow cannot decode."""
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if self._stream.error:
                raise self._stream.error from None
            if isinstance(error, MemoryError):
                raise
            raise undecodable(" ".join(str(error).split())[:200]) from None

    def _unreadable(self, why: str) -> UsageError:
        self._stream.seek(0)
        start = self._stream.read(4)
        if start == b"PAR1":
            fault = f"is cut short, damaged or still being written ({why}). Write it again"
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
        for name in self._names:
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
            if held := self._conversions.refused.get(name):
                raise UsageError(
                    f"{self._name} has no Python values for the column {name!r}, which holds "
                    f"{held}, or leave the column out with columns=."
                )


def _range_index(schema: Any, count: int) -> dict[str, range]:
    """Return by its name the index that pandas has stored as a range, and not as a column."""
    with suppress(LookupError, TypeError, ValueError):
        [index] = schema.pandas_metadata["index_columns"]
        values = range(index["start"], index["stop"], index["step"])
        # The metadata outlives a filter of the table. Then pandas ignores the range too.
        if index["name"] is not None and len(values) == count:
            name = str(index["name"])
            # As pandas names a stored index whose own name a column has.
            return {"__index_level_0__" if name in schema.names else name: values}
    return {}


def _values(
    name: str, array: Any, twins: Any, convert: Convert | None, faults: list[str | None]
) -> Sequence[Any]:
    """Return a column's values. Text stands in for one that Python cannot hold, with a fault."""
    if not convert:
        with suppress(*_NO_PYTHON_VALUE):
            return [*array.to_pylist()]
    values = []
    for index, (one, twin) in enumerate(zip(array, twins, strict=True)):
        try:
            values.append(convert(one, twin) if convert else one.as_py())
        except _NO_PYTHON_VALUE as error:
            values.append(_as_text(array.slice(index, 1)))
            faults[index] = faults[index] or _why(name, error)
    return values


def _as_text(value: Any) -> str:
    with suppress(*_NO_PYTHON_VALUE):
        return str(value.cast(pa.string())[0].as_py())
    with suppress(*_NO_PYTHON_VALUE):
        return " ".join(value.to_string().split())
    return f"<{value.type}>"


def _why(column: str, error: Exception) -> str:
    is_far = isinstance(error, OverflowError)
    cause = "infinity, or a time beyond the years 1 to 9999" if is_far else f"{error!s:.200}"
    return (
        f"has a value in the column {column!r} that Python cannot hold ({cause}). "
        "Correct it, or leave the column out with columns=."
    )
