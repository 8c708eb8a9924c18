"""Reads the rows of a SQL query, paged by key.

It also notices that a finished row has been given a later key, before that row runs again. Such a
row looks like a new one. What shows it is that a finished key has gone at the same time.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from math import inf
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from uuid import UUID
from zlib import crc32

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.sources.base import Block, BuiltIn, EarlierKeys, Entry, InBlocks, SeenKeys, Source
from lazaretto.sources.keyset import MIXED, are_fit_to_store, unit_key
from lazaretto.storage.naming import short_hash
from lazaretto.storage.scratch import ScratchTables
from lazaretto.values.arguments import to_data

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
        """Return the query without its filter, if a key found there can only be the same row's."""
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
    return repr(_last_key(position))


def outline(sql: Statements, connection: Any, params: Any, last: Fetched, count: int) -> list[Any]:
    """Return the range in which a new id is expected, and the `_likeness` of the first rows."""
    rows = sql.page(connection, params, None, _ROWS_COMPARED) or [last]
    low, high = rows[0].key[0], last.key[0]
    if not (isinstance(low, int) and isinstance(high, int)):
        return [None, None, *_likeness(sql, rows)]
    step = max(1, (high - low) // max(1, count - 1))
    return [high, high + _STEPS_TO_A_NEW_ID * step, *_likeness(sql, rows)]


def is_renumbered(sql: Statements, connection: Any, params: Any, cursor: Any, was: Any) -> bool:
    """Return whether the rows after a cursor look more like those of an `outline` than new ones."""
    last, furthest, distance, checksum = was
    if not (rows := sql.page(connection, params, cursor, _ROWS_COMPARED)):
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


_CHEAP_TO_COUNT = 100_000
_READINGS_OF_A_PAGE = 3
_TRUSTED_SECONDS = 1
# Kept in the cursor beside MIXED: that the last column alone tells rows apart; how many rows there
# were at first; and how many have been given since.
_LAST_IS_UNIQUE = "last_is_unique"
_AT_FIRST = "rows_at_first"
_GIVEN = "given"
# And to notice rows that move: the first position; `outline` and `KeyScan.ahead`;
# and that an operator has accepted rows that may have moved.
_FIRST = "first"
_OUTLINE = "outline"
_AHEAD = "ahead"
_ACCEPTED = "accepted"
_FACTS = (_LAST_IS_UNIQUE, MIXED, _AT_FIRST, _FIRST, _OUTLINE, _ACCEPTED)

Row = dict[str, Any]


def sql(
    engine_or_url: Any,
    query: Any,
    *,
    order_by: str | Sequence[str],
    params: Mapping[str, Any] | None = None,
    page_size: int = 500,
) -> Source[Row]:
    """Read the rows of a SQL query as dicts, one page at a time.

    This needs the extra `lazaretto[sql]`. A unit's key is made from its row's `order_by` values,
    and a resume continues after the last finished row. No transaction stays open between pages.

    Args:
        engine_or_url: A SQLAlchemy engine, or a database URL.
        query: SQL text, or a SQLAlchemy `select`.
        order_by: The column or columns to sort by, in ascending order. Together they must be unique
            and never NULL, and should have an index. If a unit moves its row further on in this
            order, the job is parked as `source_changed`.
        params: Values for the query's named parameters. A resume uses those of the first run.
        page_size: How many rows each query fetches.

    Example:
        ```python
        query = "SELECT * FROM orders WHERE day >= :since"
        orders = sources.sql(url, query, order_by="id", params={"since": since})
        job.map("export", export_order, orders)
        ```
    """
    try:
        import sqlalchemy  # noqa: F401
    except ImportError:
        raise UsageError(
            "sources.sql needs SQLAlchemy. Install the extra: lazaretto[sql]."
        ) from None
    names = order_by.split(",") if isinstance(order_by, str) else order_by
    columns = [name.strip() for name in names]
    if not columns or any(name[:1] in "-" or name.lower().endswith(" desc") for name in columns):
        raise UsageError('order_by takes the names of columns, ascending: "id" or ("day", "id").')
    if page_size < 1:
        raise UsageError("page_size must be at least 1.")
    return Query(engine_or_url, query, columns, to_data(dict(params or {})), page_size)


class Query(BuiltIn[Row]):
    """Reads the rows of a query in the order of a key, for `sql`."""

    def __init__(self, engine: Any, query: Any, columns: list[str], params: Any, size: int) -> None:
        import sqlalchemy as sa

        from lazaretto.sources.sql_statements import Statements

        self._owns_engine = isinstance(engine, str | sa.URL)
        if self._owns_engine:
            # A connection serves pages that follow one another quickly, and is not trusted longer.
            engine = sa.create_engine(engine, pool_recycle=_TRUSTED_SECONDS)
        self._engine = engine
        self._columns = columns
        self._params = params
        self._size = size
        self._text = " ".join(str(query).split())
        self._fixed = "" if isinstance(query, str) else short_hash(repr(query.compile().params))[:8]
        self._sql = Statements(engine.dialect.name, query, columns)
        self._order = ", ".join(columns)

    @property
    def reference(self) -> str:
        return f"sql {self._text[:200]} ({short_hash(self._text)[:8]}) by {self._order}"

    def total(self) -> int | None:
        with self._disconnecting(), self._engine.connect() as connection:
            count = self._sql.count(connection, self._params, most=_CHEAP_TO_COUNT + 1)
        return count if count <= _CHEAP_TO_COUNT else None

    def _estimated_total(self, cursor: Any) -> int | None:
        return cursor.get(_AT_FIRST) if cursor else None

    @contextmanager
    def _disconnecting(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._owns_engine:
                self._engine.dispose()

    def read(self, cursor: Any) -> Iterator[Entry[Row]]:
        return self.resume(cursor, None, changed=False)

    def read_changed(self, cursor: Any) -> Iterator[Entry[Row]]:
        return self.resume(cursor, None, changed=True)

    def resume(
        self, cursor: Any, earlier: EarlierKeys | None, *, changed: bool
    ) -> Iterator[Entry[Row]]:
        """Yield the rows after `cursor`.

        Without `earlier` no keys are scanned, since such a reading may be for a single row.
        """
        same_values = not cursor or cursor["fixed"] == self._fixed
        if not (same_values or changed):
            raise SourceChanged(
                "The values written into the query differ from those of the first run. Pass them "
                "as params=, which a resume keeps."
            )
        if cursor and len(_last_key(cursor)) != len(self._columns):
            raise SourceChanged("order_by has other columns now, so the stage must be restarted.")

        def pieces() -> Iterator[Entry[Row] | Block]:
            with self._disconnecting():
                yield from self._pieces(cursor, earlier, changed)

        finished = earlier or (lambda recent: ())
        return InBlocks(self._once_each(pieces(), finished, changed and same_values))

    def _once_each(
        self, pieces: Iterator[Entry[Row] | Block], earlier: EarlierKeys, pass_moved: bool
    ) -> Iterator[Entry[Row] | Block]:
        """Refuse or pass over a row that comes again, further on, because a unit changed its key.

        Its last column shows it.
        """
        given = None
        for entry in pieces:
            if isinstance(entry, Entry) and entry.cursor.get(_LAST_IS_UNIQUE):
                given = given or SeenKeys(_last_columns(earlier(recent=not pass_moved)))
                if any(given.count(last) > 1 for last in _last_columns([entry.key])):
                    if pass_moved:
                        continue
                    raise SourceChanged(
                        f"The row with the key {entry.key} has already run under another key, so "
                        f"rows move in the order by {self._order}. Order by {self._columns[-1]} "
                        "alone and `restart`, or use `accept` to ignore rows that come again."
                    )
            yield entry

    def _pieces(
        self, cursor: Any, earlier: EarlierKeys | None, changed: bool
    ) -> Iterator[Entry[Row] | Block]:
        params = cursor["params"] if cursor else self._params
        with self._engine.connect() as connection:
            # A comparison is never true of NULL, so such a row would be passed over in silence.
            if self._sql.has_null(connection, params):
                raise self._null_key()
            found = cursor or self._first_look(connection)
        facts = {name: found[name] for name in _FACTS if found.get(name)}
        facts |= {"params": params, "fixed": self._fixed}
        if changed:
            facts.pop(_AT_FIRST, None)
        scan = self._scan(params, facts, cursor, earlier, changed) if earlier else None
        at_first = None if scan else facts.get(_AT_FIRST)
        given = found.get(_GIVEN, 0)
        seen = SeenKeys([key_text(cursor)] if cursor else ())
        # One row more shows a row that has moved onto the page's last key.
        while page := self._page(params, cursor, self._size + bool(scan)):
            if scan and scan.may_repeat(page, seen):
                raise self._moved()
            if not cursor:
                facts[_FIRST] = page[0].position
            may_move = scan or _LAST_IS_UNIQUE in facts or given + len(page) > (at_first or inf)
            if not may_move and (block := _as_block(page, given, dict(facts), seen)):
                given += len(page)
                cursor = block.entry(len(page) - 1, None).cursor
                yield block
                continue
            for each in page[: self._size]:
                if at_first and given >= at_first and self._goes_round(cursor):
                    raise self._moved()
                given += 1
                cursor = {**each.position, _GIVEN: given, **facts}
                if scan:
                    scan.note_given(each)
                    cursor[_AHEAD] = scan.ahead
                key = _key(each, mixed=MIXED in facts)
                if None in (each.text or each.key):
                    raise self._null_key()
                if seen.count(key_text(cursor)) > 1:
                    raise UsageError(
                        f"The key {key} has come again, so two rows have it or the pages do not "
                        f"advance. Order by columns that are unique and exact, not {self._order}."
                    )
                yield Entry(key, each.row, cursor)

    def _scan(
        self, params: Any, facts: dict[str, Any], cursor: Any, earlier: EarlierKeys, changed: bool
    ) -> KeyScan | None:
        """Scan the keys ahead, unless they are ids, and compare them with what the cursor knew."""
        ids = self._sql.ids()
        if all(ids) or (ids[-1] and _LAST_IS_UNIQUE in facts) or _ACCEPTED in facts:
            return None
        scan = KeyScan(self._engine, self._sql, params, facts, cursor)
        if not (cursor and _AHEAD in cursor):
            return scan
        # A key is replaced if its unit moved the row, and the run ended before a checkpoint.
        has_new, is_replaced = scan.compare(cursor[_AHEAD])
        key_of = partial(_key, mixed=MIXED in facts)
        has_lost = has_new and scan.has_lost(
            facts.get(_FIRST), cursor[_GIVEN], earlier(recent=False), key_of
        )
        if (has_lost or is_replaced) and not changed:
            raise self._moved()
        if has_lost:
            facts[_ACCEPTED] = True
        return None if has_lost else scan

    def _goes_round(self, cursor: Any) -> bool:
        """Return whether more rows come than there were, though the query has not grown.

        A queue may do the same, so other signs must agree.
        """
        sql, params = self._sql, cursor["params"]
        count, given = cursor[_AT_FIRST], cursor[_GIVEN]
        is_overdue = given % (2 * count + 100) == 0
        if not (is_overdue or (given == count and _OUTLINE in cursor)):
            return False
        first = cursor.get(_FIRST) and cursor[_FIRST] | {MIXED: MIXED in cursor}
        with self._engine.connect() as connection:
            return (
                sql.count(connection, params, most=count + 1) == count
                and (is_overdue or is_renumbered(sql, connection, params, cursor, cursor[_OUTLINE]))
                and not is_still_in_table(sql, connection, params, first)
            )

    def _moved(self) -> SourceChanged:
        return SourceChanged(
            f"Rows seem to move in the order by {self._order}: keys that were read have gone, and "
            "new ones have come, so a row could run twice. Order by a column that units do not "
            "change, such as the primary key, and `restart`. If you know that the rows are new, "
            "use `accept` to run them."
        )

    def _first_look(self, connection: Any) -> dict[str, Any]:
        """Refuse an order in which rows could be lost, before any unit has run."""
        sql = self._sql
        params = self._params
        several = len(self._columns) > 1
        last_is_unique = several and not sql.repeated_key(connection, params, last_column=True)
        if not last_is_unique and (twice := sql.repeated_key(connection, params)):
            raise _two_rows(twice)
        # The database must be able to read a key back, and to compare with it.
        if last := sql.last_row(connection, params):
            sql.rows_at(connection, params, last.position)
            sql.page(connection, params, last.position, 1)
            if not sql.compares_as_it_sorts(connection, params, last):
                raise self._inexact("sorts otherwise than it compares")
        mixed = sql.mixes_text_and_numbers(connection, params)
        count = sql.count(connection, params, most=None)
        facts = {_LAST_IS_UNIQUE: last_is_unique, MIXED: mixed, _AT_FIRST: count}
        if last and not several:
            return facts | {_OUTLINE: outline(sql, connection, params, last, count)}
        return facts

    def _page(self, params: Any, cursor: Any, size: int) -> list[Fetched]:
        # More than once, since a row may be deleted between its reading and its check.
        for _ in range(_READINGS_OF_A_PAGE):
            with self._engine.connect() as connection:
                if cursor and self._sql.rows_at(connection, params, cursor) > 1:
                    raise _two_rows(_last_key(cursor))
                page = self._sql.page(connection, params, cursor, size)
                if self._sql.finds_each(connection, params, page):
                    return page
        raise self._inexact("comes back rounded")

    def _null_key(self) -> UsageError:
        return UsageError(f"A row has NULL in {self._order}. Filter such rows out.")

    def _inexact(self, fault: str) -> UsageError:
        return UsageError(
            f"The key {self._order} {fault} in this database, so rows could be lost. Order by "
            "other columns, or cast these in the query."
        )


def _as_block(page: list[Fetched], given: int, facts: Any, seen: SeenKeys) -> Block | None:
    """Return a page as a block, if its keys are single, new, and short texts or whole numbers."""
    rows, values, texts = ([*map(itemgetter(part), page)] for part in range(3))
    firsts = [value[0] for value in values]
    if len(values[0]) > 1 or MIXED in facts or not {int, str, UUID}.issuperset(map(type, firsts)):
        return None
    keys = [*map(str, firsts)]
    if texts[0] is None:
        is_plain = type(firsts[0]) is not UUID
    else:
        is_plain = keys == [text[0] for text in texts]
    if not (is_plain and are_fit_to_store(keys)):
        return None
    if not seen.add_if_all_new([*map(repr, texts if texts[0] else values)]):
        return None

    def entry(index: int, row: Row) -> Entry[Row]:
        return Entry(keys[index], row, {**page[index].position, _GIVEN: given + index + 1, **facts})

    return Block(rows, keys, entry)


def _two_rows(values: Iterable[Any]) -> UsageError:
    key = ", ".join(map(str, values))
    return UsageError(
        f"Two rows have the key {key[:200]}, so a resume could miss one. Add a unique column to "
        "order_by."
    )


def _key(row: Fetched, *, mixed: bool) -> str:
    texts = [repr(value) if mixed else str(value) for value in row.key]
    for at, text in enumerate(row.text or ()):
        # Python's text of a jsonb key may be that of another, and a memoryview's is its address.
        if isinstance(row.key[at], memoryview) or (text.startswith('"') and text != row.key[at]):
            texts[at] = text
    return unit_key(texts[0] if len(texts) == 1 else json.dumps(texts))


def _last_key(cursor: Any) -> Any:
    return cursor.get("text") or cursor["last"]


def _last_columns(keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        with suppress(ValueError):  # one that was shortened
            yield json.dumps(json.loads(key)[-1])
