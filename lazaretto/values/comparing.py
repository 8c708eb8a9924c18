"""Whether a value is still what it was, after a conversion or a trip through JSON."""

import re
import reprlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from enum import Enum
from numbers import Integral, Number
from typing import Any, NamedTuple

from lazaretto.values.annotations import type_name
from lazaretto.values.fields import has_fields, private_fields, public_fields

_JSON_SCALARS = frozenset((str, int, float, bool, type(None)))
# A subclass of one of these, such as a defaultdict or NumPy's float64, may come back as its base.
_BASES = (str, int, float, bytes, dict, list, tuple, datetime, date, timedelta)


class Difference(NamedTuple):
    """The first place at which two values differ."""

    path: str
    was: str
    now: str

    def __str__(self) -> str:
        where = f" at {self.path.removeprefix('.')}" if self.path else ""
        return f"{self.was}{where} would come back as {self.now}"


class LossError(Exception):
    """A conversion has lost something. Its one argument is the `Difference`."""


def difference(was: Any, now: Any) -> Difference | None:
    """The first place at which the two differ, in value or in type. Values are not shown."""
    kind = type(was)
    if kind is type(now) and kind in _JSON_SCALARS and was == now:
        return None
    if isinstance(was, Iterator):  # it has been read by now, so there is nothing to compare
        return None
    if isinstance(now, Iterator) and isinstance(was, list):
        now = [*now]
    if kind is not type(now) and base_of(was) is not type(now):
        return Difference("", f"a {type_name(was)}", f"a {type_name(now)}")
    if has_fields(kind):
        fields = (public_fields(each) | private_fields(each) for each in (was, now))
        return _in_mappings(*fields)
    if isinstance(was, Mapping):
        return _in_mappings(was, now)
    if isinstance(was, list | tuple | deque):
        return _in_sequences(was, now)
    if isinstance(was, set | frozenset):
        return _in_mappings(dict.fromkeys(was), dict.fromkeys(now))
    return None if _equal(was, now) else Difference("", f"a {type_name(was)}", "another value")


def base_of(value: object) -> type:
    """The type that `value` is stored as."""
    if isinstance(value, Enum | bool) or has_fields(type(value)):
        return type(value)
    return next((base for base in _BASES if isinstance(value, base)), type(value))


def _in_mappings(was: Mapping[Any, Any], now: Mapping[Any, Any]) -> Difference | None:
    keys = {key: key for key in now}
    for key, each in was.items():
        if key not in keys:
            return Difference(f".{key}"[:80], f"a {type_name(each)}", "nothing")
        if found := difference(key, keys[key]) or difference(each, now[key]):
            return found._replace(path=f".{key}"[:80] + found.path)
    return None if len(was) == len(now) else Difference("", f"{len(was)} items", str(len(now)))


def _in_sequences(was: Any, now: Any) -> Difference | None:
    if len(was) != len(now):
        return Difference("", f"{len(was)} items", str(len(now)))
    kinds = [*map(type, was)]
    # An embedding has thousands of numbers, and this way no Python runs for each.
    if _JSON_SCALARS.issuperset(kinds) and kinds == [*map(type, now)] and was == now:
        return None
    for index, pair in enumerate(zip(was, now, strict=True)):
        if found := difference(*pair):
            return found._replace(path=f".{index}{found.path}")
    return None


def _equal(was: Any, now: Any) -> bool:
    kind: Any = type(was)
    if isinstance(was, datetime | time):
        zones = {getattr(each.tzinfo, "key", None) for each in (was, now)}
        return was.isoformat() == now.isoformat() and len(zones) == 1
    if isinstance(was, Decimal):
        return str(was) == str(now)
    if isinstance(was, float) and was != was:
        return bool(now != now)
    # An object with no `==`, or an array, has a serializer of the user's, which is trusted.
    with suppress(Exception):
        return kind.__eq__ is object.__eq__ or (was == now) is not False
    return True


def without_loss(given: Any, converted: Any) -> Any:
    """What to store of `given`, which pydantic has made into `converted`.

    That is `converted`, but for what a wider type holds on top: a subclass's fields, and the keys
    that a `TypedDict` does not name. Raises `LossError` if a number or an item has been lost.
    """
    with suppress(Exception):
        if given is converted or (given == converted) is True:
            return converted
    if has_fields(type(converted)):
        return given if isinstance(given, type(converted)) else converted
    if isinstance(given, Mapping) and isinstance(converted, dict):
        if converted.keys() <= given.keys():
            converted.update((k, without_loss(v, converted.get(k, v))) for k, v in given.items())
        elif len(converted) < len(given):
            raise LossError(Difference("", f"{len(given)} keys", str(len(converted))))
        elif not converted.keys() & given.keys():
            _each_without_loss(given, converted)
            values = _each_without_loss(given.values(), converted.values())
            converted.update(zip([*converted], values, strict=False))
    elif isinstance(given, list | tuple | Set) and isinstance(converted, set | frozenset):
        if len(converted) < len(given):
            raise LossError(Difference("", f"{len(given)} items", f"a set of {len(converted)}"))
    elif isinstance(given, list | tuple) and type(converted) in (list, tuple):
        return type(converted)(_each_without_loss(given, converted))
    elif _is_another_number(given, converted):
        raise LossError(Difference("", reprlib.repr(given), reprlib.repr(converted)))
    return converted


def _each_without_loss(given: Iterable[Any], converted: Iterable[Any]) -> list[Any]:
    return [*map(without_loss, given, converted)]


def _is_another_number(given: Any, converted: Any) -> bool:
    if not (isinstance(given, str | Number) and isinstance(converted, int | float | Decimal)):
        return False
    if isinstance(given, Enum) or isinstance(converted, Enum | bool):
        return False
    if not isinstance(given, Integral) and given == converted:  # as NumPy's float32 does
        return False
    text = str(given).strip()
    try:
        was = Decimal(text)
        now = Decimal(str(converted))
    except InvalidOperation:
        return True
    padded = re.match(r"0\d", text)  # a postcode or an account number
    return bool(padded) or not (was.is_nan() or was == now)
