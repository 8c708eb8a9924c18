"""Makes digests of data, which are the same in every process.

Two values have the same digest only if a function could not tell them apart: types, the order of a
dict and a time's zone all count. Digests are stored, so a change to what one covers makes all
stored work look new.
"""

import dataclasses
import marshal
from array import array
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from hashlib import blake2b
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from itertools import chain, islice, repeat
from pathlib import PurePath
from re import Pattern
from types import MappingProxyType, NoneType, SimpleNamespace
from typing import Any, cast
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr
from xxhash import xxh3_64_hexdigest

from lazaretto.evidence.masking import fields_of
from lazaretto.model.fitting import PARTIAL

_SIMPLE = frozenset((str, int, float, bool, bytes, NoneType))
_ADDRESSES = (IPv4Address, IPv4Network, IPv6Address, IPv6Network)
_BY_THEIR_TEXT = (Decimal, UUID, PurePath, date, timedelta, Fraction, complex, range, AnyUrl)
_BY_THEIR_ATTRIBUTES = (SimpleNamespace, UserDict, UserList, ChainMap)
# Later versions of `marshal` write an object differently if it has several references.
_MARSHAL = 2
# An item may point at something huge that all items share.
_MOST_VALUES = 10_000


def digest(value: Any) -> str:
    """Return 64 bits for `value`. They begin with `PARTIAL` if not all of it could be seen."""
    kind = type(value)
    if kind in _SIMPLE or (kind is dict and is_flat_row(value)):
        return digest_of_form(value)
    if isinstance(value, dict) and hasattr(kind, "_is_plain_dict") and is_flat_row(value):
        return digest_of_form((kind.__name__, dict(value)))
    if _is_django_model(cast(Any, kind)):
        fields = {name: each for name, each in vars(value).items() if name[0] != "_"}
        return PARTIAL + digest(fields).removeprefix(PARTIAL)
    return Digester(_MOST_VALUES).digest(value)


def digest_of_form(form: Any) -> str:
    """Return the digest of a value that is its own form. See `Digester.form`."""
    return xxh3_64_hexdigest(marshal.dumps(form, _MARSHAL))


def digests_if_flat(values: list[Any]) -> list[str] | None:
    """Return each value's digest if all are simple, or all are flat rows, in far less time."""
    forms: Iterable[Any] = values
    if not (kinds := {*map(type, values)}) <= _SIMPLE:
        kind = kinds.pop()
        is_row = kind is dict or hasattr(kind, "_is_plain_dict")
        if kinds or not is_row or max(map(len, values)) >= _MOST_VALUES:
            return None
        keys = {*chain.from_iterable(values)}
        parts = chain(keys, chain.from_iterable(map(dict.values, values)))
        if not _SIMPLE.issuperset(map(type, parts)):
            return None
        if kind is not dict:
            forms = zip(repeat(kind.__name__), map(dict, values))
    return [*map(xxh3_64_hexdigest, map(marshal.dumps, forms, repeat(_MARSHAL)))]


@lru_cache(1024)
def _is_django_model(kind: type) -> bool:
    return any(each.__module__ == "django.db.models.base" for each in kind.__mro__)


def is_flat_row(row: dict[Any, Any]) -> bool:
    """Return whether a dict is of ordinary size, and holds only numbers, text and the like."""
    return len(row) < _MOST_VALUES and _is_flat(row)


def _is_flat(row: dict[Any, Any]) -> bool:
    return _SIMPLE.issuperset(map(type, row.values())) and _SIMPLE.issuperset(map(type, row))


class _TooLarge(Exception):
    """A value holds more than its `Digester` may look at."""


class Digester:
    """Makes digests. A subclass decides what stands for a value that is not plain data."""

    def __init__(self, most_values: float = float("inf")) -> None:
        self._left = most_values
        self._is_partial = False

    def digest(self, value: Any) -> str:
        """Return the digest of `value`, which begins with `PARTIAL` if not all of it was seen."""
        try:
            hashed = digest_of_form(self.form(value))
        except Exception:  # It is too large or too deep, or a proxy that raises when looked at.
            with suppress(Exception):
                return PARTIAL + identity(value)
            return PARTIAL
        return PARTIAL + hashed if self._is_partial else hashed

    def hash(self, value: Any, size: int, salt: bytes = b"") -> str:
        """Return `size` bytes for `value`, in hex, which nobody could make collide."""
        data = marshal.dumps(self.form(value), _MARSHAL)
        return blake2b(salt + data, digest_size=size).hexdigest()

    def form(self, value: Any) -> Any:
        """Return `value` in the types that `marshal` writes. A tuple begins with a type's name."""
        kind = type(value)
        if kind in _SIMPLE:
            return value
        if kind is dict:
            return self._of_dict(value)
        if kind is list:
            return self._of_each(value)
        return self.of_object(value)

    def of_object(self, value: Any) -> Any:
        """Return what stands for a value of any type but those of JSON."""
        # One of ours that stands for much data, or for none, says what stands for it.
        if describe := getattr(type(value), "_digested_as", None):
            return "ours", describe(value)
        if (parts := self._parts(value)) is None:
            return "opaque", self.of_opaque(value)
        return self.name_of(type(value)), parts

    def of_opaque(self, value: Any) -> Any:
        """Return what stands for an object that may hold anything."""
        self._is_partial = True
        self._count(_MOST_VALUES // 10)
        return identity(value)

    def name_of(self, kind: type) -> str:
        return f"{kind.__module__}.{kind.__qualname__}"

    def _count(self, values: float) -> None:
        self._left -= values
        if self._left < 0:
            raise _TooLarge

    def _of_dict(self, value: dict[Any, Any]) -> Any:
        self._count(1 + len(value) / 10)
        if _is_flat(value):
            return value
        return "dict", self._of_each(value.keys()), self._of_each(value.values())

    def _of_each(self, values: Collection[Any]) -> list[Any]:
        self._count(1 + len(values) / 10)
        return [each if type(each) in _SIMPLE else self.form(each) for each in values]

    def _parts(self, value: Any) -> Any:
        """Return the form of all that makes up a piece of plain data, or None if it is none."""
        self._count(1)
        if isinstance(value, dict):
            factory = value.default_factory if isinstance(value, defaultdict) else None
            made_by = getattr(factory, "__qualname__", None)
            return self._of_dict(dict(value.items())), made_by, self._attributes(value)
        if isinstance(value, datetime | time):
            return value.isoformat(), value.fold, self.form(value.tzinfo)
        if isinstance(value, BaseModel):
            given = sorted(value.__pydantic_fields_set__)
            held = [vars(value), value.__pydantic_extra__, value.__pydantic_private__]
            return self._of_each(held), given
        if isinstance(value, Enum):
            return value.name, self.form(value.value)
        if isinstance(value, _BY_THEIR_TEXT + _ADDRESSES):
            return str(value)
        if isinstance(value, list | tuple | deque):
            return self._of_each(value), getattr(value, "maxlen", None), self._attributes(value)
        if isinstance(value, set | frozenset):
            return sorted(marshal.dumps(each, _MARSHAL) for each in self._of_each(value))
        if hasattr(value, "_sa_instance_state"):  # a row of an ORM, which may be a dataclass too
            return None
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            return self._of_dict(fields | getattr(value, "__dict__", {}))
        return self._parts_of_rarer(value)

    def _parts_of_rarer(self, value: Any) -> Any:
        if isinstance(value, str | int | float):
            plain = next(kind for kind in (str, int, float) if isinstance(value, kind))
            return "".join(value) if isinstance(value, str) else plain(value)
        if isinstance(value, ZoneInfo | timezone) or type(value).__name__ == "TzInfo":
            return str(value)
        if isinstance(value, SecretStr | SecretBytes):
            return value.get_secret_value()
        if isinstance(value, Pattern):
            return value.pattern, value.flags
        if isinstance(value, MappingProxyType):
            return self._of_dict(dict(value))
        if isinstance(value, _BY_THEIR_ATTRIBUTES):
            return self._attributes(value) or ()
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            held = self.form(value.tolist()) if value.dtype.hasobject else value.tobytes()
            return str(value.dtype), value.shape, held
        if isinstance(value, bytes | bytearray | memoryview | array):
            with memoryview(value) as view:
                return view.format, view.shape, view.tobytes()
        return None

    def _attributes(self, value: Any) -> Any:
        held = getattr(value, "__dict__", None)
        return self._of_dict(held) if held else None


_WRITTEN_WHOLE = (int, float, complex, Decimal, UUID, PurePath, date, time, timedelta, range, Enum)
# An item may point at something huge that all items share.
_PIECES = 2000
_DEPTH = 8
_WRITTEN_IN_ASCII = frozenset((int, float, bool, NoneType, Decimal, UUID, date, datetime))
_EMPTY = blake2b(digest_size=8)


def essence(item: object) -> bytes:
    """Return a few bytes that stand for `item`, and show where they end.

    It is quick for ints and short texts.
    """
    if type(item) is int and item.bit_length() <= 128:
        return b"i%x;" % item
    if type(item) is str and len(item) < 200 and item.isascii():
        return b"s%d:%s" % (len(item), item.encode())
    return b"d%s" % identity(item).encode()


def identity(item: object) -> str:
    """Return a short hash of `item`, of which only a bounded part is looked at.

    Objects count by their type and public attributes, since a `repr` may hold an address.
    """
    digest = _EMPTY.copy()
    if type(item) is str:
        data = item.encode(errors="surrogatepass")
        digest.update(b"%d:'%s" % (len(data) + 1, data))
        return digest.hexdigest()
    if type(item) is dict and (whole := _pieces_of_row(item)):
        digest.update(whole)
        return digest.hexdigest()
    for piece in islice(_pieces(item, _DEPTH), _PIECES):
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def _pieces_of_row(row: dict[Any, Any]) -> bytes | None:
    """Return all that `identity` hashes of a flat dict, in a third of the time, or else None."""
    if len(row) >= _PIECES // 2 or not (plan := _plan_for(*row)):
        return None
    text, fields = plan
    for name, written in fields:
        kind = type(value := row[name])
        if kind is str:
            size = len(value if value.isascii() else value.encode(errors="surrogatepass"))
            text += f"{written}{size + 1}:'{value}"
        elif kind in _WRITTEN_IN_ASCII:
            value = hex(value) if kind is int else str(value)
            text += f"{written}{len(value)}:{value}"
        else:
            return None
    return text.encode(errors="surrogatepass")


@lru_cache(64)
def _plan_for(*names: Any) -> tuple[str, list[tuple[str, str]]] | None:
    """Return how a dict with these keys begins, and each key in order with how it is written."""
    if not all(type(name) is str and name.isascii() for name in names):
        return None
    count = f"{{{len(names)}"
    return f"{len(count)}:{count}", [(name, f"{len(name) + 1}:'{name}") for name in sorted(names)]


def _pieces(item: Any, depth: int) -> Iterator[str | bytes]:
    if isinstance(item, str):
        yield f"'{item}"
    elif type(item) is int:
        yield hex(item)
    elif item is None or isinstance(item, _WRITTEN_WHOLE):
        yield str(item)
    elif depth == 0:
        return
    elif (fields := fields_of(item)) is not None:
        yield f"{{{len(fields)}"
        if len(fields) <= _PIECES:
            for name in sorted(fields, key=lambda n: n if isinstance(n, str) else identity(n)):
                yield from _pieces(name, depth - 1)
                yield from _pieces(fields[name], depth - 1)
    elif isinstance(item, Sequence) and not isinstance(item, bytes | bytearray | memoryview):
        yield f"[{len(item)}"
        for each in item:
            yield from _pieces(each, depth - 1)
    elif isinstance(item, set | frozenset):
        yield f"<{len(item)}"
        if len(item) <= _PIECES:
            yield from sorted(repr(list(islice(_pieces(each, 2), 50))) for each in item)
    else:
        yield type(item).__name__
        with suppress(TypeError, ValueError, BufferError), memoryview(item) as view:
            if "O" not in view.format:
                yield view.tobytes()
        public = {n: v for n, v in getattr(item, "__dict__", {}).items() if n[0] != "_"}
        yield from _pieces(public, depth - 1)
