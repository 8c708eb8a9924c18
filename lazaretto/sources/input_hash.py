"""A 128-bit hash of the whole of an input, which is the same in every process.

Hashes are stored, so a change to what one covers makes all stored work look new.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from types import NoneType
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr

from lazaretto.sources._s3 import S3Object
from lazaretto.values.annotations import type_name

_SIMPLE = frozenset((str, int, float, bool, NoneType))
_TEXT = frozenset((str,))
_BY_THEIR_TEXT = (Decimal, Fraction, complex, range, UUID, timedelta, AnyUrl)

# Gives the text that stands for a value that is not plain data, or raises `Opaque`.
Describe = Callable[[Any], str]


class Opaque(Exception):
    """An input holds something of which we cannot tell whether it has changed."""


def by_content(value: Any) -> str:
    """A file counts by its bytes, and an object in S3 by its ETag."""
    if isinstance(value, S3Object) and value.etag:
        return f"etag({value.etag!a})"
    if not isinstance(value, Path):
        raise Opaque(f"a {type_name(value)}")
    if value.exists() and not value.is_file():
        raise Opaque("a path that is not a plain file")
    with value.open("rb") as file:
        return f"file({hashlib.file_digest(file, 'sha256').hexdigest()})"


def input_hash(item: Any, describe: Describe = by_content) -> str:
    try:
        return hashlib.blake2b(as_text(item, describe).encode(), digest_size=16).hexdigest()
    except RecursionError:
        raise Opaque("itself, or is nested too deep") from None


def as_text(value: Any, describe: Describe) -> str:
    """Two values have the same text only if they are equal and of the same types."""
    try:
        if type(value) in _SIMPLE:
            return ascii(value)
        # The commonest input by far, without a call for each field.
        is_flat = isinstance(value, dict) and _SIMPLE.issuperset(map(type, value.values()))
        if is_flat and _TEXT.issuperset(map(type, value)):
            return f"row{sorted(value.items())!a}"
    except ValueError:  # an int with too many digits to be written in decimal
        if type(value) is int:
            return hex(value)
    if isinstance(value, Path | S3Object) or hasattr(value, "_sa_instance_state"):
        return describe(value)
    if (parts := _parts(value)) is None:
        return describe(value)
    texts = [as_text(part, describe) for part in parts]
    joined = ",".join(sorted(texts) if isinstance(value, Mapping | Set) else texts)
    return (
        f"{{{joined}}}" if isinstance(value, Mapping) else f"{type(value).__qualname__!a}({joined})"
    )


def _parts(value: Any) -> list[Any] | None:
    """All that makes up a piece of plain data, or None if it is none."""
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, str):
        return ["".join(value)]
    if isinstance(value, int | float):
        return [int(value) if isinstance(value, int) else float(value)]
    if isinstance(value, (*_BY_THEIR_TEXT, PurePath)):
        return [str(value)]
    if isinstance(value, date | time):
        return [value.isoformat(), str(getattr(getattr(value, "tzinfo", None), "key", ""))]
    if isinstance(value, SecretStr | SecretBytes):
        return [value.get_secret_value()]
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, BaseModel):
        fields = {name: getattr(value, name, None) for name in type(value).model_fields}
        return [fields, value.__pydantic_extra__, value.__pydantic_private__]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [{each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}]
    with suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        if "O" not in view.format and not hasattr(value, "mask"):  # bytes, or an array
            return [view.format, view.shape, hashlib.sha256(view.tobytes()).hexdigest()]
    return [*value] if isinstance(value, Sequence | Set) else None
