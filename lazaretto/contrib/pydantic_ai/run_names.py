"""Giving each run of an agent in a unit the name that it had in earlier attempts.

Runs that are side by side need not start in the same order twice. So a name is a step that holds a
digest of the run's inputs, and a run takes the first free name that has its own digest.

A unit that goes on from a save leaves out the runs before that. So the step has a digest of the
unit's last save too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from weakref import WeakKeyDictionary

from lazaretto.contrib.pydantic_ai.inputs import Inputs
from lazaretto.errors import UsageError
from lazaretto.tasks.unit import Unit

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
        """A run that stands in for an earlier one would repeat its effects, under other keys."""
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
        self._running: dict[str, tuple[str, Inputs]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, unit: Unit) -> "RunNames":
        return _by_attempt.setdefault(unit._opened(), {}).setdefault(unit.idempotency_key, cls())

    @contextmanager
    def taken(self, unit: Unit, name: str, inputs: Inputs) -> Iterator[RunName]:
        """Around a run."""
        with self._lock:
            self._refuse_a_lookalike(name, inputs)
            found = self._take(unit, name, inputs.digest)
            self._running[found.text] = name, inputs
        try:
            yield found
        finally:
            with self._lock:
                del self._running[found.text]

    def _refuse_a_lookalike(self, name: str, inputs: Inputs) -> None:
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
        saved = Inputs(unit.saved).digest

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
