"""Builds the statements with which `sources.sql` reads a query. This module needs SQLAlchemy."""

import re
from collections.abc import Iterable, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from lazaretto.errors import UsageError
from lazaretto.sources import keyset
from lazaretto.values.arguments import from_data, to_data

_CHECKED_AT_ONCE = 100
_NAME_OF_AN_ID = re.compile(r"(?i:(.*_)?(id|pk|uuid|rowid))|.*[a-z]I[dD]")


class Fetched(NamedTuple):
    """A row, with its key as Python has it and as the database writes it."""

    row: dict[str, Any]
    # The values of its key, and on PostgreSQL their text.
    key: list[Any]
    text: list[str] | None

    @property
    def position(self) -> dict[str, Any]:
        """Return its part of a cursor: the database's text of its key, or else the values."""
        if self.text is not None:
            return {"text": self.text}
        return {
            "last": self.key if {int, str}.issuperset(map(type, self.key)) else to_data(self.key)
        }


class _Template(sa.sql.functions.FunctionElement[Any]):
    """SQL from `keyset`, with a key and perhaps a text filled in."""

    inherit_cache = True
    sql = ""


class _PostgresqlText(_Template):
    inherit_cache = True
    sql = keyset.POSTGRESQL_TEXT


class _PostgresqlValue(_Template):
    inherit_cache = True
    sql = keyset.POSTGRESQL_VALUE


class _SqliteValue(_Template):
    inherit_cache = True
    sql = keyset.SQLITE_VALUE


@compiles(_Template)
def _filled_in(element: _Template, compiler: Any, **options: Any) -> str:
    parts = dict(zip(("key", "text"), element.clauses, strict=False))
    return re.sub(r"{(\w+)}", lambda name: compiler.process(parts[name[1]], **options), element.sql)


class Statements:
    """Builds and runs the statements for one query.

    Every method takes an open connection, and the query's parameters as JSON data.
    """

    # For modules that must load without SQLAlchemy.
    Refused = sa.exc.StatementError

    def __init__(self, dialect: str, query: Any, columns: Sequence[str]) -> None:
        self._dialect = dialect
        self._query = query
        self.columns = columns
        if isinstance(query, str | sa.TextClause):
            # On a line of its own, in case it ends in a comment.
            text = sa.text(f"{query.strip().rstrip(';')}\n") if isinstance(query, str) else query
            self._rows = text.columns(*map(sa.column, columns)).subquery("input")
            self._select: Any = sa.select(sa.literal_column("*")).select_from(self._rows)
        else:
            self._rows = query.subquery("input")
            self._select = sa.select(self._rows)
        if missing := [name for name in columns if name not in self._rows.c]:
            raise UsageError(f"The query has no column {missing[0]} to order by.")
        self._keys: list[Any] = [self._rows.c[name] for name in columns]
        form = {"postgresql": _PostgresqlText, "sqlite": _SqliteValue}.get(dialect)
        labels = (f"lazaretto_key_{at}" for at in range(len(self._keys)))
        self._own_forms = [*map(sa.label, labels, map(form, self._keys))] if form else []

    def ids(self) -> list[bool]:
        """Return for each column of the key whether it is a primary key, or is named like one."""
        return [key.primary_key or bool(_NAME_OF_AN_ID.fullmatch(key.name)) for key in self._keys]

    def unfiltered(self) -> "Statements | None":
        """Return the statements for this query without its WHERE, or `None` if it has none.

        Text is cut off at that word, so the database may refuse what is left.
        """
        query, *filters = re.split(r"(?i)\bwhere\b", str(self._query), maxsplit=1)
        if filters and isinstance(self._query, sa.Select):
            keys = sa.select(*(self._query.selected_columns[n].label(n) for n in self.columns))
            if len(keys.get_final_froms()) == 1:
                return Statements(self._dialect, keys, self.columns)
        return Statements(self._dialect, query, self.columns) if filters else None

    def count(self, connection: Any, params: Any, *, most: int | None) -> int:
        some = sa.select(*self._keys).limit(most).subquery()
        counting = sa.select(sa.func.count()).select_from(some)
        return int(connection.scalar(counting, from_data(params)))

    def has_null(self, connection: Any, params: Any) -> bool:
        return any(self._any(connection, params, key.is_(None)) for key in self._keys)

    def _any(self, connection: Any, params: Any, condition: Any) -> bool:
        one: Any = (
            sa.select(sa.literal_column("1")).select_from(self._rows).where(condition).limit(1)
        )
        return connection.scalar(one, from_data(params)) is not None

    def repeated_key(self, connection: Any, params: Any, *, last_column: bool = False) -> Any:
        """Return a key that two rows have by the database's `=`, under which 'a' may equal 'A'."""
        keys = self._keys[-1:] if last_column else self._keys
        twice = sa.select(*keys).group_by(*keys).having(sa.func.count() > 1).limit(1)
        return connection.execute(twice, from_data(params)).first()

    def mixes_text_and_numbers(self, connection: Any, params: Any) -> bool:
        """Return whether a column of the key has both. Only SQLite's can: 1 and '1' then differ."""
        return self._dialect == "sqlite" and any(
            self._any(connection, params, sa.func.typeof(key) == "text")
            and self._any(connection, params, sa.func.typeof(key) != "text")
            for key in self._keys
        )

    def compares_as_it_sorts(self, connection: Any, params: Any, row: Fetched) -> bool:
        """Return whether `<` agrees with ORDER BY.

        MySQL sorts an ENUM by its position, and compares it as text.
        """
        for key, value in zip(self._keys, row.key, strict=True) if not self._own_forms else ():
            if not isinstance(value, int | float | Decimal | date | time | bytes):
                before = sa.func.lag(key).over(order_by=key).label("before")
                pairs = sa.select(key.label("this"), before).subquery()
                backwards = sa.select(pairs.c.this).where(pairs.c.this < pairs.c.before).limit(1)
                if connection.execute(backwards, from_data(params)).first():
                    return False
        return True

    def finds_each(self, connection: Any, params: Any, page: list[Fetched]) -> bool:
        """Return whether each key still equals its row's. A driver may round a float or a time."""
        if self._own_forms:
            return True
        inexact = [each for each in page if any(map(_may_be_rounded, each.key))]
        for start in range(0, len(inexact), _CHECKED_AT_ONCE):
            some = inexact[start : start + _CHECKED_AT_ONCE]
            keys = (sa.and_(*(k == v for k, v in self._paired(each.position))) for each in some)
            counting = sa.select(sa.func.count()).select_from(self._rows).where(sa.or_(*keys))
            if connection.scalar(counting, from_data(params)) < len(some):
                return False
        return True

    def last_row(self, connection: Any, params: Any) -> Fetched | None:
        backwards = self._select.order_by(*(key.desc() for key in self._keys)).limit(1)
        return next(iter(self._fetch(connection, params, backwards)), None)

    def page(self, connection: Any, params: Any, after: Any, size: int) -> list[Fetched]:
        """Return up to `size` rows after a position."""
        return self._after(connection, params, self._select, after, size, False)

    def keys(
        self, connection: Any, params: Any, after: Any, size: int, *, inclusive: bool
    ) -> list[Fetched]:
        """Return up to `size` rows after a position, or from it, with only their keys."""
        return self._after(connection, params, sa.select(*self._keys), after, size, inclusive)

    def rows_at(self, connection: Any, params: Any, position: Any) -> int:
        """Return how many rows have a position's key, counting no further than two."""
        same = sa.select(*self._keys).where(*(k == v for k, v in self._paired(position))).limit(2)
        return len(connection.execute(same, from_data(params)).all())

    def _after(
        self, connection: Any, params: Any, select: Any, after: Any, size: int, inclusive: bool
    ) -> list[Fetched]:
        ordered = select.order_by(*self._keys)
        if not after:
            return self._fetch(connection, params, ordered.limit(size))
        found: list[Fetched] = []
        for equal, (key, value) in keyset.ranges_after(self._paired(after)):
            signs = keyset.equality(self._dialect)
            further = (
                key >= value if inclusive and len(equal) + 1 == len(self._keys) else key > value
            )
            beyond = ordered.where(*(k.bool_op(s)(v) for k, v in equal for s in signs), further)
            found += self._fetch(connection, params, beyond.limit(size - len(found)))
            if len(found) == size:
                break
        return found

    def _paired(self, position: Any) -> list[tuple[Any, Any]]:
        """Return each column of the key, with what to compare it to."""
        values = position.get("text") or from_data(position["last"])
        # Each part of a union would convert the value to the type of its own column.
        keys = [*map(_SqliteValue, self._keys)] if position.get(keyset.MIXED) else self._keys
        return [
            (key, self._bound(key, value, is_text="text" in position))
            for key, value in zip(keys, values, strict=True)
        ]

    def _bound(self, key: Any, value: Any, *, is_text: bool) -> Any:
        untyped = isinstance(key.type, sa.types.NullType)
        if self._dialect == "sqlite":
            return _as_it_is(value)
        # In a cursor of release 0.1, a float may be a `real` and text may be an enum's label.
        is_text = is_text or isinstance(value, float) or (untyped and isinstance(value, str))
        if self._dialect == "postgresql" and is_text:
            return _PostgresqlValue(key, _as_it_is(str(value)))
        return sa.literal(value, None if untyped else key.type)

    def _fetch(self, connection: Any, params: Any, select: Any) -> list[Fetched]:
        result = connection.execute(select.add_columns(*self._own_forms), from_data(params))
        names = [*result.keys()]
        width = len(names) - len(self._own_forms)
        table = result.all()
        rows = [*map(dict, map(zip, repeat(names[:width]), table))]
        forms = _side_by_side(table, range(width, len(names)))
        keys = forms if self._dialect == "sqlite" else _side_by_side(rows, self.columns)
        texts = forms if self._dialect == "postgresql" else repeat(None)
        return [*map(tuple.__new__, repeat(Fetched), zip(rows, keys, texts, strict=False))]


def _side_by_side(rows: Sequence[Any], columns: Iterable[Any]) -> list[list[Any]]:
    """Return the values that each row has in these columns."""
    return [*map(list, zip(*(map(itemgetter(each), rows) for each in columns), strict=True))]


class _Unconverted(sa.types.UserDefinedType[Any]):
    """A parameter of this type reaches the driver as it is, whatever it is compared with."""

    cache_ok = True


def _as_it_is(value: Any) -> Any:
    return sa.bindparam(None, value, type_=_Unconverted())


def _may_be_rounded(value: Any) -> bool:
    return isinstance(value, float | Decimal) or hasattr(value, "microsecond")
