"""The answer that a draft stands for, and what the schema alone can tell is wrong with it."""

import math
import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import pydantic
from pydantic_core import SchemaError

from lazaretto.errors import UsageError
from lazaretto.operations.review_forms.drafts import Drafts
from lazaretto.operations.review_forms.fields import TYPED, Field
from lazaretto.values.answers import MISSING, Fault, faults_of
from lazaretto.values.typed_numbers import parse_typed

Path = list[str | int]

_LEFT_OUT: Any = object()
_WHOLE = re.compile(r"[+-]?[0-9]{1,4000}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,4})?")
_FORMATS = {
    "date": (date, "Give a whole date: day, month and year."),
    "date-time": (datetime, "Give a whole date, and a time of day."),
    "time": (time, "Give a time of day, with hours and minutes."),
    "duration": (timedelta, "Give a length of time, such as 01:30:00 or 3 days."),
    "uuid": (UUID, "Give a UUID, such as 123e4567-e89b-12d3-a456-426614174000."),
}
_NUMBER_TYPES = {"integer": int, "number": float, "decimal": Decimal}
NOT_JSON = 'This is not JSON. Put text in double quotes, as in "Bern" or {"city": "Bern"}.'
_OUT_OF_DATE = "The form does not fit the question. Load the page again."


class Reading:
    """One draft, read. A fault's path is that of its field: a part's place at each level.

    Attributes:
        value: the answer, as JSON data. Fields that were left at their default are not in it.
        unreadable: the faults of fields that stand for no value.
        doubts: the bounds that are not kept. The type has the last word: it may fix a value.
    """

    def __init__(self, fields: list[Field], draft: Any, *, for_display: bool = False) -> None:
        """`for_display` keeps the defaults in `value`."""
        self._drafts = Drafts(fields)
        self._for_display = for_display
        self.unreadable: list[Fault] = []
        self.doubts: list[Fault] = []
        value = self._read(fields[0], draft, [])
        self.value = fields[0].default if value is _LEFT_OUT else value

    def _read(self, field: Field, draft: Any, path: Path) -> Any:
        if field.kind in ("fixed", "omitted"):
            return field.default if field.kind == "fixed" else _LEFT_OUT
        # The schema's copy of a default may not be that value, nor even fit the type.
        is_untouched = field.has_default and draft == self._drafts.initial(field)
        if is_untouched and field.name and not (field.is_telling or self._for_display):
            return _LEFT_OUT
        if field.kind in TYPED:
            return self._typed(field, _as(str, draft), path)
        parts = self._drafts.parts(field)
        if field.kind in ("choice", "switch"):
            if (pick := _as(dict, draft).get("pick")) is None:
                return self._missing(field, path, "Choose one.")
            return self._read(_part(parts, pick), draft.get("value"), [*path, pick])
        if field.kind in ("group", "tuple"):
            if len(_as(list, draft)) != len(parts):
                raise UsageError(_OUT_OF_DATE)
            values = [self._read(part, draft[n], [*path, n]) for n, part in enumerate(parts)]
            if field.kind == "tuple":
                return [*map(_present, parts, values)]
            return {p.name: v for p, v in zip(parts, values, strict=True) if v is not _LEFT_OUT}
        return self._several(field, parts, _as(list, draft), path)

    def _several(self, field: Field, parts: list[Field], draft: list[Any], path: Path) -> Any:
        if not (draft or field.required or field.has_default):
            return _LEFT_OUT
        self._check_bounds(list, field, draft, path)
        if field.kind == "choices":
            return [_part(parts, pick).default for pick in draft]
        read = (self._read(parts[0], each, [*path, n]) for n, each in enumerate(draft))
        items = [_present(parts[0], each) for each in read]
        if field.kind == "list":
            return items
        keys = [key for key, _ in items]
        for number, key in enumerate(keys):
            if key and key in keys[:number]:
                self._cannot_read([*path, number, 0], "This name is in the list already.")
        return {key or "": value for key, value in items}

    def _typed(self, field: Field, text: str, path: Path) -> Any:
        if not text.strip():
            if field.nullable and (field.required or field.has_default):
                return None
            is_cleared = field.kind == "text" and field.has_default and not field.format
            if not is_cleared:
                return self._missing(field, path, MISSING)
        if field.kind == "json":
            try:
                return parse_typed(text)
            except ValueError:
                return self._cannot_read(path, NOT_JSON)
        if field.kind != "text":
            return self._number(field, text.strip(), path)
        if field.format in _FORMATS:
            text = text.strip()
            kind, advice = _FORMATS[field.format]
            # Pydantic would take a bare number for seconds since 1970.
            if _NUMBER.fullmatch(text) or _faults(kind, {}, text):
                return self._cannot_read(path, advice)
        else:
            self._check_bounds(str, field, text, path)
        return text

    def _number(self, field: Field, text: str, path: Path) -> Any:
        is_number = _NUMBER.fullmatch(text) and math.isfinite(float(text))
        if field.kind == "number or text":
            if not (is_number and Decimal(repr(float(text))) == Decimal(text)):
                return text
        elif field.kind == "integer" and not _WHOLE.fullmatch(text):
            return self._cannot_read(path, "Give a whole number, in digits only, such as 1200.")
        elif field.kind != "integer" and not is_number:
            return self._cannot_read(path, "Give a number, with no commas, such as 1200.5.")
        kind = _NUMBER_TYPES.get(field.kind, float)
        value = text if kind is Decimal else kind(text)
        self._check_bounds(kind, field, value, path)
        return value

    def _check_bounds(self, kind: type, field: Field, value: Any, path: Path) -> None:
        bounds = field.bounds
        if kind is Decimal:
            counts = ("max_digits", "decimal_places")
            bounds = {n: int(b) if n in counts else Decimal(str(b)) for n, b in bounds.items()}
        self.doubts += [Fault(path=path, text=each.text) for each in _faults(kind, bounds, value)]

    def _missing(self, field: Field, path: Path, advice: str) -> Any:
        return self._cannot_read(path, advice) if field.required else _LEFT_OUT

    def _cannot_read(self, path: Path, advice: str) -> Any:
        self.unreadable.append(Fault(path=path, text=advice))
        return _LEFT_OUT


def _faults(kind: Any, bounds: dict[str, Any], value: Any) -> list[Fault]:
    # A bound that pydantic cannot apply here, such as a pattern for Python's `re`, is the type's.
    with suppress(SchemaError, TypeError):
        bounded: Any = Annotated[kind, pydantic.Field(**bounds)]
        try:
            pydantic.TypeAdapter(tuple[bounded]).validate_python((value,))
        except pydantic.ValidationError as error:
            return faults_of(error)
    return []


def _present(field: Field, value: Any) -> Any:
    """For a place in a list, which cannot be left out."""
    return field.default if value is _LEFT_OUT else value


def _as(kind: type, draft: Any) -> Any:
    if not isinstance(draft, kind):
        raise UsageError(_OUT_OF_DATE)
    return draft


def _part(parts: list[Field], pick: Any) -> Field:
    if type(pick) is not int or not 0 <= pick < len(parts):
        raise UsageError(_OUT_OF_DATE)
    return parts[pick]
