"""A row's text as a model. A date or a number that could be read two ways is never guessed."""

import re
import types
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, BeforeValidator, PlainValidator, ValidationError, WrapValidator
from pydantic.fields import FieldInfo

from lazaretto.values.annotations import members

_NEGATIVE = re.compile(r"^\((\d.*)\)$|^(\d.*)-$")
_NO_DIGIT = re.compile(r"\D")
# For each decimal mark: a whole part, which the other mark or a space may group, and a fraction.
_NUMBER_WITH = {
    point: re.compile(
        rf"([1-9]\d{{0,2}}(?:[{other} '\u00a0\u202f\u2019]\d{{3}})+|\d*)(?:[{point}](\d+))?"
    )
    for point, other in ((".", ","), (",", "."))
}
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2(\d{4})(?:,?[\sT]+(\d.*))?")
_YEAR_FIRST = re.compile(r"(\d{4})([./-])(\d{1,2})\2(\d{1,2})(?:,?[\sT]+(\d.*))?")
_BEFORE_CLOCK = re.compile(r"(.*?\d{4})(?:,?\s+(?:at\s)?(\d.*))?")
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?|(?=\s*[ap]))\s*(?:(?P<half>[ap])\.?m\b\.?)?"
    r"\s*(?P<zone>[a-z]{1,5})?\s*(?:(?P<sign>[-+])(?P<hours>\d\d??)(?::?(?P<minutes>\d\d))?)?"
    r"(?(sign)(?: [a-z]{3,5})?)",
    re.IGNORECASE,
)
_NAMED_MONTHS = [f.replace("%b", m) for f in ("%d %b %Y", "%b %d %Y") for m in ("%b", "%B")]


# For each column: its order of day and month or its decimal mark, and the first cell to show it.
Habits = dict[str, list[str]]
# A cell's value, and the habit that it shows, if any.
Reading = tuple[Any, str | None]
Reader = Callable[[str, str], Reading]
_MARKS = {".": "a decimal point", ",": "a decimal comma"}


class Unclear(ValueError):
    """Finishes a sentence that begins with the cell."""


def field_key(name: str) -> str:
    return re.sub(r"[\s_.\u200b-]+", "", name.lower())


def misfit(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    return f"does not fit {error.title}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}."


class ModelBuilder:
    """Builds a model from each row, and remembers each column's way of writing."""

    def __init__(
        self, model: type[BaseModel], decimal: Literal[".", ","] | None, date_format: str | None
    ) -> None:
        self._model = model
        self._decimal = decimal
        self._date_format = date_format
        self._fields: dict[str, tuple[str, FieldInfo]] = {}
        self._readers: dict[str, tuple[str, Reader]] = {}
        # For each field that must have a column, the headers that would do.
        self.required: list[set[str]] = []
        for name, field in model.model_fields.items():
            choices = getattr(field.validation_alias, "choices", [field.validation_alias])
            spellings = [each for each in choices if isinstance(each, str)] or [name]
            self._fields |= {field_key(each): (name, field) for each in spellings}
            if field.is_required():
                self.required.append({*map(field_key, spellings)})
        decorators = model.__pydantic_decorators__
        validators = [each.info for each in decorators.field_validators.values()]
        self._own = {name for each in validators if each.mode != "after" for name in each.fields}
        if any(each.info.mode != "after" for each in decorators.model_validators.values()):
            self._own.add("*")
        takes_any = "*" in self._own or model.model_config.get("extra") == "allow"
        self.known = () if takes_any else self._fields.keys()

    def build(self, row: dict[str, str], delimiter: str, habits: Habits) -> tuple[Any, str | None]:
        """The model, or else the row and what is wrong with it. A good row adds to `habits`."""
        values: dict[str, Any] = {}
        shown: Habits = {}
        for column, text in row.items():
            name, read = self._readers.get(column) or self._reader_for(column)
            if name in values:
                return row, f"has two columns for {name}. Name every column with names=[...]."
            try:
                value, habit = read(text, delimiter)
                if habit:
                    shown[column] = _agreeing(habits.get(column), habit, text.strip())
                if value is not _DEFAULT:
                    values[name] = value
            except Unclear as error:
                return row, f"has {text.strip()!r} in the column {column}, which {error}."
        try:
            item = self._model.model_validate(values, by_name=True, by_alias=False)
        except ValidationError as error:
            return row, misfit(error)
        habits.update(shown)
        return item, None

    def _reader_for(self, column: str) -> tuple[str, Reader]:
        """Return the name of a column's field, and the function that reads its cells."""
        name, field = self._fields.get(field_key(column), (column, None))
        parsers = BeforeValidator, PlainValidator, WrapValidator
        read: Reader = _as_text
        if field and not (
            self._own & {name, "*"} or any(isinstance(each, parsers) for each in field.metadata)
        ):
            kinds = _kinds(field.annotation)
            read = _as_text if kinds == {str} else partial(self._value, field, kinds)
        return self._readers.setdefault(column, (name, read))

    def _value(self, field: FieldInfo, kinds: set[Any], text: str, delimiter: str) -> Reading:
        if not text.strip() and (types.NoneType in kinds or str not in kinds):
            if field.is_required() and types.NoneType not in kinds:
                raise Unclear("is empty")
            return None if field.is_required() else _DEFAULT, None
        if str in kinds:
            return text, None
        if not kinds.isdisjoint(_NUMBERS):
            # Where semicolons part the cells, a point is as likely to part thousands.
            return _number(text.strip(), self._decimal, delimiter == ";" or kinds <= _WHOLE)
        if kinds & {date, datetime}:
            return _moment(text.strip(), self._date_format)
        return (_clock(text.strip())[1:] if time in kinds else text.strip()), None


def _as_text(text: str, delimiter: str) -> Reading:
    return text, None


def _agreeing(earlier: list[str] | None, habit: str, text: str) -> list[str]:
    if earlier and earlier[0] != habit:
        option = 'date_format="%d/%m/%Y"' if habit.endswith("first") else 'decimal="."'
        raise Unclear(
            f"has {habit}, while {earlier[1]!r} above it has {earlier[0]}. Correct one of them, "
            f"or say which is meant, as in {option}"
        )
    return earlier or [habit, text[:40]]


_DEFAULT = object()
_NUMBERS = (int, float, Decimal)
_WHOLE = {int, types.NoneType}


def _kinds(annotation: Any) -> set[Any]:
    return {_kind(each) for each in members(annotation)}


def _kind(member: Any) -> Any:
    name = getattr(member, "__name__", "")
    # Pydantic's PastDate, AwareDatetime and so on are not subclasses of date and datetime.
    return datetime if name.endswith("Datetime") else date if name.endswith("Date") else member


def _number(text: str, decimal: str | None, doubt_point: bool) -> Reading:
    if text.isdecimal():
        return text, None
    # Accountants write a negative amount in brackets, or with its sign last.
    text = _NEGATIVE.sub(r"-\1\2", text.replace("\u2212", "-"))
    sign, digits = (text[0], text[1:]) if text[0] in "+-" else ("", text)
    # For each decimal mark that the text could have, the number that it would then be.
    by_mark = {}
    for point, pattern in _NUMBER_WITH.items():
        found = pattern.fullmatch(digits)
        if found and digits and decimal in (None, point):
            by_mark[point] = _NO_DIGIT.sub("", found[1]) + (f".{found[2]}" if found[2] else "")
    readings = {*by_mark.values()}
    if len(readings) > 1 and (doubt_point or "," in digits):
        one, other = sorted(readings)
        raise Unclear(f'could be {one} or {other}. Say which with decimal="." or decimal=","')
    if not readings and decimal and re.fullmatch(r"[\d.,]+", digits):
        raise Unclear(f"is not a number with decimal={decimal!r}")
    if len(readings) != 1:  # as pydantic reads it, such as 1.234 or 1.5e3
        return text, _MARKS["."] if "." in text and not decimal else None
    habit = _MARKS[next(iter(by_mark))] if len(by_mark) == 1 and not decimal else None
    return sign + readings.pop(), habit


def _moment(text: str, date_format: str | None) -> Reading:
    if date_format:
        with suppress(ValueError):
            read = datetime.strptime(text, date_format)
            # Python checks the name of the zone, and then drops it.
            is_utc = "%Z" in date_format and not read.tzinfo and re.search("UTC|GMT", text)
            return read.replace(tzinfo=UTC) if is_utc else read, None
        if found := _BEFORE_CLOCK.fullmatch(text):
            with suppress(ValueError):
                return f"{datetime.strptime(found[1], date_format).date()}{_clock(found[2])}", None
        if not re.match(r"\d{4}-\d\d-\d\d", text):
            raise Unclear(f"does not match date_format={date_format!r}")
    advice = 'Say how to read it, as in date_format="%d/%m/%Y"'
    habit = None
    if found := _YEAR_FIRST.fullmatch(text):
        year = int(found[1])
        month = int(found[3])
        day = int(found[4])
    elif found := _DAY_AND_MONTH.fullmatch(text):
        year = int(found[4])
        month, day = sorted([int(found[1]), int(found[3])])
        if month != day <= 12:
            raise Unclear(f"could have the day or the month first. {advice}")
        if month != day:
            habit = "the day first" if int(found[1]) == day else "the month first"
    else:
        found = _BEFORE_CLOCK.fullmatch(text)
        words, clock = found.groups() if found else ("", None)
        for form in _NAMED_MONTHS:
            with suppress(ValueError):
                named = datetime.strptime(re.sub(r"[\s,.-]+", " ", words).strip(), form)
                return f"{named.date()}{_clock(clock)}", None
        # Pydantic would take digits for seconds since 1970.
        raise Unclear(f"is not a date that can be read only one way. {advice}")
    return f"{year:04}-{month:02}-{day:02}{_clock(found[5])}", habit


def _clock(text: str | None) -> str:
    """Return a time of day as it follows a date in ISO 8601."""
    if not (text and (found := _CLOCK.fullmatch(text))):
        return f"T{text}" if text else ""
    hour = int(found["hour"])
    if half := found["half"]:
        if not 1 <= hour <= 12:
            raise Unclear("has an hour that AM or PM cannot go with")
        hour = hour % 12 + 12 * (half.lower() == "p")
    zone = "Z" if found["zone"] else ""
    if found["sign"]:
        zone = f"{found['sign']}{found['hours']:0>2}:{found['minutes'] or '00'}"
    elif zone and found["zone"].upper() not in ("Z", "UTC", "GMT"):
        raise Unclear(
            f"names its zone as {found['zone']}, and such names stand for several offsets. Write "
            "the offset, or give the field a validator"
        )
    return f"T{hour:02}{found['rest'] or ':00'}{zone}"
