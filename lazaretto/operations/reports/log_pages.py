"""A job's whole log in words, a page at a time."""

from collections.abc import Iterable
from itertools import chain, groupby
from typing import NamedTuple

from lazaretto.formatting.records import RecordLine, lines
from lazaretto.quarantine.patches import with_changes
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions


class LogPage(NamedTuple):
    """The lines of the records from `first` to `last`, of the `total` that the log has."""

    lines: list[RecordLine]
    first: int
    last: int
    total: int


def log_page(
    log: Log, code: Definitions, size: int, *, start: int = 1, end: int | None = None
) -> LogPage:
    """About `size` lines, from record `start` on, or else up to record `end`."""
    total = log.reader.last_seq()
    if end is None and start <= total:
        found = _filling(size, _records(log, code, start, min(start + size - 1, total)))
    else:
        end = total if end is None else min(max(1, end), total)
        backwards = [*_records(log, code, max(1, end - size + 1), end)][::-1]
        found = _filling(size, backwards)[::-1]
    return LogPage([*chain(*found)], int(found[0][0].seq), int(found[-1][0].seq), total)


def _records(log: Log, code: Definitions, first: int, last: int) -> Iterable[list[RecordLine]]:
    records = log.reader.flat_records(first - 1, last=last)
    told = lines(with_changes(log, code, records), fold=False)
    return ([*record] for _, record in groupby(told, lambda line: line.seq))


def _filling(size: int, records: Iterable[list[RecordLine]]) -> list[list[RecordLine]]:
    """Take whole records until they have `size` lines. One record can have hundreds."""
    taken = []
    for record in records:
        taken.append(record)
        size -= len(record)
        if size <= 0:
            break
    return taken
