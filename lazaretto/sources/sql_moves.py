"""Noticing that a row of `sources.sql` has been given a later key, before it runs again.

Such a row looks like a new one. What shows it is that a finished key has gone at the same time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any
from zlib import crc32

from lazaretto.sources.keys import SeenKeys
from lazaretto.sources.keyset import MIXED
from lazaretto.storage.scratch import ScratchTables

if TYPE_CHECKING:
    from lazaretto.sources.sql_statements import Fetched, Statements

_KEYS_AT_ONCE = 2000
# A unit may still be running so far behind the reading, so its key is checked again.
_ROWS_UNDER_WAY = 1000
_PAGES_UNDER_WAY = 10
# A new id is at most so many average steps above the one before it.
_STEPS_TO_A_NEW_ID = 3
_ROWS_COMPARED = 3


class KeyScan:
    """The keys that lay ahead of the cursor when a run began.

    Attributes:
        ahead: for a cursor: how many of those keys are left, their checksum, and the last of them.
    """

    def __init__(self, engine: Any, sql: Statements, params: Any, facts: Any, cursor: Any) -> None:
        self._engine = engine
        self._sql = sql
        self._params = params
        self._mixed = {MIXED: facts.get(MIXED)}
        self._given = 0
        # Places from which the given keys can be checked, and how many were given before each.
        self._starts: deque[tuple[Any, int]] = deque()
        self._db = ScratchTables("keys (key TEXT PRIMARY KEY, number, checksum) WITHOUT ROWID")
        count = checksum = 0
        end = None
        for count, row in enumerate(self._keys(sql, cursor, inclusive=False), 1):
            end = row.position
            key = key_text(end)
            checksum += crc32(key.encode())
            self._db.execute("REPLACE INTO keys VALUES (?, ?, ?)", (key, count, checksum))
        self._all = count, checksum
        self.ahead: list[Any] = [count, checksum % 2**32, end]

    def note_given(self, row: Fetched) -> None:
        if self._given % _ROWS_UNDER_WAY == 0:
            self._starts.append((row.position, self._given))
        self._given += 1
        if found := self._find(row):
            count, checksum = self._all
            self.ahead = [count - found[0], (checksum - found[1]) % 2**32, self.ahead[2]]

    def may_repeat(self, page: list[Fetched], given: SeenKeys) -> bool:
        """Return whether a page has a new or doubled key, while one that this run gave has gone."""
        known = {self._find(row) for row in page} - {None}
        if len(known) == len(page) or not self._starts:
            return False
        start, before = self._starts[0]

        def has_all(sql: Statements) -> bool:
            found = (row for row in self._keys(sql, start) if key_text(row.position) in given)
            return any(count == self._given for count, _ in enumerate(found, before + 1))

        if not self._in_query_or_table(has_all):
            return True
        # To check every key for every such page would take quadratic time.
        settled = self._given - max(_ROWS_UNDER_WAY, _PAGES_UNDER_WAY * len(page))
        while len(self._starts) > 1 and self._starts[1][1] <= settled:
            self._starts.popleft()
        return False

    def compare(self, ahead: list[Any]) -> tuple[bool, bool]:
        """Return whether there are new keys since a cursor's `ahead`, and just as many are gone."""
        (count, checksum, end), (left, old_checksum, old_end) = self.ahead, ahead
        is_longer = bool(old_end and next(self._keys(self._sql, old_end, inclusive=False), None))
        # Another session may write the same keys otherwise, as in another time zone.
        differs = end == old_end and checksum != old_checksum
        is_replaced = count == left and (is_longer or differs)
        return count > left or is_longer or is_replaced, is_replaced

    def has_lost(
        self, first: Any, count: int, finished: Iterable[str], key_of: Callable[[Fetched], str]
    ) -> bool:
        """Return whether any has gone of the `count` keys from `first` up to the cursor."""
        wanted = SeenKeys()
        distinct = sum(wanted.count(key) == 1 for key in finished)

        def has_all(sql: Statements) -> bool:
            rows = found = 0
            for row in self._keys(sql, first):
                if self._find(row):
                    break
                rows += 1
                found += key_of(row) in wanted
            return rows >= count and found >= distinct

        return not self._in_query_or_table(has_all)

    def _in_query_or_table(self, has_all: Callable[[Statements], bool]) -> bool:
        return has_all(self._sql) or bool(self._table and has_all(self._table))

    @cached_property
    def _table(self) -> Statements | None:
        """The query without its filter, if a key that is found there can only be the same row's."""
        table = self._sql.unfiltered()
        with suppress(self._sql.Refused), self._engine.connect() as connection:
            if table and not table.repeated_key(connection, self._params):
                return table
        return None

    def _find(self, row: Fetched) -> Any:
        select = "SELECT number, checksum FROM keys WHERE key = ?"
        return self._db.execute(select, (key_text(row.position),)).fetchone()

    def _keys(self, sql: Statements, start: Any, *, inclusive: bool = True) -> Iterator[Fetched]:
        while True:
            with self._engine.connect() as connection:
                after = start and start | self._mixed
                page = sql.keys(connection, self._params, after, _KEYS_AT_ONCE, inclusive=inclusive)
            yield from page
            if len(page) < _KEYS_AT_ONCE or page[-1].position == start:
                return
            start, inclusive = page[-1].position, False


def key_text(position: Any) -> str:
    return repr(position.get("text") or position["last"])


def outline(sql: Statements, connection: Any, params: Any, last: Fetched, count: int) -> list[Any]:
    """Return the range in which a new id is expected, and the `_likeness` of the first rows."""
    rows = sql.page(connection, params, None, _ROWS_COMPARED)[0] or [last]
    low, high = rows[0].key[0], last.key[0]
    if not (isinstance(low, int) and isinstance(high, int)):
        return [None, None, *_likeness(sql, rows)]
    step = max(1, (high - low) // max(1, count - 1))
    return [high, high + _STEPS_TO_A_NEW_ID * step, *_likeness(sql, rows)]


def is_renumbered(sql: Statements, connection: Any, params: Any, cursor: Any, was: Any) -> bool:
    """Return whether the rows after a cursor look more like those of an `outline` than new ones."""
    last, furthest, distance, checksum = was
    if not (rows := sql.page(connection, params, cursor, _ROWS_COMPARED)[0]):
        return False
    distance_now, checksum_now = _likeness(sql, rows)
    if checksum is not None and (distance, checksum) == (distance_now, checksum_now):
        return True
    is_far = None not in (last, distance_now) and not last < rows[0].key[0] <= furthest
    # The ids that pass a filter may be any distance apart.
    return is_far and (not sql.unfiltered() or 0 < distance == distance_now)


def _likeness(sql: Statements, rows: list[Fetched]) -> tuple[int | None, int | None]:
    """Return what a renumbering leaves of some rows.

    That is the distance between their ids, and a checksum of their other columns if those tell them
    apart.
    """
    low, high = rows[0].key[0], rows[-1].key[0]
    others = [repr(each.row | dict.fromkeys(sql.columns)) for each in rows]
    return (
        high - low if isinstance(low, int) and isinstance(high, int) else None,
        crc32("".join(others).encode()) if len({*others}) == _ROWS_COMPARED else None,
    )


def is_still_in_table(sql: Statements, connection: Any, params: Any, position: Any) -> bool:
    """Return whether the query has a filter, without which it may still have this key."""
    if not (table := sql.unfiltered()):
        return False
    with suppress(sql.Refused):
        return not position or table.rows_at(connection, params, position) > 0
    return True
