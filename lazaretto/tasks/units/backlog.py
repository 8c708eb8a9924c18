"""The calls of a stage that are still to be made: ready now, or waiting until a time."""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter

from lazaretto.tasks.units.pending import UnitCall


class Backlog:
    """The calls that a `Scheduler` has yet to start.

    Attributes:
        ready: the lowest unit first. So a retry goes before new units, and a batch is halved depth
            first.
        waiting: the first to be due first.
    """

    def __init__(self) -> None:
        self.ready: list[UnitCall] = []
        self.waiting: list[UnitCall] = []

    def __bool__(self) -> bool:
        return bool(self.ready or self.waiting)

    def add(self, call: UnitCall) -> None:
        if call.due:
            insort(self.waiting, call, key=attrgetter("due"))
        else:
            insort(self.ready, call, key=attrgetter("unit.number"))

    def wake(self, now: float) -> None:
        """Make those ready whose wait is over."""
        while self.waiting and self.waiting[0].due <= now:
            call = self.waiting.pop(0)
            call.due = 0
            self.add(call)

    def lowest(self, waits_for: Callable[[UnitCall], bool]) -> UnitCall | None:
        """Of those that are ready, and of the waiting ones that are worth waiting for."""
        calls = [*self.ready[:1], *filter(waits_for, self.waiting)]
        return min(calls, key=attrgetter("unit.number"), default=None)

    @property
    def has_halves(self) -> bool:
        """Whether a batch is being halved, which a new run would begin again."""
        return any(call.is_half for call in self.ready)
