"""Holds the state of limits for one process, and what operators have set for them.

The settings are in the store, so that they outlast Redis. `cache/limits.py` has the state that
workers share.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from lazaretto.model.limits import LimitState, Setting, User
from lazaretto.storage.backends.base import Store, all_names
from lazaretto.storage.naming import job_key, newest_first, number_of

T = TypeVar("T")

# Gets the states and the time, and may change the states. It may be called more than once.
Update = Callable[[list[LimitState], float], T]


class Limits(Protocol):
    """The limits that some runs share. Any call may raise `Unavailable`."""

    def change(self, names: Sequence[str], update: Update[T]) -> T:
        """Call `update` on these limits, and keep what it does to all of them or to none."""

    def setting(self, name: str) -> Setting:
        """Return what an operator has set for a limit."""

    def has_ended(self, user: User) -> bool:
        """Return whether a user's run is over, so that its permits are free."""


class MemoryLimits:
    """The `Limits` of one process, which its threads share."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._states: dict[str, LimitState] = {}
        self._lock = threading.Lock()

    def change(self, names: Sequence[str], update: Update[T]) -> T:
        with self._lock:
            states = [self._states.setdefault(name, LimitState(name=name)) for name in names]
            return update(states, self._now())

    def setting(self, name: str) -> Setting:
        return Setting()

    def has_ended(self, user: User) -> bool:
        """Return False: a run in this process gives its permits back itself, however it ends."""
        return False


class LimitSettings:
    """Stores what operators set for limits.

    Each change is an object of its own, and the one with the highest number holds.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, name: str) -> Setting:
        folder = _folder(name)
        for last in filter(number_of, self._store.names(folder, limit=1)):
            if data := self._store.get(f"{folder}/{last}"):
                return Setting.model_validate_json(data)
        return Setting()

    def change(self, name: str, decide: Callable[[Setting], Setting]) -> Setting:
        """Store what `decide` makes of the setting, asking again if another change was first."""
        self._store.create(f"limits/{job_key(name)}", name.encode())
        while True:
            old = self.get(name)
            new = decide(old).model_copy(update={"number": old.number + 1})
            key = f"{_folder(name)}/{newest_first(new.number)}"
            if self._store.create(key, new.model_dump_json().encode()):
                return new

    def names(self) -> list[str]:
        """Return the names of the limits that have ever been set."""
        found = (self._store.get(f"limits/{key}") for key in all_names(self._store, "limits"))
        return [name.decode() for name in found if name]


def _folder(name: str) -> str:
    return f"limit-settings/{job_key(name)}"
