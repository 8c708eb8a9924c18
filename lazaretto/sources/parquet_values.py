"""The Python values of those Parquet columns that pyarrow's `to_pylist` does not give rightly.

It gets some of them wrong, and gives others types that depend on whether pandas or pytz is
installed.
"""

import base64
import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from lazaretto.sources.nanoseconds import with_nanoseconds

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
        import pyarrow as pa  # It is an extra.

        self._pa = pa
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
        is_group = self._pa.types.is_nested(kind)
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
        if self._pa.types.is_struct(kind):
            named = [(i, field.name, found[i] or _as_py) for i, field in enumerate(fields)]
            if len({name for _, name, _ in named}) < len(named):
                return _as_py  # which raises, where a dict would drop a field
            return lambda one, twin: {name: each(one[i], twin[i]) for i, name, each in named}
        item = found[0] or _as_py
        if self._pa.types.is_map(kind):
            return lambda one, twin: [(*e.values(),) for e in map(item, one.values, twin.values)]
        return lambda one, twin: [*map(item, one.values, twin.values)]

    def _of_leaf(self, kind: Any, column: str) -> Convert | None:
        leaf, written = next(self._leaves)
        types = self._pa.types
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
        if types.is_time(kind):
            # Other writers mark times as UTC that have no zone.
            is_utc = is_duckdb and "isAdjustedToUTC=true" in str(leaf.logical_type)
            return lambda one, _: _time(one.value * scale, UTC if is_utc else None)
        if types.is_duration(kind) and scale == 1:
            return lambda one, _: with_nanoseconds(_delta(one.value), one.value % 1000)
        if types.is_timestamp(kind) and (scale == 1 or kind.tz):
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
