"""Paging by key, as `sources.sql` and `sources.queryset` both do it.

A key goes back to the database in the database's own form: its text on PostgreSQL, and the stored
value on SQLite. Python's form may be rounded, as a `real` is, or of a type that cannot be compared.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from lazaretto.evidence.masking import storable
from lazaretto.sources.base import LONGEST_KEY

T = TypeVar("T")

# `{key}` as text that reads back exactly, whatever the session's settings. With fewer float digits
# a float would be rounded. In JSON a date is ISO under any DateStyle, and 34 is the quote with
# which a jsonb string begins. Integers, text and UUIDs, whose types come first, need no such care.
POSTGRESQL_TEXT = (
    "CASE WHEN CAST(pg_typeof({key}) AS oid) IN (20, 23, 25, 1043, 2950) THEN CAST({key} AS text)"
    " WHEN set_config('extra_float_digits', '3', true) IS NULL THEN NULL"
    " WHEN json_typeof(to_json({key})) = 'string' AND ascii(CAST({key} AS text)) <> 34"
    " THEN to_json({key}) #>> CAST(ARRAY[] AS text[]) ELSE CAST({key} AS text) END"
)
# `{text}` as a value of the type of `{key}`, which we need not know. The planner drops the CASE.
POSTGRESQL_VALUE = "CASE WHEN true THEN {text} ELSE {key} END"
# An expression has no declared type, so sqlite3 converts nothing.
SQLITE_VALUE = "+{key}"
# In a cursor: a column of the key holds both text and numbers, as only SQLite's can.
MIXED = "mixed"


def ranges_after(key: Sequence[T]) -> Iterator[tuple[Sequence[T], T]]:
    """The rows after a key, in order, as ranges: equal in some columns, and beyond it in the next.

    Each is a query of its own. An index cannot seek to `a > x OR (a = x AND b > y)`, and
    `(a, b) > (x, y)` is not in every database, nor right for mixed directions.
    """
    for count in reversed(range(len(key))):
        yield key[:count], key[count]


def equality(database: str) -> tuple[str, ...]:
    """The comparisons that say of a leading column that it equals a value.

    Told `=`, PostgreSQL drops the column from the order. It may then walk the primary key's index
    and discard the rows with other values, to the end of the table.
    """
    return (">=", "<=") if database == "postgresql" else ("=",)


def are_fit_to_store(keys: list[str]) -> bool:
    """Return whether each of these texts can be a unit's key as it is."""
    return max(map(len, keys)) <= LONGEST_KEY and storable(whole := "".join(keys)) == whole


def unit_key(text: str) -> str:
    """The database's keys may be longer than a unit's."""
    if len(text) <= LONGEST_KEY:
        return text
    return f"{text[:200]}...{hashlib.sha256(text.encode()).hexdigest()}"
