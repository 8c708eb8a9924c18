"""The hash under which format 1 has stored an item's output for `reuse=`. It must not change."""

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence, Set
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
_BY_THEIR_TEXT = (Decimal, Fraction, complex, range, UUID, timedelta, AnyUrl, PurePath)


class Opaque(Exception):
    """An item holds something of which we cannot tell whether it has changed."""


def format_1_hash(item: Any) -> str:
    return hashlib.blake2b(_as_text(item).encode(), digest_size=16).hexdigest()


def _as_text(value: Any) -> str:
    if isinstance(value, OrderedDict):  # Format 1 left its order out, so nothing there is its own.
        return f"ordered({_as_text([*value.items()])})"
    with suppress(ValueError):  # an int with too many digits to be written in decimal
        if type(value) in _SIMPLE:
            return ascii(value)
        is_flat = isinstance(value, dict) and _SIMPLE.issuperset(map(type, value.values()))
        if is_flat and all(type(name) is str for name in value):
            return f"row{sorted(value.items())!a}"
    if type(value) is int:
        return hex(value)
    if isinstance(value, S3Object) and value.etag:
        return f"etag({value.etag!a})"
    if isinstance(value, Path):
        with value.open("rb") as file:
            return f"file({hashlib.file_digest(file, 'sha256').hexdigest()})"
    texts = [*map(_as_text, _parts(value))]
    joined = ",".join(sorted(texts) if isinstance(value, Mapping | Set) else texts)
    name = type(value).__qualname__
    return f"{{{joined}}}" if isinstance(value, Mapping) else f"{name!a}({joined})"


def _parts(value: Any) -> list[Any]:
    if isinstance(value, S3Object) or hasattr(value, "_sa_instance_state"):
        raise Opaque(f"a {type_name(value)}")
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, str):
        return ["".join(value)]
    if isinstance(value, int | float):
        return [int(value) if isinstance(value, int) else float(value)]
    if isinstance(value, _BY_THEIR_TEXT):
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
    if isinstance(value, Sequence | Set):
        return [*value]
    raise Opaque(f"a {type_name(value)}")
