"""Reading a queryset a page at a time, from the last key. This module needs Django."""

from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from django.db import connections, models
from django.db.models import lookups
from django.db.models.base import ModelState
from django.db.models.query import ModelIterable, ValuesIterable

from lazaretto.django_db import drop_dead_connections
from lazaretto.errors import UsageError
from lazaretto.model.fitting import PARTIAL
from lazaretto.sources import keyset
from lazaretto.sources.base import Block
from lazaretto.values.arguments import from_data, to_data
from lazaretto.values.copies import NO_COPY, pristine
from lazaretto.values.digest import digest, digests_if_flat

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


class Page(NamedTuple):
    """Rows, with the primary key of each as text, and the position after each."""

    keys: list[str]
    rows: list[Any]
    positions: list[Any]


class ModelBlock(Block):
    """A block of models that hold only their own fields, of which only those are copied."""

    @classmethod
    def suits(cls, rows: list[Any]) -> bool:
        if not isinstance(rows[0], models.Model) or len({*map(type, rows)}) > 1:
            return False
        names = set[str]().union(*map(vars, rows)) - {"_state"}
        return not any(name.startswith("_") for name in names)

    def digests_and_copies(self) -> tuple[list[str], list[Any]]:
        fields = [vars(row).copy() for row in self.items]
        self._kind = type(next(iter(self.items)))
        self._database = fields[0]["_state"].db
        for each in fields:
            del each["_state"]
        if flat := digests_if_flat(fields):
            return [PARTIAL + each for each in flat], fields
        return [*map(digest, self.items)], [pristine(each, is_row=True) for each in fields]

    def original(self, fields: Any) -> Any:
        if fields is NO_COPY:
            return NO_COPY
        model, state = object.__new__(self._kind), ModelState()
        state.db, state.adding = self._database, False
        vars(model).update(_state=state, **fields)
        return model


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
        for page in self.pages_after(position):
            yield from zip(*page, strict=True)

    def pages_after(self, position: Any) -> Iterator[Page]:
        if isinstance(position, dict):
            position = {"own": position["own"]} if "own" in position else position["text"]
        while True:
            drop_dead_connections()
            rows = self._page(position)
            page = self._without_twins(rows)
            if position in page.positions:
                raise UsageError(
                    f"The order by {','.join(self.names)} is not exact, so its pages do not "
                    f"advance. {_ORDERS}"
                )
            yield page
            if len(rows) <= self._page_size:
                return
            position = page.positions[-1]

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

    def _without_twins(self, rows: list[Any]) -> Page:
        """Every key is read before any unit runs, since a unit may change its row."""
        keys = self._texts_of(rows, self._order[-1][0])
        if self._own_forms:
            positions: list[Any] = [*map(self._take_own_position, rows)]
        else:
            texts = (self._texts_of(rows, field) for field, _ in self._order[:-1])
            positions = [*map(list, zip(*texts, keys, strict=True))]
        if len({*keys}) < len(keys):
            first: dict[str, int] = {}
            for at, (key, row) in enumerate(zip(keys, rows, strict=True)):
                if self._content(rows[first.setdefault(key, at)]) != self._content(row):
                    raise UsageError(
                        "A join gives several different rows for one primary key. Map over a "
                        "queryset of the joined model instead."
                    )
            page = Page(*([each[at] for at in first.values()] for each in (keys, rows, positions)))
        else:
            page = Page(keys, rows, positions)
        has_more = len(rows) > self._page_size and len(page.keys) > 1
        return Page(*(each[: -1 if has_more else None] for each in page))

    def _content(self, row: Any) -> Any:
        if not isinstance(row, models.Model):
            return [row]
        return [getattr(row, name, None) for name in self._forwards.query.annotation_select]

    def _take_own_position(self, row: Any) -> Any:
        holder = row if isinstance(row, dict) else vars(row)
        return {"own": to_data([holder.pop(name) for name in self._own_forms])}

    def _texts_of(self, rows: list[Any], field: Any) -> list[str]:
        getter = itemgetter if rows and isinstance(rows[0], dict) else attrgetter
        try:
            return [*map(str, map(getter(field.attname), rows))]
        except (KeyError, AttributeError):
            needed = ", ".join(field.attname for field, _ in self._order)
            raise UsageError(
                f"The rows must be models, or values() that include {needed}."
            ) from None
