"""Finding an output by its input's hash, in a temporary file, so that memory stays bounded."""

import sqlite3
from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

from lazaretto.storage.reuse.packs import Group

_MOST_AHEAD = 512

_SUPERSEDED = """
    DELETE FROM entries WHERE rowid IN (
        SELECT id FROM (
            SELECT entries.rowid AS id,
                row_number() OVER (PARTITION BY hash ORDER BY at DESC, entries.rowid DESC) AS age
            FROM entries JOIN origins ON origins.rowid = origin
            WHERE hash IN (SELECT hash FROM entries GROUP BY hash HAVING count(*) > 1)
        ) WHERE age > 1
    )
"""


class Origin(NamedTuple):
    """The job that paid for an output, and about what it paid."""

    job: str
    usd: float
    ms: float


class ReuseIndex:
    """All that was known under a name when one run of a stage began."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._db = db = sqlite3.connect("", check_same_thread=False)
        db.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE entries (hash, output, origin); "
            "CREATE TABLE origins (job, usd, ms, at);"
        )
        for group in groups:
            facts = group.job, group.usd, group.ms, group.at
            origin = db.execute("INSERT INTO origins VALUES (?, ?, ?, ?)", facts).lastrowid
            entries = zip(group.hashes, group.outputs, repeat(origin))
            db.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)
        db.execute("CREATE INDEX by_hash ON entries (hash)")
        db.execute(_SUPERSEDED)
        self.origin = lru_cache(1024)(self._origin)
        # Most inputs come in the order of last time. So while they do, entries are read ahead.
        self._ahead: dict[str, tuple[str, str | None, int]] = {}
        self._count = 1
        self._next = 0

    def find(self, input_hash: str) -> tuple[str, str | None, int] | None:
        """The hash, the output as a pack has it, and the number of its `origin`."""
        if found := self._ahead.get(input_hash):
            return found
        select = "SELECT rowid, hash, output, origin FROM entries WHERE hash = ?"
        if not (row := self._db.execute(select, (input_hash,)).fetchone()):
            return None
        at = row[0]
        if 0 <= at - self._next <= self._count:
            self._count = min(2 * self._count, _MOST_AHEAD)
            select = "SELECT hash, output, origin FROM entries WHERE rowid > ? AND rowid <= ?"
            self._ahead = {e[0]: e for e in self._db.execute(select, (at, at + self._count))}
            self._next = at + self._count + 1
        elif self._count == 1:
            self._next = at + 1
        else:  # One row that came from elsewhere need not be the end of the order.
            self._count //= 2
        return row[1:]  # type: ignore[no-any-return]

    def _origin(self, number: int) -> Origin:
        select = "SELECT job, usd, ms FROM origins WHERE rowid = ?"
        return Origin(*self._db.execute(select, (number,)).fetchone())

    def close(self) -> None:
        self._db.close()
