"""Finding a few of a stage's units, by number or by key, without reading the others' outputs."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json

from lazaretto.model.events import Settled
from lazaretto.model.records import Record
from lazaretto.storage.log.rows import in_span, parts_of, pieces_in
from lazaretto.storage.log.writer import Log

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
        """The bytes of an output that has an object to itself, and else 0."""
        return self.stored.size if self.stored else 0

    def read(self) -> Any:
        return self.log.reader.values.read(self.stored, self.holder) if self.stored else self.value


def done_after(log: Log, name: str, after: int) -> Iterator[Located]:
    """In order, the units that are done and whose numbers are above `after`."""
    stage = log.state.stages[name]
    if after < stage.cursor.unit:
        yield from _done_in(_records(log, _seek(log, name, after), stage.last), log, name, after)
    yield from (each for each in done_early(log, name) if each.unit > after)


def done_early(log: Log, name: str) -> Iterator[Located]:
    """In order, those that are done and that the cursor has not passed."""
    early = log.state.stages[name].early
    seqs = early.values()
    records = log.reader.scan(log.state, min(seqs), max(seqs)) if early else ()
    found = (each for record in records for each in _early_in(record, log, name))
    yield from sorted(found, key=lambda each: each.unit)


def done_with_key(log: Log, name: str, key: str) -> Located | None:
    """No index has the keys, so this may go through every record of the stage."""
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
    """A record shortly before the first whose cursor is past unit `after`. Cursors only grow."""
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
    """As `scan`, which fetches thousands ahead, for a reader who may stop at the first."""
    count = 1
    while first <= last:
        yield from log.reader.scan(log.state, first, min(first + count - 1, last))
        first += count
        count = min(count * 4, _WINDOW)
