"""Holds new units as plain tuples, and makes the objects of one only when they are asked for."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, overload

from lazaretto.tasks.units.pending import Pending

# A unit's number, item, key and digest; the copy of its item; and its `Pending`, or else the
# function that makes that from this tuple.
Row = tuple[int, Any, str, str, Any, Pending | Callable[[Any], Pending]]


def pending_of(row: Row) -> Pending:
    origin = row[5]
    return origin if isinstance(origin, Pending) else origin(row)


class Rows(Sequence[Pending]):
    """New units that follow one another, such as a batch.

    Attributes:
        have_earlier: whether any of them may have `Pending.earlier`.
    """

    def __init__(self, rows: list[Row], *, have_earlier: bool) -> None:
        self.rows = rows
        self.have_earlier = have_earlier
        self._made: dict[int, Pending] = {}

    @property
    def items(self) -> list[Any]:
        return [*map(itemgetter(1), self.rows)]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Pending: ...

    @overload
    def __getitem__(self, index: slice) -> list[Pending]: ...

    def __getitem__(self, index: int | slice) -> Pending | list[Pending]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        row = self.rows[index]
        return self._made.get(row[0]) or self._made.setdefault(row[0], pending_of(row))
