"""What holds the state of limits, and the holder for jobs that run without a worker."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from lazaretto.model.limits import LimitState, Setting, User

T = TypeVar("T")

# Gets the states and the time, and may change the states. It may be called more than once.
Update = Callable[[list[LimitState], float], T]


class Limits(Protocol):
    """The limits that some runs share. Any call may raise `Unavailable`."""

    def change(self, names: Sequence[str], update: Update[T]) -> T:
        """Call `update` on these limits, and keep what it does to all of them or to none."""

    def setting(self, name: str) -> Setting:
        """What an operator has set."""

    def has_ended(self, user: User) -> bool:
        """Whether its run is over, so that its permits are free."""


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
        """A run in this process gives its permits back itself, however it ends."""
        return False
