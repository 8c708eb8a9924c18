"""Telling whether two runs of an agent, in any process, were given the same."""

import dataclasses
import hashlib
import inspect
import json
from collections import deque
from collections.abc import Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_ai import AbstractToolset, ModelRequest, ModelResponse
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model

_SHOWN_WHOLE = (str, int, float, type(None), date, time, timedelta, Decimal, Enum, PurePath, UUID)
# The other fields of a message's part are times and ids, which each attempt makes anew.
_SAID = ("part_kind", "tool_name", "args", "content")


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


class Inputs:
    """A value, as far as it is data.

    Attributes:
        digest: of the data.
        objects: the parts that are not data, such as clients. The digest has only their kind.
    """

    def __init__(self, value: Any) -> None:
        self.objects: list[object] = []
        self.digest = digest_of(self._data(value, ()))

    def has_the_objects_of(self, other: "Inputs") -> bool:
        return [*map(id, self.objects)] == [*map(id, other.objects)]

    def _data(self, value: Any, around: tuple[int, ...]) -> Any:
        if isinstance(value, _SHOWN_WHOLE):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) in around:
            return None
        if (parts := _parts_of(value)) is None:
            self.objects.append(value)
            return _kind_of(value)
        found = [self._data(each, (*around, id(value))) for each in parts]
        # Their order may differ from one process to the next.
        return sorted(found, key=json.dumps) if isinstance(value, Set | dict) else found


def _parts_of(value: Any) -> list[Any] | None:
    if isinstance(value, AbstractAgent | AbstractToolset | Model | type):
        return None
    if isinstance(value, ModelRequest | ModelResponse):
        return [getattr(part, name, None) for part in value.parts for name in _SAID]
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, list | tuple | Set | deque):
        return [*value]
    if isinstance(value, BaseModel):
        return [type(value).__qualname__, *value]
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if each.compare]
        return [type(value).__qualname__, *(getattr(value, name, None) for name in names)]
    return None


def _kind_of(value: Any) -> str:
    if isinstance(value, AbstractAgent):
        return f"agent {value.name}"
    if isinstance(value, Model):
        return value.model_id
    is_named = inspect.isclass(value) or inspect.isroutine(value)
    return str((value if is_named else type(value)).__qualname__)
