"""Reading a queryset a page at a time, from the last key. This module needs Django."""

from collections.abc import Iterator
from typing import Any

from django.db import connections, models
from django.db.models import lookups
from django.db.models.query import ModelIterable, ValuesIterable

from lazaretto.django_db import drop_dead_connections
from lazaretto.errors import UsageError
from lazaretto.sources import keyset
from lazaretto.values.arguments import from_data, to_data

_ORDERS = "Order by the model's own fields that cannot be null, or leave order_by() out."
_OWN_FORMS = {"postgresql": keyset.POSTGRESQL_TEXT, "sqlite": keyset.SQLITE_VALUE}
_LOOKUPS = {"=": lookups.Exact, ">=": lookups.GreaterThanOrEqual, "<=": lookups.LessThanOrEqual}
_PLAIN_KEYS = (models.IntegerField, models.UUIDField, models.CharField)


class _Template(models.Func):  # type: ignore[misc]
    """SQL from `keyset`, with a column and perhaps a text filled in."""

    def __init__(self, sql: str, *parts: Any) -> None:
        super().__init__(*parts, output_field=models.Field())
        self._sql = sql

    def as_sql(self, compiler: Any, connection: Any, **context: Any) -> tuple[str, list[Any]]:
        compiled = [compiler.compile(each) for each in self.source_expressions]
        texts = dict(zip(("key", "text"), (sql for sql, _ in compiled), strict=False))
        return self._sql.format(**texts), [each for _, params in compiled for each in params]


class Pager:
    """Reads a queryset in pages, each starting after the last row of the page before.

    A position is a list of Python's texts for the key, or `{"own": the database's forms}`.
    """

    def __init__(self, rows: Any, page_size: int) -> None:
        self._page_size = page_size
        meta = rows.model._meta
        self.pk = meta.pk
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
        self.names = [f"{'-' * down}{field.attname}" for field, down in self._order]
        self._forwards = rows if rows.query.standard_ordering else rows.reverse()
        self._vendor = connections[rows.db].vendor
        self._own_forms = self._annotations(rows)

    def _annotations(self, rows: Any) -> dict[str, Any]:
        is_plain = len(self._order) == 1 and isinstance(self._order[0][0], _PLAIN_KEYS)
        has_room = issubclass(rows._iterable_class, ModelIterable | ValuesIterable)
        if is_plain or not has_room or self._vendor not in _OWN_FORMS:
            return {}
        return {
            f"lazaretto_key_{at}": _Template(_OWN_FORMS[self._vendor], models.F(field.attname))
            for at, (field, _) in enumerate(self._order)
        }

    def by_primary_key(self) -> Any:
        """The same rows, each as a dict of its primary key alone."""
        return self._forwards.prefetch_related(None).order_by("pk").values(self.pk.attname)

    def after(self, position: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each row after `position`, with its primary key before it and its position after."""
        if isinstance(position, dict):
            position = {"own": position["own"]} if "own" in position else position["text"]
        while True:
            drop_dead_connections()
            page = self._page(position)
            found = self._without_twins(page)
            if any(each == position for _, _, each in found):
                raise UsageError(
                    f"The order by {','.join(self.names)} is not exact, so its pages do not "
                    f"advance. {_ORDERS}"
                )
            yield from found
            if len(page) <= self._page_size:
                return
            position = found[-1][2]

    def _page(self, position: Any) -> list[Any]:
        """With one row more than is used, so that the twins that a join makes are seen together."""
        ordered = self._forwards.annotate(**self._own_forms).order_by(*self.names)
        size = self._page_size + 1
        if not position:
            return [*ordered[:size]]
        page: list[Any] = []
        for equal, (column, value, down) in keyset.ranges_after(self._paired(position)):
            beyond = (lookups.LessThan if down else lookups.GreaterThan)(column, value)
            signs = keyset.equality(self._vendor)
            same = (_LOOKUPS[sign](column, value) for column, value, _ in equal for sign in signs)
            page += ordered.filter(*same, beyond)[: size - len(page)]
            if len(page) == size:
                break
        return page

    def _paired(self, position: Any) -> list[tuple[Any, Any, bool]]:
        """Each column of the key, what to compare it to, and whether it is descending."""
        is_own = isinstance(position, dict)
        paired = []
        values = from_data(position["own"]) if is_own else position
        for (field, down), value in zip(self._order, values, strict=True):
            column = models.F(field.attname)
            if not is_own:
                bound = models.Value(field.to_python(value), getattr(field, "target_field", field))
            else:
                bound = models.Value(value, models.Field())
            if is_own and self._vendor == "postgresql":
                bound = _Template(keyset.POSTGRESQL_VALUE, column, bound)
            paired.append((column, bound, down))
        return paired

    def _without_twins(self, page: list[Any]) -> list[tuple[str, Any, Any]]:
        """Every key is read before any unit runs, since a unit may change its row."""
        found: dict[str, tuple[str, Any, Any]] = {}
        for row in page:
            position = self._take_position(row)
            pk = self._text_of(row, self._order[-1][0])
            if self._content(found.setdefault(pk, (pk, row, position))[1]) != self._content(row):
                raise UsageError(
                    "A join gives several different rows for one primary key. Map over a queryset "
                    "of the joined model instead."
                )
        more = len(page) > self._page_size and len(found) > 1
        return [*found.values()][: -1 if more else None]

    def _content(self, row: Any) -> Any:
        if not isinstance(row, models.Model):
            return [row]
        return [getattr(row, name, None) for name in self._forwards.query.annotation_select]

    def _take_position(self, row: Any) -> Any:
        if not self._own_forms:
            return [self._text_of(row, field) for field, _ in self._order]
        holder = row if isinstance(row, dict) else vars(row)
        return {"own": to_data([holder.pop(name) for name in self._own_forms])}

    def _text_of(self, row: Any, field: Any) -> str:
        try:
            return str(row[field.attname] if isinstance(row, dict) else getattr(row, field.attname))
        except (KeyError, AttributeError):
            needed = ", ".join(field.attname for field, _ in self._order)
            raise UsageError(
                f"The rows must be models, or values() that include {needed}."
            ) from None
