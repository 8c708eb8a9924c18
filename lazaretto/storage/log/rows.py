"""Reads a stage's units back from its checkpoints: all in order, or a few by number or by key."""

import heapq
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from pydantic_core import to_json

from lazaretto.errors import CorruptLog
from lazaretto.model.events import Checkpoint, Settled, Span
from lazaretto.model.parts import Stage
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.values import Values
from lazaretto.storage.log.writer import Log

# Large values are fetched side by side, until those in hand come to this many bytes.
_AHEAD = 32 * 2**20

After = Sequence[int]


class UnitRow(NamedTuple):
    """One unit's outcome, and where in the log it is."""

    unit: int
    key: str
    output: Any
    outcome: str
    # The record that gives its place in the order. With `unit`, a cursor to read on from.
    at: int
    # That of its item, or "" if the log has none.
    digest: str = ""


class Piece(NamedTuple):
    """A unit or a span of them. Record `at` gives its place, and `holder` has its output."""

    at: int
    holder: int
    stored: Settled | Span


def rows(log: Log, name: str, after: After = (0, 0), *, outputs: bool = True) -> Iterator[UnitRow]:
    """Yield every unit that the cursor has passed, after the record and the unit in `after`."""

    def read(piece: Piece) -> Any:
        wanted = outputs or isinstance(piece.stored, Span)
        return log.reader.values.read(piece.stored, piece.holder) if wanted else None

    for group in _groups(_pieces(log.reader, log.state, name, after)):
        large = sum(piece.stored.size > 0 for piece in group)
        values = overlapped(log.reader.store, read, group) if large > 1 else map(read, group)
        for (at, _, stored), value in zip(group, values, strict=True):
            if isinstance(stored, Settled):
                yield UnitRow(stored.unit, stored.key, value, stored.outcome, at, stored.digest)
                continue
            digests = value.get("digests") or repeat("")
            for (number, key, output), digest in zip(in_span(stored, value), digests, strict=False):
                if number > after[1]:
                    yield UnitRow(number, key, output, "done", at, digest)


def span_of(
    numbers: list[int],
    keys: list[str],
    digests: list[str],
    outputs: list[Any],
    values: Values,
    room: int,
) -> Span:
    """Return these units as a span. Above `room` bytes, its columns are stored beside it."""
    columns: dict[str, Any] = {"outputs": outputs}
    if any(digests):
        columns["digests"] = digests
    if numbers[-1] - numbers[0] >= len(numbers):
        columns["units"] = numbers
    if keys != [f"{number}" for number in numbers]:
        columns["keys"] = keys
    stored = vars(values.keep(columns, room))
    return Span(first=numbers[0], last=numbers[-1], count=len(numbers), **stored)


def in_span(span: Span, columns: Any) -> Iterator[tuple[int, str, Any]]:
    numbers = columns.get("units") or range(span.first, span.last + 1)
    return zip(numbers, columns.get("keys") or map(str, numbers), columns["outputs"], strict=True)


def early_rows(log: Log, name: str) -> Iterator[UnitRow]:
    """Yield the units that are done, and that the cursor has not passed."""
    early = log.state.stages[name].early
    for seq in sorted({*early.values()}):
        for unit in (u for part in parts_of(log.reader.read(seq), name) for u in part.early):
            if early.get(unit.key) == seq:
                output = log.reader.values.read(unit, seq)
                yield UnitRow(unit.unit, unit.key, output, "done", seq, unit.digest)


def outputs_in(log: Log, part: Checkpoint, seq: int, keys: Container[str]) -> dict[str, Any]:
    """Return the outputs of the units with these keys, from one checkpoint of record `seq`."""
    read = log.reader.values.read
    listed = (unit for unit in (*part.units, *part.early) if unit.outcome == "done")
    found = {unit.key: read(unit, seq) for unit in listed if unit.key in keys}
    if span := part.span:
        found |= {key: out for _, key, out in in_span(span, read(span, seq)) if key in keys}
    return found


def merged(
    shards: Sequence[Log], name: str, after: Sequence[After]
) -> Iterator[tuple[int, UnitRow]]:
    """Return the rows of a sharded stage in order, each with the number of its shard."""

    def of(number: int) -> Iterator[tuple[int, UnitRow]]:
        if name in shards[number].state.stages:
            yield from ((number, row) for row in rows(shards[number], name, after[number]))

    return heapq.merge(*map(of, range(len(shards))), key=lambda pair: pair[1].unit)


def parts_of(record: Record, name: str) -> list[Checkpoint]:
    parts = record.event.parts if isinstance(record.event, Checkpoint) else []
    return [part for part in parts if part.stage == name]


def latest(log: Log, name: str) -> Settled | Span | None:
    """Return the unit or span that holds the output which the stage saved last."""
    stage = log.state.stages.get(name)
    if not (stage and stage.latest):
        return None
    parts = parts_of(_shared_record(log.reader, stage.latest), name)
    held = (each for part in parts for each in (*part.units, part.span) if each)
    return [each for each in held if isinstance(each, Span) or each.outcome == "done"][-1]


def latest_output(log: Log, name: str) -> tuple[int, Any] | None:
    """Return that output with its unit's number, unless it would be slow or impossible to read."""
    with suppress(CorruptLog):
        if (stored := latest(log, name)) and stored.size < 2**20:
            data = log.reader.values.read(stored, 0)
            if isinstance(stored, Span):
                return stored.last, data["outputs"][-1]
            return stored.unit, data
    return None


def _pieces(reader: LogReader, state: JobState, name: str, after: After) -> Iterator[Piece]:
    stage = state.stages[name]
    if stage.first == stage.last:
        found: Iterable[Record] = [_shared_record(reader, stage.last)]
    else:
        found = reader.scan(state, max(stage.first, after[0]), stage.last)
    yield from pieces_in(found, reader, stage, name, after[1])


def pieces_in(
    found: Iterable[Record], reader: LogReader, stage: Stage, name: str, passed: int
) -> Iterator[Piece]:
    """Yield what these records hold of the stage's units after the number `passed`."""
    for seq, part in ((record.seq, part) for record in found for part in parts_of(record, name)):
        for unit in (unit for unit in part.units if unit.unit > passed):
            done_at = stage.late.get(unit.unit)
            passed = unit.unit
            yield Piece(
                seq,
                done_at or seq,
                parts_of(reader.read(done_at), name)[0].units[0] if done_at else unit,
            )
        if part.span and part.span.last > passed:
            passed = part.span.last
            yield Piece(seq, seq, part.span)


@lru_cache(maxsize=1)
def _shared_record(reader: LogReader, seq: int) -> Record:
    """Read a record once, since a resume may ask for each of a thousand steps in it."""
    return reader.read(seq)


def _groups(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        # Parsed, a span of small outputs takes many times the room of its JSON.
        size += piece.stored.size * (32 if isinstance(piece.stored, Span) else 1)
        if not size or size >= _AHEAD or len(group) == 32:
            yield group
            group = []
            size = 0
    yield group


# Records read at a time: just enough for the reader to ask for their segment first.
_WINDOW = 66
# So few records are read through, sooner than halved again.
_NEAR = 8


class Located(NamedTuple):
    """A unit that is done. Its output is read only when it is asked for."""

    unit: int
    key: str
    log: Log
    holder: int
    # None for a unit of a span, whose output has come with its key and is `value`.
    stored: Settled | None
    value: Any = None

    @property
    def size(self) -> int:
        """Return the bytes of an output that has an object to itself, and else 0."""
        return self.stored.size if self.stored else 0

    def read(self) -> Any:
        return self.log.reader.values.read(self.stored, self.holder) if self.stored else self.value


def done_after(log: Log, name: str, after: int) -> Iterator[Located]:
    """Yield in order the units that are done and whose numbers are above `after`."""
    stage = log.state.stages[name]
    if after < stage.cursor.unit:
        yield from _done_in(_records(log, _seek(log, name, after), stage.last), log, name, after)
    yield from (each for each in done_early(log, name) if each.unit > after)


def done_early(log: Log, name: str) -> Iterator[Located]:
    """Yield in order the units that are done and that the cursor has not passed."""
    early = log.state.stages[name].early
    seqs = early.values()
    records = log.reader.scan(log.state, min(seqs), max(seqs)) if early else ()
    found = (each for record in records for each in _early_in(record, log, name))
    yield from sorted(found, key=lambda each: each.unit)


def done_with_key(log: Log, name: str, key: str) -> Located | None:
    """Find the finished unit with this key.

    No index has the keys, so this may go through every record of the stage.
    """
    stage = log.state.stages[name]
    if key in stage.early:
        found = _early_in(log.reader.read(stage.early[key]), log, name)
    else:
        # A span keeps its keys beside its outputs, which may be outside its record.
        signs = b'"key":' + to_json(key), b'"span":'
        records = log.reader.scan(log.state, stage.first, stage.last, holding=signs)
        found = _done_in(records, log, name, 0, key)
    return next((each for each in found if each.key == key), None)


def _done_in(
    records: Iterable[Record], log: Log, name: str, after: int, only: str | None = None
) -> Iterator[Located]:
    for _, holder, stored in pieces_in(records, log.reader, log.state.stages[name], name, after):
        if not isinstance(stored, Settled):
            for unit, key, value in in_span(stored, log.reader.values.read(stored, holder)):
                if unit > after and only in (None, key):
                    yield Located(unit, key, log, holder, None, value)
        elif stored.outcome == "done":
            yield Located(stored.unit, stored.key, log, holder, stored)


def _early_in(record: Record, log: Log, name: str) -> Iterator[Located]:
    early = log.state.stages[name].early
    for unit in (unit for part in parts_of(record, name) for unit in part.early):
        if early.get(unit.key) == record.seq:
            yield Located(unit.unit, unit.key, log, record.seq, unit)


def _seek(log: Log, name: str, after: int) -> int:
    """Find a record shortly before the first whose cursor is past unit `after`.

    Cursors only grow.
    """
    stage = log.state.stages[name]
    low = stage.first
    high = stage.last
    while after and high - low > _NEAR:
        middle = (low + high) // 2
        own = (record for record in _records(log, middle, high - 1) if parts_of(record, name))
        record = next(own, None)
        if record and parts_of(record, name)[-1].cursor.unit <= after:
            low = record.seq + 1
        else:
            high = middle
    return low


def _records(log: Log, first: int, last: int) -> Iterator[Record]:
    """Yield records in growing batches, for a reader who may stop at the first.

    `scan` would fetch thousands ahead.
    """
    count = 1
    while first <= last:
        yield from log.reader.scan(log.state, first, min(first + count - 1, last))
        first += count
        count = min(count * 4, _WINDOW)
