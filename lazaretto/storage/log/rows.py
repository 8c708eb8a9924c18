"""A stage's units, read back from its checkpoints in order."""

import heapq
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from lazaretto.errors import CorruptLog
from lazaretto.model.events import Checkpoint, Settled, Span
from lazaretto.model.parts import Stage
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log

# Large values are fetched side by side, until those in hand come to this many bytes.
_AHEAD = 32 * 2**20

After = Sequence[int]


class Row(NamedTuple):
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


def rows(log: Log, name: str, after: After = (0, 0), *, outputs: bool = True) -> Iterator[Row]:
    """Every unit that the cursor has passed, after the record and the unit in `after`."""

    def read(piece: Piece) -> Any:
        wanted = outputs or isinstance(piece.stored, Span)
        return log.reader.values.read(piece.stored, piece.holder) if wanted else None

    for group in _groups(_pieces(log.reader, log.state, name, after)):
        large = sum(piece.stored.size > 0 for piece in group)
        values = overlapped(log.reader.store, read, group) if large > 1 else map(read, group)
        for (at, _, stored), value in zip(group, values, strict=True):
            if isinstance(stored, Settled):
                yield Row(stored.unit, stored.key, value, stored.outcome, at, stored.digest)
                continue
            digests = value.get("digests") or repeat("")
            for (number, key, output), digest in zip(in_span(stored, value), digests, strict=False):
                if number > after[1]:
                    yield Row(number, key, output, "done", at, digest)


def in_span(span: Span, columns: Any) -> Iterator[tuple[int, str, Any]]:
    numbers = columns.get("units") or range(span.first, span.last + 1)
    return zip(numbers, columns.get("keys") or map(str, numbers), columns["outputs"], strict=True)


def early_rows(log: Log, name: str) -> Iterator[Row]:
    """The units that are done, and that the cursor has not passed."""
    early = log.state.stages[name].early
    for seq in sorted({*early.values()}):
        for unit in (u for part in parts_of(log.reader.read(seq), name) for u in part.early):
            if early.get(unit.key) == seq:
                output = log.reader.values.read(unit, seq)
                yield Row(unit.unit, unit.key, output, "done", seq, unit.digest)


def outputs_in(log: Log, part: Checkpoint, seq: int, keys: Container[str]) -> dict[str, Any]:
    """Those of the units with these keys, from one checkpoint of record `seq`."""
    read = log.reader.values.read
    listed = (unit for unit in (*part.units, *part.early) if unit.outcome == "done")
    found = {unit.key: read(unit, seq) for unit in listed if unit.key in keys}
    if span := part.span:
        found |= {key: out for _, key, out in in_span(span, read(span, seq)) if key in keys}
    return found


def merged(shards: Sequence[Log], name: str, after: Sequence[After]) -> Iterator[tuple[int, Row]]:
    """The rows of a sharded stage in order, each with the number of its shard."""

    def of(number: int) -> Iterator[tuple[int, Row]]:
        if name in shards[number].state.stages:
            yield from ((number, row) for row in rows(shards[number], name, after[number]))

    return heapq.merge(*map(of, range(len(shards))), key=lambda pair: pair[1].unit)


def parts_of(record: Record, name: str) -> list[Checkpoint]:
    parts = record.event.parts if isinstance(record.event, Checkpoint) else []
    return [part for part in parts if part.stage == name]


def latest(log: Log, name: str) -> Settled | Span | None:
    """What holds the output that the stage saved last."""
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
    """What these records hold of the stage's units after the number `passed`."""
    for seq, part in ((record.seq, part) for record in found for part in parts_of(record, name)):
        for unit in (unit for unit in part.units if unit.unit > passed):
            late = stage.late.get(unit.unit)
            passed = unit.unit
            yield Piece(
                seq, late or seq, parts_of(reader.read(late), name)[0].units[0] if late else unit
            )
        if part.span and part.span.last > passed:
            passed = part.span.last
            yield Piece(seq, seq, part.span)


@lru_cache(maxsize=1)
def _shared_record(reader: LogReader, seq: int) -> Record:
    """A thousand steps may be in one record, and a resume asks for each in turn."""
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
