"""A Django queryset, read a page at a time from the last key."""

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from lazaretto.django_db import drop_dead_connections
from lazaretto.errors import UsageError
from lazaretto.sources.base import (
    LEFT_BEHIND,
    Block,
    BuiltIn,
    EarlierKeys,
    Entry,
    InBlocks,
    SeenKeys,
    Source,
)
from lazaretto.sources.keyset import are_fit_to_store, unit_key

_FETCHED_BY_KEY = 500


class Rows(BuiltIn[Any]):
    """What `queryset` returns.

    Ordered by primary key, a row never moves, and a cursor is all that a resume needs.

    In any other order a row moves when it is saved with a new value, as under `auto_now`. One that
    has moved ahead is ignored when it comes again, and those that have moved behind the cursor are
    looked for at the end. So a resume must know the keys of all finished units.
    """

    def __init__(self, rows: Any, page_size: int) -> None:
        from lazaretto.sources.queryset_pages import Pager  # which needs Django

        self._rows = rows
        self._page_size = page_size
        self._pager = Pager(rows, page_size)
        self.can_move = len(self._pager.names) > 1

    @property
    def reference(self) -> str:
        return f"queryset {self._rows.model._meta.label} by {','.join(self._pager.names)}"

    def total(self) -> int:
        drop_dead_connections()
        return int(self._rows.count())

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        return self._read(cursor, SeenKeys(), knows_all=not cursor)

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Any]]:
        seen = SeenKeys(earlier(recent=False) if self.can_move else ())
        return self._read(cursor, seen, knows_all=True)

    def _read(self, cursor: Any, seen: SeenKeys, *, knows_all: bool) -> Iterator[Entry[Any]]:
        if self.can_move:
            return self._once_each(cursor, seen, knows_all=knows_all)
        return InBlocks(self._pieces(cursor))

    def _pieces(self, cursor: Any) -> Iterator[Entry[Any] | Block]:
        from lazaretto.sources.queryset_pages import ModelBlock

        is_bare = not self._rows.query.select_related
        for keys, rows, positions in self._pager.pages_after(cursor):
            entry_at = partial(_entry_in_page, keys, positions)
            if rows and are_fit_to_store(keys):
                yield (ModelBlock if is_bare and ModelBlock.suits(rows) else Block)(
                    rows, keys, entry_at
                )
            else:
                yield from map(entry_at, count(), rows)

    def _once_each(self, cursor: Any, seen: SeenKeys, *, knows_all: bool) -> Iterator[Entry[Any]]:
        # Rows that units add must not be taken for ones that were left behind.
        known = cursor if isinstance(cursor, dict) else {"last_pk": self._last_pk()}
        facts = {"last_pk": known["last_pk"]}
        for pk, row, position in () if known.get(LEFT_BEHIND) else self._pager.after(cursor):
            if seen.count(key := unit_key(pk)) == 1:
                yield Entry(key, row, _cursor(position, facts))
        if knows_all and known["last_pk"] is not None:
            for pk, row in self._left_behind(known["last_pk"], seen):
                yield Entry(unit_key(pk), row, facts | {LEFT_BEHIND: True})

    def _last_pk(self) -> str | None:
        drop_dead_connections()
        last = self._pager.by_primary_key().reverse().first()
        return None if last is None else str(last[self._pager.pk.attname])

    def _left_behind(self, last_pk: str, seen: SeenKeys) -> Iterator[tuple[str, Any]]:
        pager = type(self._pager)
        as_pk = self._pager.pk.to_python
        every = self._pager.by_primary_key().filter(pk__lte=as_pk(last_pk))
        found = pager(every, max(self._page_size, _FETCHED_BY_KEY)).after(None)
        unseen = (pk for pk, _, _ in found if unit_key(pk) not in seen)
        while some := [*islice(unseen, min(self._page_size, _FETCHED_BY_KEY))]:
            rows = self._rows.filter(pk__in=[*map(as_pk, some)]).order_by("pk")
            yield from ((pk, row) for pk, row, _ in pager(rows, self._page_size).after(None))


def _entry_in_page(keys: list[str], positions: list[Any], index: int, row: Any) -> Entry[Any]:
    return Entry(unit_key(keys[index]), row, positions[index])


def _cursor(position: Any, facts: dict[str, Any]) -> Any:
    """Return a position with the facts that a resume needs."""
    if isinstance(position, list):
        return facts | {"text": position}
    return facts | position


def queryset(rows: Any, *, page_size: int = 1000) -> Source[Any]:
    """Read the rows of a Django queryset, one page at a time.

    Rows come in the order of the queryset's `order_by()`, or else by primary key. A unit's key is
    its row's primary key, and a resume continues after the last finished row. Units may update
    their rows, even so that they leave the filter or move in the order. No row is missed or
    repeated.

    Args:
        rows: A queryset or manager that gives models, or `values()` that include the primary key
            and the ordering fields. It can be ordered only by the model's own non-null fields.
        page_size: How many rows each query fetches.

    Raises:
        UsageError: The queryset cannot be read in pages, for example because it is sliced, is a
            union or uses a window function.

    Example:
        ```python
        unsent = sources.queryset(Invoice.objects.filter(sent=False))
        job.map("send", send_invoice, unsent)
        ```
    """
    if not hasattr(rows, "all") or not hasattr(rows := rows.all(), "query"):
        raise UsageError("sources.queryset needs a queryset, such as Order.objects.all().")
    if rows.query.is_sliced or rows.query.combinator:
        raise UsageError("A queryset that is sliced or combined cannot be resumed. Use filter().")
    if (
        rows.query.distinct_fields
        or rows.query.where.contains_over_clause
        or any(
            getattr(each, "contains_over_clause", False) for each in rows.query.annotations.values()
        )
    ):
        raise UsageError(
            "A queryset with a window or distinct(field) gives other rows when read in pages. "
            "Put it in a subquery: Model.objects.filter(pk__in=it.values('pk'))."
        )
    if not isinstance(page_size, int) or page_size < 1:
        raise UsageError("page_size= must be a whole number above 0.")
    return Rows(rows, page_size)
