"""Gives a run in a worker its hooks, which leave behind all that is needed to explain its death.

Where there is no process to kill, they enforce `unit_timeout` at a point where the unit waits.
"""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CoroutineType
from typing import Any, TypeVar

import psutil

from lazaretto import greenlets
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import TimedOut, Unavailable
from lazaretto.evidence.masking import Masker
from lazaretto.evidence.processes import DUMP_SIGNAL, RUN_VARIABLE
from lazaretto.model.events import Ended, Evidence, Failure, MidRunEvent, Place
from lazaretto.model.position import InStep, Position
from lazaretto.model.state import JobState
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import FinalRecord, Suspended
from lazaretto.telemetry.traces import StageSpans
from lazaretto.worker.ipc.dumps import marked_by_unit
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.ipc.slot import LINE_LENGTH, Slot
from lazaretto.worker.pool.plain_tasks import dump_stacks_from_next_task
from lazaretto.worker.pool.publishing import EntryPublisher
from lazaretto.worker.reporting import (
    LOGGERS,
    bare_message,
    lines_of,
    report_for_monitor,
    report_from_run,
)

T = TypeVar("T")
logger = logging.getLogger("lazaretto")

_WAIT_FOR_REPORT = 1.0


class _LastLines(logging.Handler):
    """Copies a run's log lines, masked, to its slot, where they outlast a crash."""

    def __init__(self, slot: Slot, masker: Masker) -> None:
        super().__init__()
        self._slot = slot
        self._masker = masker
        self._last: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        # It may have passed two of the loggers that we listen to, or tell of an earlier failure.
        if record is self._last or hasattr(record, "lazaretto_failure"):
            return
        self._last = record
        try:
            line = f"{record.levelname} {bare_message(record)}"
        except Exception:
            self.handleError(record)
        else:
            self._slot.write_line(self._masker.text(line, LINE_LENGTH))


class Recorder(Hooks):
    """Writes where a run is, and its last log lines, to its slot, for the monitor to read."""

    def __init__(
        self,
        ticket: Ticket,
        version: str | None,
        masker: Masker,
        dispatcher: Dispatcher,
        on_save: Callable[[], object],
    ) -> None:
        """Open the run's slot."""
        self._ticket = ticket
        self.shares_process = os.getpid() == ticket.main_pid
        self._version = version
        self._masker = masker
        self._dispatcher = dispatcher
        self.limits = dispatcher.limits
        self.folder = WorkerFolder(ticket.folder)
        if not self.folder.read("held", ticket.token):  # A cleaner has taken it.
            self.folder.hold(ticket)
        self._slot = Slot(self.folder, ticket.token, create=True)
        self.counters = self._slot.counters
        self._slot.header.peak = psutil.Process().memory_info().rss
        self._began = time.monotonic()
        self._progressed = False
        self._lock = threading.Lock()
        self._gave_up = False
        self._place: Place | None = None
        self._on_save = on_save
        self._entries = EntryPublisher(dispatcher.index)
        self._spans = StageSpans(ticket.job_id)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._slot.close)
            undo.enter_context(lines_of(self._ticket.job_id, lambda: self._place))
            undo.callback(self._spans.close)
            report_for_monitor(self.folder)
            # Only in a process that runs nothing else: all of this is process-wide.
            if not self.shares_process:
                self._record_lines(undo)
                self._record_deaths(undo)
            yield

    def _record_lines(self, undo: ExitStack) -> None:
        handler = _LastLines(self._slot, self._masker)
        for name in LOGGERS:
            logging.getLogger(name).addHandler(handler)
            undo.callback(logging.getLogger(name).removeHandler, handler)

    def _record_deaths(self, undo: ExitStack) -> None:
        undo.callback(dump_stacks_from_next_task)
        os.environ[RUN_VARIABLE] = self._ticket.token
        undo.callback(os.environ.pop, RUN_VARIABLE, None)
        # Celery turns these into SystemExit, which a unit could swallow and C code would never
        # see. As plain deaths they reach the monitor, which knows whether this is a deploy.
        for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, DUMP_SIGNAL):
            undo.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        file = undo.enter_context(self._slot.stack_path.open("wb"))
        if faulthandler.is_enabled() and sys.__stderr__:
            undo.callback(faulthandler.enable, sys.__stderr__)
        faulthandler.enable(file)
        undo.callback(faulthandler.disable)
        faulthandler.register(DUMP_SIGNAL, file, chain=True)
        undo.callback(faulthandler.unregister, DUMP_SIGNAL)

    def moved(self, position: Position) -> None:
        self._place = position.place
        self._slot.write_position(position)

    def entered_step(self, step: InStep | None) -> None:
        self._slot.write_step(step)

    def unit_wrote(self, seq: int) -> None:
        self._slot.header.written = seq

    def unit_progress(self, unit: int, done: float, total: float) -> None:
        header = self._slot.header
        # Of several that tell of theirs, the first in order is shown.
        if header.unit == unit or (total and not 0 < header.unit < unit):
            header.unit_done = done
            header.unit_total = total
            header.unit = unit if total else 0

    def timed(self, fn: Callable[..., Any], seconds: float | None) -> Callable[..., Any]:
        if not self.shares_process:
            return fn
        return with_deadline(marked_by_unit(fn, self._ticket.token), seconds)

    def in_stage(self, name: str) -> AbstractContextManager[None]:
        return self._spans.stage(name)

    def unwound(self, final_record: FinalRecord) -> None:
        if isinstance(final_record, Ended):  # after which the same process delivers
            return
        # The monitor's report may hang on Redis, and an operator is waiting for the final record.
        with self._slot.locked(_WAIT_FOR_REPORT if self._slot.header.asked else None):
            self._slot.header.closed = True

    def close(self) -> None:
        """Have the monitor neither stop this process nor report its progress from now on."""
        self._entries.close()
        with self._slot.locked():
            self._slot.header.closed = True

    def finish(self) -> None:
        """Note that the run has ended by itself, and clear its files."""
        self._slot.header.finished = True
        self.folder.clear(self._ticket.token)

    def saved(self) -> None:
        self._progressed = True
        self._on_save()

    def recorded(self, state: JobState, events: Sequence[MidRunEvent]) -> None:
        self._entries.note(state, events)

    def charged(self, log: Log, failure: Failure, error: BaseException | None) -> None:
        report_from_run(log, failure, error, self._spans)
        super().charged(log, failure, error)

    def announce(self, log: Log) -> bool:
        try:
            self._dispatcher.sync(log)
        except Unavailable:
            return False
        return True

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._step_aside(1)
        try:
            yield
        finally:
            self._step_aside(-1)

    def stopping(self) -> bool:
        return self.folder.stopping

    def interruption(self, before: Place) -> str | None:
        limit = self._ticket.time_limit
        if self._slot.header.asked:
            return "an operator asked it to stop"
        if self.stopping():
            return f"worker {self._ticket.worker} is shutting down"
        if limit and self._progressed and time.monotonic() - self._began > limit:
            return f"Celery's time limit of {limit:g} s passed"
        return None

    def complete(self, evidence: Evidence) -> Evidence:
        measured = {
            "seconds": round(time.monotonic() - self._slot.header.since, 3),
            "peak_memory": max(self._slot.peak, psutil.Process().memory_info().rss),
            "worker": self._ticket.worker,
            "version": self._version,
            # Again, since a unit's secrets may have become known only now that it has failed.
            "logs": [self._masker.text(line, 2 * LINE_LENGTH) for line in self._slot.lines()],
        }
        return evidence.model_copy(update=measured)

    def retrying(self, call: Callable[[], T]) -> T:
        """Outwait an outage, off the unit's clock. A shutdown ends the wait after one lease."""
        self._step_aside(1)
        try:
            pause = 0.1
            deadline = float("inf")
            while not self._gave_up:
                try:
                    return call()
                except Unavailable as error:
                    if pause in (0.1, 2):
                        logger.warning("Job %s waits. %s", self._ticket.job_id, error)
                if self.stopping():
                    deadline = min(deadline, time.monotonic() + self._dispatcher.lease_seconds)
                self._gave_up = time.monotonic() > deadline
                time.sleep(pause)
                pause = min(pause * 2, 2)
            raise Suspended
        finally:
            self._step_aside(-1)

    def _step_aside(self, change: int) -> None:
        with self._lock:
            self._slot.header.aside += change


def with_deadline(fn: Callable[..., Any], seconds: float | None) -> Callable[..., Any]:
    """Wrap `fn` to raise `TimedOut` at a point where it waits, once `seconds` have passed.

    An `async` unit is cancelled. Under gevent any unit is, when it waits for I/O or sleeps.
    """
    if not seconds:
        return fn
    why = f"It was stopped after its unit_timeout of {seconds:g} s."

    async def awaited(returned: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(seconds) as deadline:
                output = await returned
        except Exception as error:
            if not deadline.expired():
                raise
            # The cancellation has the frames in which the unit was waiting.
            where = error.__cause__ if type(error) is TimeoutError else error
            raise TimedOut(why).with_traceback((where or error).__traceback__) from None
        if deadline.expired():  # It has swallowed the cancellation, and may have done only a part.
            raise TimedOut(why)
        return output

    def call(*args: Any) -> Any:
        if greenlets.are_in_use():
            stop = TimedOut(why)
            with sys.modules["gevent"].Timeout(seconds, stop):
                returned = fn(*args)
            if stop.__traceback__:  # swallowed, likewise
                raise stop
        else:
            returned = fn(*args)
        return awaited(returned) if type(returned) is CoroutineType else returned

    return call
