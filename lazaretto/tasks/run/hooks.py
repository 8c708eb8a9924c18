"""Defines what a run tells the process around it, and asks of it, including the time."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timedelta
from types import CoroutineType
from typing import Any

from lazaretto import shared_clock
from lazaretto.model.events import Evidence, Failure, MidRunEvent, Place
from lazaretto.model.limits import User
from lazaretto.model.position import COUNTER_BYTES, InStep, Position
from lazaretto.model.state import JobState
from lazaretto.signals import unit_failed
from lazaretto.storage.limits import Limits, MemoryLimits
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.ownership import FinalRecord, OwnedLog
from lazaretto.tasks.unit import Unit


class Clock:
    """The real time, which a run's waits are measured in."""

    def now(self) -> float:
        return time.monotonic()

    def date(self) -> datetime:
        return shared_clock.now()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class SkippingClock(Clock):
    """A clock for tests of jobs, on which a sleep takes no time and moves the clock on."""

    def __init__(self) -> None:
        self._skipped = 0.0

    def now(self) -> float:
        return time.monotonic() + self._skipped

    def date(self) -> datetime:
        return shared_clock.now() + timedelta(seconds=self._skipped)

    def sleep(self, seconds: float) -> None:
        self._skipped += seconds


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
    retries_mid_run = True
    # Whether a redo is run as one, which needs the log of its original.
    follows_original = True
    # Whether it is parked if its function is not the one that its `reuse=` name knows.
    minds_reused_code = True
    # Whether units under `transaction=` are committed, and not rolled back.
    commits = True
    # Whether it has its worker to itself, and so may be poisoned by the loss of that worker.
    is_alone = True
    clock = Clock()
    # Without a worker, the jobs of one process share them.
    limits: Limits = MemoryLimits(clock.now)

    def __init__(self) -> None:
        # See `RUNNING`, `REACHED`, `BEGAN` and `LOWEST`.
        self.counters = memoryview(bytearray(COUNTER_BYTES)).cast("q")

    def started(self, owned: OwnedLog) -> None:
        """Hear that a run begins. A hook can end it by `owned.suspend`."""

    def moved(self, position: Position) -> None:
        """Hear that the run is now at `position`."""

    def job_function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return the job function that the run is really to call."""
        return fn

    def items_for(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        """Return the items that a map is really to run on."""
        return items

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function that a stage is really to call."""
        return fn

    def timed(self, fn: Callable[..., Any], seconds: float | None) -> Callable[..., Any]:
        """Return `fn` under its `unit_timeout`, where no other process can enforce that."""
        return fn

    def in_stage(self, name: str) -> AbstractContextManager[None]:
        """Return a context for this run's work on a stage that is not finished."""
        return nullcontext()

    def found(self, args: tuple[Any, ...]) -> None:
        """Hear the arguments of the next unit, which runs alone. Its set-up has not run yet."""

    def saved(self) -> None:
        """Hear of a checkpoint with real progress, and not only with failures."""

    def entered_step(self, step: InStep | None) -> None:
        """Hear that the unit at the run's position is in this inner step, or in no single one."""

    def passed(self, place: Place, point: str) -> None:
        """Hear that a unit has come to a point at which a crash would leave something else."""

    def unit_wrote(self, seq: int) -> None:
        """Hear that a running unit has written this record, from any thread."""

    def unit_progress(self, unit: int, done: float, total: float) -> None:
        """Hear how far the unit with this number says it is. With a `total` of 0, it has ended."""

    def recorded(self, state: JobState, events: Sequence[MidRunEvent]) -> None:
        """Hear that the run has written these events, and continues."""

    def charged(self, log: Log, failure: Failure, error: BaseException | None) -> None:
        """Hear that the run has written this failure, mid-run or as its final record."""
        send_unit_failed(log, failure, error)

    def announce(self, log: Log) -> bool:
        """Pass on what the run has added to another job's log.

        False leaves that to a supervisor.
        """
        return False

    def waiting(self) -> AbstractContextManager[None]:
        """Return a context for a wait in which no unit runs, and which no time limit counts."""
        return nullcontext()

    def limit_user(self, state: JobState) -> User:
        """Return who holds the permits of this run."""
        return User(job=state.public_id, log=state.id, claim=state.since)

    def unwound(self, final_record: FinalRecord) -> None:
        """Hear that the job function has been left, and that this is about to be written."""

    def interruption(self, before: Place) -> str | None:
        """Return why the run should give the job up before this unit, if it should."""
        return None

    def stopping(self) -> bool:
        """Return whether the worker is shutting down, which breaks things that units rely on."""
        return False

    def complete(self, evidence: Evidence) -> Evidence:
        """Add what was measured at the current position."""
        return evidence


def between(
    before: Callable[[], object], fn: Callable[..., Any], after: Callable[[], object]
) -> Callable[..., Any]:
    """Wrap `fn` with `before` each of its calls, and `after` each that returns, awaited or not."""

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


def send_unit_failed(log: Log, failure: Failure, error: BaseException | None = None) -> None:
    """Send `unit_failed` for a failure that was just added to `log`, and for those beside it."""
    state = log.state
    for each in (failure, *failure.beside) if unit_failed.receivers else ():
        place = each.place
        if place.part != "unit" or not (place.stage and place.unit and place.key is not None):
            continue
        failed = state.failures_at(place)
        job = Log(log.reader.store, state.public_id, "").view().state if state.is_shard else state
        edition = failed.patched or job.restarts.get(place.stage, 0)
        unit = Unit(state.public_id, place.stage, place.unit, place.key, failed.attempts, edition)
        unit_failed.send(sender=state.task, unit=unit, cause=each.cause, exception=error)
