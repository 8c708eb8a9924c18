"""What a run tells the process around it, and asks of it."""

from collections.abc import Awaitable, Callable, Iterable
from types import CoroutineType
from typing import Any

from lazaretto.model.events import Evidence, Place
from lazaretto.model.position import Position
from lazaretto.tasks.run.ownership import FinalRecord, OwnedLog


class Hooks:
    """The points at which a run can be watched or steered. These defaults do neither.

    A worker's pool process, a dry run, a drill and `lazaretto.testing` each have a subclass.
    """

    # Whether every unit must run alone, with all before it saved.
    watches_each_unit = False
    # Whether the run is that of a child inside a step of its parent.
    inline = False

    def __init__(self) -> None:
        # See `RUNNING`, `REACHED` and `BEGAN`.
        self.counters = memoryview(bytearray(24)).cast("q")

    def started(self, owned: OwnedLog) -> None:
        """A run begins. A hook can end it by `owned.suspend`."""

    def moved(self, position: Position) -> None:
        """The run is now at `position`."""

    def items_for(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        """The items that a map is really to run on."""
        return items

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function that a stage is really to call."""
        return fn

    def found(self, args: tuple[Any, ...]) -> None:
        """The next unit, which runs alone, has these arguments. Its set-up has not run yet."""

    def saved(self) -> None:
        """The run has written a checkpoint."""

    def unwound(self, final_record: FinalRecord) -> None:
        """The job function has been left, and this is about to be written."""

    def interruption(self, before: Place) -> str | None:
        """Why the run should give the job up before this unit, if it should."""
        return None

    def stopping(self) -> bool:
        """Whether the worker is shutting down, which breaks things that units rely on."""
        return False

    def complete(self, evidence: Evidence) -> Evidence:
        """Add what was measured at the current position."""
        return evidence


def between(
    before: Callable[[], object], fn: Callable[..., Any], after: Callable[[], object]
) -> Callable[..., Any]:
    """`fn`, with `before` each of its calls and `after` each that returns, awaited or not."""

    async def awaited(returned: Awaitable[Any]) -> Any:
        output = await returned
        after()
        return output

    def call(*args: Any) -> Any:
        before()
        if isinstance(returned := fn(*args), CoroutineType):
            return awaited(returned)
        after()
        return returned

    return call
