"""Tells whether a value is still what it was.

It may have been through a conversion or through JSON, or be a stored value that today's type has
read. Nothing in it may be dropped or changed.
"""

import operator
import re
import reprlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal, InvalidOperation
from enum import Enum
from functools import partial
from itertools import chain
from numbers import Integral, Number
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import RootModel
from pydantic_core import to_json

from lazaretto.values.annotations import type_name
from lazaretto.values.fields import fields_by_any_name, has_fields, private_fields, public_fields
from lazaretto.values.prechecks import JSON_SCALARS, is_same_data

# A subclass of one of these, such as a Counter or NumPy's float64, is written as its base is.
_BASES = (
    str,
    int,
    float,
    bytes,
    dict,
    list,
    tuple,
    set,
    frozenset,
    datetime,
    date,
    time,
    timedelta,
)


class Difference(NamedTuple):
    """The first place at which two values differ."""

    path: str
    was: str
    now: str

    def __str__(self) -> str:
        where = f" at {self.path.removeprefix('.')}" if self.path else ""
        return f"{self.was}{where} would come back as {self.now}"


class LossError(ValueError):
    """A conversion has lost something. Its one argument is the `Difference`."""


def difference(was: Any, now: Any, *, exact: bool = True) -> Difference | None:
    """Return the first place at which the two differ, in value or in type. Values are not shown.

    Without `exact`, which is for jobs of format 1, a subclass of a built-in type may have become
    its base, and neither the order of keys nor what `_traits` gives is compared.
    """
    kind = type(was)
    if kind is type(now) and kind in JSON_SCALARS and was == now:
        return None
    if kind in (dict, list) and is_same_data(was, now):
        return None
    # It has been read by now. Pydantic's own stands where an annotation asks for an iterator.
    if isinstance(was, Iterator) and (not exact or kind.__name__ == "ValidatorIterator"):
        return None
    if isinstance(now, Iterator) and isinstance(was, list):
        now = [*now]
    if kind is not type(now) and (exact or base_of(was) is not type(now)):
        return Difference("", f"a {type_name(was)}", f"a {type_name(now)}")
    if has_fields(kind):
        one, other = (public_fields(each) | private_fields(each) for each in (was, now))
        return _in_mappings(one, other, exact)
    if found := _in_contents(was, now, exact):
        return found
    for name, trait in _traits(was).items() if exact else ():
        if difference(trait, _traits(now)[name]):
            return Difference("", f"the {name} of a {type_name(was)}", "another")
    return None


def base_of(value: object) -> type:
    """Return the type that `value` is written as."""
    if isinstance(value, Enum | bool) or has_fields(type(value)):
        return type(value)
    return next((base for base in _BASES if isinstance(value, base)), type(value))


def zone_of(moment: datetime | time) -> tuple[str | None, str | None]:
    """Return the key of a moment's `ZoneInfo`, and the name that was given to its `timezone`."""
    zone = moment.tzinfo
    is_named = type(zone) is timezone and zone.tzname(None) != str(timezone(zone.utcoffset(None)))
    return zone.key if isinstance(zone, ZoneInfo) else None, str(zone) if is_named else None


def _traits(value: Any) -> dict[str, Any]:
    """Return what a value has besides its contents, which `==` does not compare."""
    traits: dict[str, Any] = {}
    if isinstance(value, dict):
        traits["order"] = [*value]
    if isinstance(value, defaultdict):
        traits["default_factory"] = id(value.default_factory)
    if isinstance(value, deque):
        traits["maxlen"] = value.maxlen
    if isinstance(value, datetime | time):
        has_rules = value.tzinfo is not None and value.tzinfo.utcoffset(None) is None
        traits |= {"time zone": (has_rules, zone_of(value)), "fold": value.fold}
    if type(value) is not base_of(value):
        traits["attributes"] = object.__getstate__(value)
    return traits


def _in_contents(was: Any, now: Any, exact: bool) -> Difference | None:
    if isinstance(was, Mapping):
        return _in_mappings(was, now, exact)
    if isinstance(was, list | tuple | deque):
        return _in_sequences(was, now, exact)
    if isinstance(was, set | frozenset):
        return _in_mappings(dict.fromkeys(was), dict.fromkeys(now), exact)
    return None if _equal(was, now) else Difference("", f"a {type_name(was)}", "another value")


def _in_mappings(was: Mapping[Any, Any], now: Mapping[Any, Any], exact: bool) -> Difference | None:
    keys = {key: key for key in now}
    for key, each in was.items():
        if key not in keys:
            return Difference(f".{key}"[:80], f"a {type_name(each)}", "nothing")
        found = difference(key, keys[key], exact=exact) or difference(each, now[key], exact=exact)
        if found:
            return found._replace(path=f".{key}"[:80] + found.path)
    return None if len(was) == len(now) else Difference("", f"{len(was)} items", str(len(now)))


def _in_sequences(was: Any, now: Any, exact: bool) -> Difference | None:
    if len(was) != len(now):
        return Difference("", f"{len(was)} items", str(len(now)))
    for index, pair in enumerate(zip(was, now, strict=True)):
        if found := difference(*pair, exact=exact):
            return found._replace(path=f".{index}{found.path}")
    return None


def _equal(was: Any, now: Any) -> bool:
    kind: Any = type(was)
    if isinstance(was, Enum):
        return was is now
    if isinstance(was, datetime | time):
        return was.isoformat() == now.isoformat() and zone_of(was)[0] == zone_of(now)[0]
    if isinstance(was, Decimal | complex):
        return str(was) == str(now)
    if isinstance(was, float):
        return bool(was == now or (was != was and now != now))
    # An object with no `==`, or an array, has a serializer of the user's, which is trusted.
    with suppress(Exception):
        return kind.__eq__ is object.__eq__ or (was == now) is not False
    return True


def without_loss(given: Any, converted: Any, *, exact: bool = True) -> Any:
    """Return what to store of `given`, which pydantic has made into `converted`.

    Each part that was of its annotated type already stays as it is, and so do the keys that a
    `TypedDict` does not name. Raises `LossError` if a number or an item has been lost.
    """
    if given is converted:
        return given
    if not exact and _compares_equal(given, converted):
        return converted
    if has_fields(type(converted)):
        return given if isinstance(given, type(converted)) else converted
    if type(given) in (dict, list) and is_same_data(given, converted):
        return given
    keep = partial(without_loss, exact=exact)
    may_stay = exact and isinstance(given, type(converted))
    if isinstance(given, Mapping) and isinstance(converted, dict):
        if converted.keys() <= given.keys():
            keys = {key: key for key in converted}
            items = [
                (keep(k, keys.get(k, k)), keep(v, converted.get(k, v))) for k, v in given.items()
            ]
        elif len(converted) < len(given):
            raise LossError(Difference("", f"{len(given)} keys", str(len(converted))))
        elif not converted.keys() & given.keys():
            items = [*map(keep, given.items(), converted.items())]
        else:
            return converted
        if may_stay and _are_identical(chain(*given.items()), chain(*items)):
            return given
        for key, each in items:
            converted[key] = each
    elif isinstance(given, list | tuple) and type(converted) in (list, tuple):
        # In a union, pydantic may take a named tuple for the member that is a plain one.
        if may_stay and has_fields(type(given)) and _compares_equal(given, converted):
            return given
        kept = type(converted)(map(keep, given, converted))
        return given if may_stay and _are_identical(given, kept) else kept
    elif isinstance(given, list | tuple | Set) and isinstance(converted, set | frozenset):
        if len(converted) < len(given):
            raise LossError(Difference("", f"{len(given)} items", f"a set of {len(converted)}"))
        kinds = tuple({*map(type, converted)})
        if may_stay and given == converted and all(isinstance(each, kinds) for each in given):
            return given
    elif may_stay and (isinstance(given, date | float) or _compares_equal(given, converted)):
        return given
    elif _is_another_number(given, converted):
        raise LossError(Difference("", reprlib.repr(given), reprlib.repr(converted)))
    return converted


def _compares_equal(one: Any, other: Any) -> bool:
    with suppress(Exception):
        return (one == other) is True
    return False


def _are_identical(ones: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(map(operator.is_, ones, others))


def _is_another_number(given: Any, converted: Any) -> bool:
    if not (isinstance(given, str | Number) and isinstance(converted, int | float | Decimal)):
        return False
    if isinstance(given, Enum) or isinstance(converted, Enum | bool):
        return False
    # NumPy's float32 equals its float. So does its int64, even where that is rounded.
    compares_exactly = isinstance(given, int) or not isinstance(given, Integral)
    if compares_exactly and given == converted:
        return False
    text = str(given).strip()
    try:
        was = Decimal(text)
        now = Decimal(str(converted))
    except InvalidOperation:
        return True
    padded = re.match(r"0\d", text)  # a postcode or an account number
    return bool(padded) or not (was.is_nan() or was == now)


UNKNOWN: Any = object()


def first_change(stored: Any, made: Any, written: Any = UNKNOWN, path: str = "") -> str | None:
    """Describe the first part of `stored` that is dropped or changed in `made`, if there is one.

    `made` is what a type has made of `stored`, and may have more fields. `written` is the JSON data
    that the type writes for `made`, which tells what its aliases and serializers do.
    """
    if stored is made or (written is not UNKNOWN and to_json(stored) == to_json(written)):
        return None
    if has_fields(type(stored)) and isinstance(stored, type(made)):  # checked when it was read
        return None
    if isinstance(made, RootModel):
        made = made.root
    if isinstance(made, Iterator):  # writing it has used it up
        made = written
    if has_fields(type(stored)) and not isinstance(stored, tuple):
        stored = public_fields(stored)
    if isinstance(stored, Mapping) and (isinstance(made, Mapping) or has_fields(type(made))):
        return _in_fields(stored, made, written if isinstance(written, dict) else {}, path)
    if all(isinstance(each, list | tuple | deque | Set) for each in (stored, made)):
        return _in_items(stored, made, written, path)
    text = _as_json(made)
    if text == _as_json(stored) or (type(stored) is int and type(made) is float and stored == made):
        return None
    if written is not UNKNOWN and to_json(written) != text:
        return None  # The user's serializer need not write the same twice, as when it encrypts.
    now = "another" if type(made) is type(stored) else f"a {type_name(made)}"
    return f"the {type_name(stored)}{_at(path)} would become {now}"


def _in_fields(stored: Any, made: Any, written: dict[str, Any], path: str) -> str | None:
    if isinstance(made, Mapping):
        # JSON has only text as keys.
        known = dict(zip(written, made.values(), strict=False)) | dict(made)
    else:
        computed = stored.keys() & getattr(type(made), "__pydantic_computed_fields__", ())
        known = written | {name: getattr(made, name) for name in computed}
        known |= fields_by_any_name(made)
    for name, each in stored.items():
        place = f"{path}.{str(name)[:80]}"
        if name not in known:
            return f"{place[1:]} would be dropped"
        if found := first_change(each, known[name], written.get(name, UNKNOWN), place):
            return found
    return None


def _in_items(stored: Any, made: Any, written: Any, path: str) -> str | None:
    # A named tuple may have gained a field.
    if len(made) < len(stored) or (len(made) > len(stored) and not has_fields(type(made))):
        return f"the {len(stored)} items{_at(path)} would become {len(made)}"
    if not (isinstance(written, list) and len(written) == len(made)):
        written = [UNKNOWN] * len(made)
    pairs = [*zip(made, written, strict=True)]
    if not isinstance(made, Set):
        both = enumerate(zip(stored, pairs, strict=False))
        changes = (first_change(each, *pair, f"{path}.{index}") for index, (each, pair) in both)
        return next(filter(None, changes), None)
    # A set's order differs from one process to the next.
    unchanged = {_as_json(form) for pair in pairs for form in pair}
    for each in stored:
        if _as_json(each) not in unchanged and all(first_change(each, *pair) for pair in pairs):
            return f"an item of the set{_at(path)} would change"
    return None


def _as_json(value: Any) -> object:
    """Return the JSON that pydantic writes unasked, or else something that equals nothing."""
    with suppress(ValueError):
        return to_json(value, bytes_mode="base64")
    return object()


def _at(path: str) -> str:
    return f" at {path[1:]}" if path else ""
