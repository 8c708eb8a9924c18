"""A Django queryset, read a page at a time from the last key."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

from lazaretto.errors import UsageError
from lazaretto.tasks.django_db import drop_dead_connections
from lazaretto.tasks.sources.base import Entry, Source

_ORDERS = "Order by the model's own fields that cannot be null, or leave order_by() out."


class Rows(Source[Any]):
    def __init__(self, rows: Any, page_size: int) -> None:
        self._rows, self._page_size = rows, page_size
        meta = rows.model._meta
        own = {name: each for each in meta.concrete_fields for name in (each.name, each.attname)}
        # Each field, and whether it is descending.
        self._order: list[tuple[Any, bool]] = []
        for name in (*rows.query.order_by, "pk"):
            field = (own | {"pk": meta.pk}).get(name.lstrip("-")) if isinstance(name, str) else None
            if field is None or field.null or not field.concrete:
                raise UsageError(
                    f"A queryset that is ordered by {name} cannot be resumed. {_ORDERS}"
                )
            self._order.append((field, name.startswith("-") == rows.query.standard_ordering))
            if field.primary_key:
                break
        self._names = [f"{'-' * down}{field.attname}" for field, down in self._order]

    @property
    def reference(self) -> str:
        return f"queryset {self._rows.model._meta.label} by {','.join(self._names)}"

    def total(self) -> int:
        drop_dead_connections()
        return int(self._rows.count())

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        forwards = self._rows if self._rows.query.standard_ordering else self._rows.reverse()
        ordered = forwards.order_by(*self._names)
        while True:
            drop_dead_connections()
            page = (ordered.filter(self._after(cursor)) if cursor else ordered)[
                : self._page_size + 1
            ]
            found = self._by_keys(page)
            if cursor and tuple(cursor) in found:
                raise UsageError(f"The order by {','.join(self._names)} is not exact. {_ORDERS}")
            for keys, row in found.items():
                yield Entry(keys[-1], row, cursor := [*keys])
            if len(page) <= self._page_size:
                return

    def _by_keys(self, page: Any) -> dict[tuple[str, ...], Any]:
        """All keys first: a unit may change its row, and a join may give a row twice.

        The page has one row more than is used, so that such twins are seen together.
        """
        found: dict[tuple[str, ...], Any] = {}
        for row in page:
            if found.setdefault(tuple(self._keys(row)), row) != row:
                raise UsageError(
                    "A join gives several rows for one primary key. Map over its model."
                )
        more = len(page) > self._page_size and len(found) > 1
        return dict([*found.items()][:-1]) if more else found

    def _keys(self, row: Any) -> list[str]:
        try:
            return [
                str(row[f.attname] if isinstance(row, dict) else getattr(row, f.attname))
                for f, _ in self._order
            ]
        except (KeyError, AttributeError):
            needed = ", ".join(field.attname for field, _ in self._order)
            raise UsageError(
                f"The rows must be models, or values() that include {needed}."
            ) from None

    def _after(self, cursor: list[str]) -> Any:
        from django.db.models import Q

        choices, equal = [], dict[str, Any]()
        for (field, down), text in zip(self._order, cursor, strict=True):
            value = field.to_python(text)
            choices.append(Q(**equal, **{f"{field.attname}__{'lt' if down else 'gt'}": value}))
            equal[field.attname] = value
        return reduce(operator.or_, choices)


def queryset(rows: Any, *, page_size: int = 1000) -> Source[Any]:
    """The rows of a queryset or a manager, by primary key or in the order of its `order_by()`.

    A unit's key is its row's primary key. Units may change their rows, or take them out of the
    filter, but must not change a field that gives the order.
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
