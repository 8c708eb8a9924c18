"""What a run tells the process around it, and asks of it."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import CoroutineType
from typing import Any

from lazaretto.model.events import Evidence, Failure, InPlace, Place
from lazaretto.model.limits import User
from lazaretto.model.position import COUNTER_BYTES, InStep, Position
from lazaretto.model.state import JobState
from lazaretto.storage.limits.base import Limits, MemoryLimits
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.clock import Clock
from lazaretto.tasks.run.notifying import send_unit_failed
from lazaretto.tasks.run.ownership import FinalRecord, OwnedLog


class Hooks:
    """The points at which a run can be watched or steered. These defaults do neither.

    A worker's pool process, a dry run, a drill and `lazaretto.testing` each have a subclass.
    """

    # Whether every unit must run alone, with all before it saved.
    watches_each_unit = False
    # Whether the run is that of a child inside a step of its parent.
    inline = False
    # Whether it runs in a worker's main process, where no unit can be killed.
    shares_process = False
    # Whether a unit that raises may be dealt with where the run stands, without ending it.
    retries_in_place = True
    # Whether a redo is run as one, which needs the log of its original.
    follows_original = True
    # Whether it is parked if its function is not the one that its `reuse=` name knows.
    minds_reused_code = True
    # Whether it has its worker to itself, and so may be poisoned by the loss of that worker.
    is_alone = True
    clock = Clock()
    # Without a worker, the jobs of one process share them.
    limits: Limits = MemoryLimits(clock.now)

    def __init__(self) -> None:
        # See `RUNNING`, `REACHED`, `BEGAN` and `LOWEST`.
        self.counters = memoryview(bytearray(COUNTER_BYTES)).cast("q")

    def started(self, owned: OwnedLog) -> None:
        """A run begins. A hook can end it by `owned.suspend`."""

    def moved(self, position: Position) -> None:
        """The run is now at `position`."""

    def job_function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The job function that the run is really to call."""
        return fn

    def items_for(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        """The items that a map is really to run on."""
        return items

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function that a stage is really to call."""
        return fn

    def timed(self, fn: Callable[..., Any], seconds: float | None) -> Callable[..., Any]:
        """`fn` under its `unit_timeout`, where no other process can enforce that."""
        return fn

    def in_stage(self, name: str) -> AbstractContextManager[None]:
        """Around this run's work on a stage that is not finished."""
        return nullcontext()

    def found(self, args: tuple[Any, ...]) -> None:
        """The next unit, which runs alone, has these arguments. Its set-up has not run yet."""

    def saved(self) -> None:
        """The run has written a checkpoint with real progress, and not only with failures."""

    def entered_step(self, step: InStep | None) -> None:
        """The unit at the run's position is now in this inner step, or in no single one."""

    def passed(self, place: Place, point: str) -> None:
        """A unit has come to a point at which a crash would leave something else behind."""

    def wrote_inside(self, seq: int) -> None:
        """A running unit has written this record, from any thread."""

    def unit_progress(self, unit: int, done: float, total: float) -> None:
        """What the unit with this number has said. With a `total` of 0, it has ended."""

    def recorded(self, state: JobState, events: Sequence[InPlace]) -> None:
        """The run has written these events, and continues."""

    def charged(self, log: Log, failure: Failure, error: BaseException | None) -> None:
        """The run has written this failure, in place or as its final record."""
        send_unit_failed(log, failure, error)

    def announce(self, log: Log) -> bool:
        """The run has added to another job's log. False leaves the rest to a supervisor."""
        return False

    def waiting(self) -> AbstractContextManager[None]:
        """Around a wait in which no unit runs, and which no time limit is to count."""
        return nullcontext()

    def limit_user(self, state: JobState) -> User:
        """Who holds the permits of this run."""
        return User(job=state.public_id, log=state.id, claim=state.since)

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
