"""Gives each run of an agent in a unit the name that it had in earlier attempts, by its inputs.

Runs that are side by side need not start in the same order twice. So a name is a step that holds a
digest of the run's inputs, and a run takes the first free name that has its own digest.

A unit that goes on from a save leaves out the runs before that. So the step has a digest of the
unit's last save too.
"""

import dataclasses
import hashlib
import inspect
import json
import threading
from collections import deque
from collections.abc import Iterator, Set
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from pathlib import PurePath
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from pydantic_ai import AbstractToolset, ModelRequest, ModelResponse
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models import Model

from lazaretto.errors import UsageError
from lazaretto.tasks.unit import Unit

_SHOWN_WHOLE = (str, int, float, type(None), date, time, timedelta, Decimal, Enum, PurePath, UUID)
# The other fields of a message's part are times and ids, which each attempt makes anew.
_SAID = ("part_kind", "tool_name", "args", "content")


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


class AgentInputs:
    """Tells whether two runs of an agent, in any process, were given the same data.

    Attributes:
        digest: of the data.
        objects: the parts that are not data, such as clients. The digest has only their kind.
    """

    def __init__(self, value: Any) -> None:
        self.objects: list[object] = []
        self.digest = digest_of(self._data(value, ()))

    def has_the_objects_of(self, other: "AgentInputs") -> bool:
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


_by_attempt = WeakKeyDictionary[object, dict[str, "RunNames"]]()


def numbered(name: str, nth: int) -> str:
    return name if nth == 1 else f"{name}#{nth}"


class RunName:
    """The name that one run has taken.

    Attributes:
        text: what the names of its steps begin with.
        key: the idempotency key of the unit or step that the run is in.
    """

    def __init__(self, text: str, key: str, passed_over: list[str], taken: set[str]) -> None:
        self.text = text
        self.key = key
        self._passed_over = passed_over
        self._taken = taken

    def check_before_a_tool(self) -> None:
        """Refuse a run that stands in for an earlier one, whose effects it would repeat."""
        for earlier in (name for name in self._passed_over if name not in self._taken):
            raise UsageError(
                f'The run "{self.text}" has a different prompt, history, deps or last save than '
                f'"{earlier}" had in an earlier attempt, so its tools might repeat the effects of '
                "that run. Compute values that vary in a step, or give each run that is meant to "
                "differ its own checkpointed(name=). If you retry with the same inputs, this "
                "continues as a new run."
            )


class RunNames:
    """Names the agent runs in one attempt of a unit or a step. Any thread may use it."""

    def __init__(self) -> None:
        self._digests: dict[str, list[str]] = {}
        self._taken: set[str] = set()
        self._running: dict[str, tuple[str, AgentInputs]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, unit: Unit) -> "RunNames":
        return _by_attempt.setdefault(unit._opened(), {}).setdefault(unit.idempotency_key, cls())

    @contextmanager
    def taken(self, unit: Unit, name: str, inputs: AgentInputs) -> Iterator[RunName]:
        """Hold a name for one run of an agent, for as long as that lasts."""
        with self._lock:
            self._refuse_a_lookalike(name, inputs)
            found = self._take(unit, name, inputs.digest)
            self._running[found.text] = name, inputs
        try:
            yield found
        finally:
            with self._lock:
                del self._running[found.text]

    def _refuse_a_lookalike(self, name: str, inputs: AgentInputs) -> None:
        for its_name, other in self._running.values():
            looks_alike = (its_name, other.digest) == (name, inputs.digest)
            if looks_alike and not inputs.has_the_objects_of(other):
                raise UsageError(
                    f'Two runs named "{name}" are running at once, and differ only in objects '
                    "that are not data, so a resume could mix them up. Give each its own "
                    "checkpointed(agent, name=...)."
                )

    def _take(self, unit: Unit, name: str, digest: str) -> RunName:
        passed_over: list[str] = []
        is_new = False
        saved = AgentInputs(unit.saved).digest

        def first_use() -> list[str]:
            nonlocal is_new
            is_new = True
            return [digest, saved]

        for nth in count(1):
            if (text := numbered(name, nth)) in self._taken:
                continue
            if text not in self._digests:
                self._digests[text] = unit.step(text, first_use)
            its_digest, its_saved = self._digests[text]
            if its_digest == digest and its_saved == saved:
                break
            if its_digest == digest or its_saved == saved:
                passed_over.append(text)
        self._taken.add(text)
        return RunName(text, unit.idempotency_key, passed_over if is_new else [], self._taken)
