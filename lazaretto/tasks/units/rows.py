"""Holds new units as plain tuples, and makes the objects of one only when they are asked for."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Final, overload

from lazaretto.tasks.units.pending import Pending
from lazaretto.values.copies import NO_COPY

# A unit's number, item, key and digest; the copy of its item; and its `Pending`, or else the
# function that makes that from this tuple.
Row = tuple[int, Any, str, str, Any, Pending | Callable[[Any], Pending]]
NUMBER: Final = 0
ITEM: Final = 1
KEY: Final = 2
DIGEST: Final = 3
COPY: Final = 4
ORIGIN: Final = 5


def pending_of(row: Row) -> Pending:
    origin = row[ORIGIN]
    return origin if isinstance(origin, Pending) else origin(row)


class Rows(Sequence[Pending]):
    """New units that follow one another, such as a batch.

    Attributes:
        have_earlier: whether any of them may have `Pending.earlier`.
    """

    def __init__(self, rows: list[Row], *, have_earlier: bool) -> None:
        self._rows = rows
        self.have_earlier = have_earlier
        self._made: dict[int, Pending] = {}

    def column(self, part: int) -> list[Any]:
        return [*map(itemgetter(part), self._rows)]

    def as_given(self) -> list[Any]:
        """Return data like each item before its call, without making any `Pending`."""
        return [row[ITEM] if row[COPY] is NO_COPY else row[COPY] for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Pending: ...

    @overload
    def __getitem__(self, index: slice) -> list[Pending]: ...

    def __getitem__(self, index: int | slice) -> Pending | list[Pending]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        row = self._rows[index]
        return self._made.get(row[NUMBER]) or self._made.setdefault(row[NUMBER], pending_of(row))
