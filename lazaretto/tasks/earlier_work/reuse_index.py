"""Finding an output by its input's hash, in a temporary file, so that memory stays bounded."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat

from pydantic_core import from_json, to_json

from lazaretto.model.events import Stored
from lazaretto.storage.scratch import ScratchTables
from lazaretto.tasks.earlier_work.reuse_packs import Group
from lazaretto.tasks.units.reused import Earlier, Origin

_MOST_AHEAD = 512
_OF_A_VALUE = ("value", "blob", "item")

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


class ReuseIndex(ScratchTables):
    """All that was known under a name when one run of a stage began."""

    def __init__(self, groups: Iterable[Group]) -> None:
        super().__init__("entries (hash, output, origin)", "origins (job, usd, ms, at)")
        for group in groups:
            facts = group.job, group.usd, group.ms, group.at
            origin = self.execute("INSERT INTO origins VALUES (?, ?, ?, ?)", facts).lastrowid
            entries = zip(group.hashes, group.outputs, repeat(origin))
            self.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)
        self.execute("CREATE INDEX by_hash ON entries (hash)")
        self.execute(_SUPERSEDED)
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
        if not (row := self.execute(select, (input_hash,)).fetchone()):
            return None
        at = row[0]
        if 0 <= at - self._next <= self._count:
            self._count = min(2 * self._count, _MOST_AHEAD)
            select = "SELECT hash, output, origin FROM entries WHERE rowid > ? AND rowid <= ?"
            self._ahead = {e[0]: e for e in self.execute(select, (at, at + self._count))}
            self._next = at + self._count + 1
        elif self._count == 1:
            self._next = at + 1
        else:  # One row that came from elsewhere need not be the end of the order.
            self._count //= 2
        return row[1:]  # type: ignore[no-any-return]

    def _origin(self, number: int) -> Origin:
        select = "SELECT job, usd, ms FROM origins WHERE rowid = ?"
        return Origin(*self.execute(select, (number,)).fetchone())


class OwnOutputs(ScratchTables):
    """The outputs that one run of a stage has made, for equal items that come later."""

    def __init__(self) -> None:
        super().__init__("own (hash PRIMARY KEY, output, size, usd, ms)")

    def add(self, input_hash: str, unit: Earlier) -> None:
        output = unit.output and to_json({n: getattr(unit.output, n) for n in _OF_A_VALUE})
        row = input_hash, output, unit.size, unit.usd, unit.ms
        self.execute("INSERT OR REPLACE INTO own VALUES (?, ?, ?, ?, ?)", row)

    def find(self, input_hash: str) -> tuple[Stored, int, float, float] | None:
        """Return the output, its size, and what it has cost in dollars and milliseconds."""
        select = "SELECT output, size, usd, ms FROM own WHERE hash = ?"
        row = self.execute(select, (input_hash,)).fetchone()
        return (Stored(**from_json(row[0])), row[1], row[2], row[3]) if row else None
