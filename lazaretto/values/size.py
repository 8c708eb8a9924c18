"""Refusing a value that is too large to store, before any copy of it is made."""

import dataclasses
import pickle
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from lazaretto.errors import Rejected
from lazaretto.values.annotations import type_name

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
    """JSON repeats an object for each reference to it, so a small value may have a huge one."""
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
