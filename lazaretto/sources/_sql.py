"""The rows of a SQL query, paged by key."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.sources.base import BuiltIn, EarlierKeys, Source
from lazaretto.sources.entry import Entry
from lazaretto.sources.keys import SeenKeys
from lazaretto.sources.keyset import MIXED, unit_key
from lazaretto.storage.naming import short_hash
from lazaretto.values.arguments import to_data

if TYPE_CHECKING:
    from lazaretto.sources.sql_statements import Fetched

_CHEAP_TO_COUNT = 100_000
_READINGS_OF_A_PAGE = 3
# Kept in the cursor beside MIXED: that the last column alone tells rows apart; how many rows there
# were at first; and how many have been given since.
_LAST_IS_UNIQUE = "last_is_unique"
_AT_FIRST = "rows_at_first"
_GIVEN = "given"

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
            and never NULL, and units must not change them. They should have an index.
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
    """What `sql` returns."""

    def __init__(self, engine: Any, query: Any, columns: list[str], params: Any, size: int) -> None:
        import sqlalchemy as sa

        from lazaretto.sources.sql_statements import Statements

        if isinstance(engine, str | sa.URL):
            engine = sa.create_engine(engine, poolclass=sa.NullPool)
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
        with self._engine.connect() as connection:
            count = self._sql.count(connection, self._params, most=_CHEAP_TO_COUNT + 1)
        return count if count <= _CHEAP_TO_COUNT else None

    def read(self, cursor: Any) -> Iterator[Entry[Row]]:
        return self.resume(cursor, lambda recent: (), changed=False)

    def read_changed(self, cursor: Any) -> Iterator[Entry[Row]]:
        return self.resume(cursor, lambda recent: (), changed=True)

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Row]]:
        same_values = not cursor or cursor["fixed"] == self._fixed
        if not (same_values or changed):
            raise SourceChanged(
                "The values written into the query differ from those of the first run. Pass them "
                "as params=, which a resume keeps."
            )
        if cursor and len(_last_key(cursor)) != len(self._columns):
            raise SourceChanged("order_by has other columns now, so the stage must be restarted.")
        return self._once_each(cursor, earlier, pass_moved=changed and same_values)

    def _once_each(
        self, cursor: Any, earlier: EarlierKeys, pass_moved: bool
    ) -> Iterator[Entry[Row]]:
        """A row whose key a unit has changed comes again, further on. Its last column shows it."""
        given = None
        for entry in self._entries(cursor):
            if entry.cursor.get(_LAST_IS_UNIQUE):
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

    def _entries(self, cursor: Any) -> Iterator[Entry[Row]]:
        params = cursor["params"] if cursor else self._params
        with self._engine.connect() as connection:
            # A comparison is never true of NULL, so such a row would be passed over in silence.
            if self._sql.has_null(connection, params):
                raise self._null_key()
            found = cursor or self._first_look(connection)
        facts = {
            name: found[name] for name in (_LAST_IS_UNIQUE, MIXED, _AT_FIRST) if found.get(name)
        }
        given = found.get(_GIVEN, 0)
        seen = SeenKeys([_position(cursor)] if cursor else ())
        while page := self._page(params, cursor):
            for each in page:
                given += 1
                self._refuse_going_round(params, given, facts.get(_AT_FIRST))
                cursor = each.position | {"params": params, "fixed": self._fixed, _GIVEN: given}
                cursor |= facts
                key = _key(each, mixed=MIXED in facts)
                if None in (each.text or each.key):
                    raise self._null_key()
                if seen.count(_position(cursor)) > 1:
                    raise UsageError(
                        f"The key {key} has come again, so two rows have it or the pages do not "
                        f"advance. Order by columns that are unique and exact, not {self._order}."
                    )
                yield Entry(key, each.row, cursor)

    def _refuse_going_round(self, params: Any, given: int, at_first: int | None) -> None:
        """A row whose whole key has changed looks like a new one. But the query does not grow."""
        if at_first and given % (2 * at_first + 100) == 0:
            with self._engine.connect() as connection:
                if self._sql.count(connection, params, most=at_first + 1) == at_first:
                    raise UsageError(
                        f"The query has given {given - 1} rows, but still has only {at_first}. So "
                        f"rows move in the order by {self._order}, and come again. Order by "
                        "columns that units do not change, and restart the stage."
                    )

    def _first_look(self, connection: Any) -> dict[str, Any]:
        """Refuse an order in which rows could be lost, before any unit has run."""
        sql = self._sql
        params = self._params
        several = len(self._columns) > 1
        last_is_unique = several and not sql.repeated_key(connection, params, last_column=True)
        if not last_is_unique and (twice := sql.repeated_key(connection, params)):
            raise _two_rows(", ".join(map(str, twice)))
        # The database must be able to read a key back, and to compare with it.
        if last := sql.last_row(connection, params):
            sql.page(connection, params, last.position, 1)
            if not sql.compares_as_it_sorts(connection, params, last):
                raise self._inexact("sorts otherwise than it compares")
        mixed = sql.mixes_text_and_numbers(connection, params)
        count = sql.count(connection, params, most=None)
        return {_LAST_IS_UNIQUE: last_is_unique, MIXED: mixed, _AT_FIRST: count}

    def _page(self, params: Any, cursor: Any) -> "list[Fetched]":
        # More than once, since a row may be deleted between its reading and its check.
        for _ in range(_READINGS_OF_A_PAGE):
            with self._engine.connect() as connection:
                page, with_last_key = self._sql.page(connection, params, cursor, self._size)
                if with_last_key > 1:
                    raise _two_rows(", ".join(map(str, _last_key(cursor))))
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


def _two_rows(key: str) -> UsageError:
    return UsageError(
        f"Two rows have the key {key[:200]}, so a resume could miss one. Add a unique column to "
        "order_by."
    )


def _key(row: "Fetched", *, mixed: bool) -> str:
    texts = [repr(value) if mixed else str(value) for value in row.key]
    for at, text in enumerate(row.text or ()):
        # Python's text of a jsonb key may be that of another, and a memoryview's is its address.
        if isinstance(row.key[at], memoryview) or (text.startswith('"') and text != row.key[at]):
            texts[at] = text
    return unit_key(texts[0] if len(texts) == 1 else json.dumps(texts))


def _last_key(cursor: Any) -> Any:
    return cursor.get("text") or cursor["last"]


def _position(cursor: Any) -> str:
    return json.dumps(_last_key(cursor))


def _last_columns(keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        with suppress(ValueError):  # one that was shortened
            yield json.dumps(json.loads(key)[-1])
