"""A job's whole log in words, a page at a time."""

from collections.abc import Iterable
from itertools import chain, groupby
from typing import NamedTuple

from lazaretto.formatting.records import RecordLine, lines
from lazaretto.storage.log.reader import LogReader


class LogPage(NamedTuple):
    """The lines of the records from `first` to `last`, of the `total` that the log has."""

    lines: list[RecordLine]
    first: int
    last: int
    total: int


def log_page(reader: LogReader, size: int, *, start: int = 1, end: int | None = None) -> LogPage:
    """About `size` lines, from record `start` on, or else up to record `end`."""
    total = reader.last_seq()
    if end is None and start <= total:
        found = _filling(size, _records(reader, start, min(start + size - 1, total)))
    else:
        end = total if end is None else min(max(1, end), total)
        backwards = [*_records(reader, max(1, end - size + 1), end)][::-1]
        found = _filling(size, backwards)[::-1]
    return LogPage([*chain(*found)], int(found[0][0].seq), int(found[-1][0].seq), total)


def _records(reader: LogReader, first: int, last: int) -> Iterable[list[RecordLine]]:
    told = lines(reader.flat_records(first - 1, last=last), fold=False)
    return ([*record] for _, record in groupby(told, lambda line: line.seq))


def _filling(size: int, records: Iterable[list[RecordLine]]) -> list[list[RecordLine]]:
    """A record can have hundreds of lines, and a page ends only between two records."""
    taken = []
    for record in records:
        taken.append(record)
        size -= len(record)
        if size <= 0:
            break
    return taken
