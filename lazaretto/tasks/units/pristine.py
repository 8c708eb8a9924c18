"""A copy of an item as its source gave it, so that a later attempt gets it unchanged."""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import NoneType
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr

# Stands for the copy of an item that is not plain data. An attempt may have used up a file or a
# generator in it, and only the job's own code can make that again.
NO_COPY: Any = object()

_NUMBERS = (bool, int, float, complex, Decimal, Fraction)
_FIXED = frozenset((*_NUMBERS, NoneType, str, bytes, range, UUID, date, datetime, time, timedelta))
_FIXED_CLASSES = (*_FIXED, PurePath, Enum, AnyUrl, SecretStr, SecretBytes, bytearray)
_SEQUENCES = (list, tuple, set, frozenset, deque)
# An item may point at something huge that all items share, which would be copied for each.
_MOST_VALUES = 10_000


def pristine(item: Any, *, is_row: bool = False) -> Any:
    """`item` if nothing can change it, and else a copy or `NO_COPY`.

    With `is_row` it comes from a source of ours that makes each item anew, from stored data.
    """
    kind = type(item)
    if kind in _FIXED:
        return item
    if kind is dict and len(item) < _MOST_VALUES and _FIXED.issuperset(map(type, item.values())):
        return item.copy()
    try:
        return copy.deepcopy(item) if is_row or _is_plain(item) else NO_COPY
    except Exception:
        return NO_COPY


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
    """All that it holds, or None if it is no container of data."""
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
