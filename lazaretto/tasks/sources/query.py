"""The rows of a SQL query, paged by key."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.storage.naming import short_hash
from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.values.arguments import from_data, to_data

_CHEAP_TO_COUNT = 100_000

Row = dict[str, Any]


def sql(
    engine_or_url: Any,
    query: Any,
    *,
    order_by: str | Sequence[str],
    params: Mapping[str, Any] | None = None,
    page_size: int = 500,
) -> Source[Row]:
    """The rows of `query`, text or a SQLAlchemy `select`, as dicts, ascending by `order_by`.

    Those columns must together be unique and never NULL; they are the unit's key. A resume goes on
    after the last key, with the `params` of the first run. No transaction is held between pages.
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


class Query(Source[Row]):
    def __init__(self, engine: Any, query: Any, columns: list[str], params: Any, size: int) -> None:
        import sqlalchemy as sa

        if isinstance(engine, str | sa.URL):
            engine = sa.create_engine(engine, poolclass=sa.NullPool)
        self._engine, self._columns, self._params, self._size = engine, columns, params, size
        self._text = " ".join(str(query).split())
        self._fixed = ""
        if isinstance(query, str | sa.TextClause):
            # On a line of its own, in case it ends in a comment.
            text = sa.text(f"{query.strip().rstrip(';')}\n") if isinstance(query, str) else query
            self._rows = text.columns(*map(sa.column, columns)).subquery("input")
            self._select: Any = sa.select(sa.literal_column("*")).select_from(self._rows)
        else:
            self._rows = query.subquery("input")
            self._select = sa.select(self._rows)
        if not isinstance(query, str):
            self._fixed = short_hash(repr(query.compile().params))[:8]
        if missing := [name for name in columns if name not in self._rows.c]:
            raise UsageError(f"The query has no column {missing[0]} to order by.")
        self._keys: list[Any] = [self._rows.c[name] for name in columns]
        self._cursor_columns = columns
        if engine.dialect.name == "sqlite":
            # It compares dates as text, and SQLAlchemy would not write one back as it was stored.
            self._keys = [sa.type_coerce(key, sa.types.NullType()) for key in self._keys]
            self._cursor_columns = [f"lazaretto_key_{at}" for at in range(len(columns))]
            labelled = map(sa.label, self._cursor_columns, self._keys)
            self._select = self._select.add_columns(*labelled)

    @property
    def reference(self) -> str:
        return (
            f"sql {self._text[:200]} ({short_hash(self._text)[:8]}) by {', '.join(self._columns)}"
        )

    def total(self) -> int | None:
        import sqlalchemy as sa

        some = sa.select(*self._keys).limit(_CHEAP_TO_COUNT + 1).subquery()
        [row] = self._run(sa.select(sa.func.count().label("n")).select_from(some), self._params)
        return int(row["n"]) if row["n"] <= _CHEAP_TO_COUNT else None

    def read(self, cursor: Any) -> Iterator[Entry[Row]]:
        if cursor and cursor["fixed"] != self._fixed:
            raise SourceChanged("The values written into the query differ. Pass them as params=.")
        return self.read_changed(cursor)

    def read_changed(self, cursor: Any) -> Iterator[Entry[Row]]:
        import sqlalchemy as sa

        if cursor and len(cursor["last"]) != len(self._keys):
            raise SourceChanged("order_by has other columns now, so the stage must be restarted.")
        params, last = (
            (cursor["params"], from_data(cursor["last"])) if cursor else (self._params, [])
        )
        # A comparison is never true of NULL, so such a row would be passed over in silence.
        if self._run(
            self._select.where(sa.or_(*(k.is_(None) for k in self._keys))).limit(1), params
        ):
            raise UsageError(f"A row has NULL in {', '.join(self._columns)}. Filter such rows out.")
        while True:
            page = self._select.order_by(*self._keys).limit(self._size + 1)
            if last:
                values = (sa.literal(v, _type_of(k)) for k, v in zip(self._keys, last, strict=True))
                page = page.where(sa.tuple_(*self._keys) > sa.tuple_(*values))
            rows = self._run(page, params)
            keys = [[row[name] for name in self._cursor_columns] for row in rows]
            for index, row in enumerate(rows[: self._size]):
                last = keys[index]
                for name in {*self._cursor_columns} - {*self._columns}:
                    del row[name]
                key = str(last[0]) if len(last) == 1 else json.dumps([*map(str, last)])
                if last in keys[index + 1 : index + 2]:
                    raise UsageError(
                        f"Two rows have the key {key}, so a resume could pass over one. Add a "
                        "unique column to order_by."
                    )
                yield Entry(
                    key, row, {"last": to_data(last), "params": params, "fixed": self._fixed}
                )
            if not rows:
                return

    def _run(self, statement: Any, params: Any) -> list[Row]:
        with self._engine.connect() as connection:
            return [
                dict(row) for row in connection.execute(statement, from_data(params)).mappings()
            ]


def _type_of(column: Any) -> Any:
    """None where the column's type is unknown, so that the value's own is used."""
    import sqlalchemy as sa

    return None if isinstance(column.type, sa.types.NullType) else column.type
