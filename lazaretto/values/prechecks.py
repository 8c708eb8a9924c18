"""Looks at a value quickly, before the codec spends time or memory on it.

A value that is its own JSON data needs no round trip through pydantic. One that is too large to
store is refused before any copy of it is made.
"""

import dataclasses
import io
import pickle
import typing
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, NoReturn

from pydantic import BaseModel

from lazaretto.errors import Rejected
from lazaretto.model.records import TAG
from lazaretto.values.annotations import type_name

JSON_SCALARS = frozenset((int, float, bool, str, NoneType))
# Larger values gain nothing from this, and are left to the checks of size and depth.
_MOST_ITEMS = 64
_DEEPEST = 3
_LARGEST = 2**16
_BYTES_AN_ITEM = 12

# Gives the copy, with about how many bytes its JSON has.
Copier = Callable[[Any], tuple[Any, int] | None]


def is_same_data(one: Any, other: Any) -> bool:
    """Return whether two values hold only built-in types, and agree in type, order and value."""
    written = built_in_bytes(one)
    return written is not None and written == built_in_bytes(other)


def built_in_bytes(value: Any) -> bytes | None:
    """Return bytes by which to compare `value`, or None unless it holds only built-in types.

    They are never stored or loaded. `==` would take a Counter for a dict, and a walk in Python
    would be several times slower.
    """
    writer = _BuiltInsOnly(written := io.BytesIO(), 5)
    writer.fast = True  # or the bytes would depend on which parts are one object
    try:
        writer.dump(value)
    except (ValueError, RecursionError):
        return None
    return written.getvalue()


class _BuiltInsOnly(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:
        raise ValueError("it is not built in")


def copier_for(annotation: Any, depth: int = _DEEPEST) -> Copier | None:
    """Return a function that copies a small dict or list which fits the annotation exactly.

    For any other value it returns None. An annotation that names more than JSON's own types, or has
    a validator, has no copier.
    """
    kind = typing.get_origin(annotation) or annotation
    *keys, member = typing.get_args(annotation) or (Any,)
    if not depth or kind not in (Any, dict, list) or keys not in ([], [str], [Any]):
        return None
    is_union = typing.get_origin(member) in (typing.Union, UnionType)
    members = typing.get_args(member) if is_union else (NoneType if member is None else member,)
    if all(isinstance(each, type) and each in JSON_SCALARS for each in members):
        return _copier(kind, frozenset(members), None)
    if member is Any:
        return _copier(kind, JSON_SCALARS, copier_for(Any, depth - 1))
    inner = copier_for(member, depth - 1)
    return _copier(kind, frozenset(), inner) if inner else None


def _copier(container: Any, scalars: frozenset[object], inner: Copier | None) -> Copier:
    takes_dicts = container is not list
    takes_lists = container is not dict

    def copy(value: Any) -> tuple[Any, int] | None:
        is_dict = type(value) is dict
        if not (takes_dicts if is_dict else takes_lists and type(value) is list):
            return None
        if len(value) > _MOST_ITEMS or (is_dict and TAG in value):
            return None
        data = value.copy()
        size = 0
        for key, each in value.items() if is_dict else enumerate(value):
            if is_dict:
                if type(key) is not str or not key.isascii():
                    return None
                size += len(key)
            if (kind := type(each)) not in scalars:
                if not (inner and (copied := inner(each))):
                    return None
                data[key] = copied[0]
                size += copied[1]
            elif kind is str:
                # Text that is printable has no half of a surrogate pair, which JSON cannot hold.
                if not (each.isascii() or each.isprintable()):
                    return None
                size += len(each)
            elif kind is int and each.bit_length() > 64:
                return None
        return (data, size + _BYTES_AN_ITEM * len(data) + 2) if size < _LARGEST else None

    return copy


LARGEST_VALUE = 256 * 2**20


class _Counter:
    """A file that keeps only the count of its bytes, and stops its writer at the limit."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += len(data)
        if self.size > LARGEST_VALUE:
            raise OverflowError


class _Measurer(pickle.Pickler):
    """Walks a value at the speed of C. Nothing that it writes is kept or loaded."""

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        parts: Any = ()
        if isinstance(value, BaseModel):
            parts = vars(value), value.__pydantic_extra__
        elif isinstance(value, Mapping):
            parts = value.items()
        elif isinstance(value, list | tuple | set | frozenset | deque):
            parts = value
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        elif isinstance(value, str | bytes):
            parts = [bytes(len(value))]
        return list, (), None, iter(parts)


def refuse_if_huge(value: object) -> None:
    """Raise `Rejected` if the value's JSON would be too large, without making that JSON.

    JSON repeats an object for each reference to it, so a small value may have a huge one.
    """
    measurer = _Measurer(counter := _Counter(), 5)
    measurer.fast = True  # or it would write each object only once
    with suppress(Exception):  # Any other fault is named when the value is encoded.
        measurer.dump((vars(value), value.model_extra) if isinstance(value, BaseModel) else value)
    check_size(value, counter.size)


def check_size(value: object, size: int) -> None:
    if size > LARGEST_VALUE:
        raise Rejected(
            f"a {type_name(value)} that is past the limit of {LARGEST_VALUE // 2**20} MiB. Save it "
            "yourself, and return where it is."
        )
