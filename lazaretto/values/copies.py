"""Takes an item's digest and a copy of it before its first call, which may change it."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PosixPath, PurePath
from types import NoneType
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr

from lazaretto.values.digest import digest, digest_of_form, digests_if_flat, is_flat_row

# Stands for the copy of an item that is not plain data. An attempt may have used up a file or a
# generator in it, and only the job's own code can make that again.
NO_COPY: Any = object()

_NUMBERS = (bool, int, float, complex, Decimal, Fraction)
_TIMES = (date, datetime, time, timedelta)
_FIXED = frozenset((*_NUMBERS, *_TIMES, NoneType, str, bytes, range, UUID, PosixPath))
_FIXED_CLASSES = (*_FIXED, PurePath, Enum, AnyUrl, SecretStr, SecretBytes, bytearray)
_SEQUENCES = (list, tuple, set, frozenset, deque)
# An item may point at something huge that all items share, which would be copied for each.
_MOST_VALUES = 10_000


def digest_and_copy(item: Any, *, is_row: bool = False) -> tuple[str, Any]:
    """Return the item's `digest`, and what `pristine` gives."""
    if type(item) is dict and is_flat_row(item):
        return digest_of_form(item), item.copy()
    return digest(item), pristine(item, is_row=is_row)


def digests_and_copies(rows: list[Any]) -> tuple[list[str], list[Any]]:
    """Return the same for many rows of a source of ours."""
    if digests := digests_if_flat(rows):
        return digests, [*map(type(rows[0]), rows)] if isinstance(rows[0], dict) else rows
    return [*map(digest, rows)], [pristine(row, is_row=True) for row in rows]


def pristine(item: Any, *, is_row: bool = False) -> Any:
    """Return `item` if nothing can change it, and else a copy or `NO_COPY`.

    With `is_row` it comes from a source of ours that makes each item anew, from stored data.
    """
    kind = type(item)
    if kind in _FIXED:
        return item
    if kind is dict and len(item) < _MOST_VALUES and are_fixed(item.values()):
        return item.copy()
    try:
        if isinstance(item, BaseModel) and all(map(are_fixed, _held_by(item))):
            return item.__copy__()
        if is_row and kind in (dict, list):
            return _copy_of_data(item)
        return copy.deepcopy(item) if is_row or _is_plain(item) else NO_COPY
    except Exception:
        return NO_COPY


def are_fixed(values: Iterable[Any]) -> bool:
    """Return whether nothing can change any of these values."""
    return _FIXED.issuperset(map(type, values))


def _held_by(model: BaseModel) -> Iterable[Iterable[Any]]:
    held = vars(model), model.__pydantic_extra__, model.__pydantic_private__
    return map(dict.values, filter(None, held))


def _copy_of_data(value: Any) -> Any:
    """Return a deep copy of data in which no part appears twice, far sooner than `deepcopy`."""
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _FIXED else _copy_of_data(v) for k, v in value.items()}
    if kind is list:
        return [each if type(each) in _FIXED else _copy_of_data(each) for each in value]
    return copy.deepcopy(value)


def _is_plain(item: Any) -> bool:
    unseen = [item]
    left = _MOST_VALUES
    while unseen:
        value = unseen.pop()
        if isinstance(value, _FIXED_CLASSES):
            continue
        if isinstance(value, dict | list | tuple) and len(value) > left:
            return False
        if (parts := _parts_of(value)) is None or (left := left - len(parts)) < 0:
            return False
        unseen += _not_fixed(parts)
    return True


def _not_fixed(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) not in _FIXED]


def _parts_of(value: Any) -> list[Any] | None:
    """Return all that a value holds, or None if it is no container of data."""
    attributes = [*getattr(value, "__dict__", {}).values()]
    if isinstance(value, dict):
        return [*value.values(), *_not_fixed(value), *attributes]
    if isinstance(value, _SEQUENCES):
        return [*value, *attributes]
    if isinstance(value, BaseModel):
        return [*attributes, value.__pydantic_extra__, value.__pydantic_private__]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return attributes or [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None
