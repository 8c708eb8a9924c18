"""Makes a stage's calls: on the job's thread, or several at once on threads or an event loop."""

import contextvars
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from time import monotonic

from lazaretto import django_db
from lazaretto.celery_internals.tasks import current_task_elsewhere
from lazaretto.model.position import FIRST_CALL, MOST_CALLS_SHOWN
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.run.tracker import PositionTracker
from lazaretto.tasks.units.awaiting import Background
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.gate import Gate
from lazaretto.tasks.units.operator_actions import carry_out_action
from lazaretto.tasks.units.pending import Pending, UnitCall
from lazaretto.tasks.units.quick_calls import QuickCalls
from lazaretto.tasks.units.rows import Row


def settle(run: Run, caller: Caller, pending: Pending, options: StageOptions) -> UnitCall:
    """Make a call outside any `Scheduler`, and return it with its outputs, or end the run."""
    call = attempt(run, caller, pending, options)
    if call.error is not None:
        caller.blame(call)
    return call


def attempt(run: Run, caller: Caller, pending: Pending, options: StageOptions) -> UnitCall:
    """Make one call of a step or of a loop's turn, and return it with its outputs or its error."""
    if pending.alone:
        run.checkpoints.save()
    call = caller.prepare([pending])
    if get_ready(run, caller, call):
        if options.limit:
            _make_when_admitted(run, caller, call, options)
        else:
            make_at_own_position(caller, call, options)
    return call


def settle_by_hand(
    run: Run, caller: Caller, pending: Pending, buffer: CheckpointBuffer, options: StageOptions
) -> bool:
    """Add the unit's outcome if an operator has supplied or skipped it, and return whether so."""
    given = run.state.failures_at(pending.place).order
    if not (given and given.action in ("supply", "skip")):
        return False
    pending.alone = True
    buffer.add_call(settle(run, caller, pending, options))
    return True


def _make_when_admitted(run: Run, caller: Caller, call: UnitCall, options: StageOptions) -> None:
    with closing(Gate(run, options)) as gate:
        gate.weigh(call, caller.items_of(call))
        if call.error is None:
            while delay := gate.ask(call):
                run.wait(call.batch[0].place, options, delay)
            make_at_own_position(caller, call, options)
            gate.ended([call])
            call.pauses = ()


def get_ready(run: Run, caller: Caller, call: UnitCall) -> bool:
    """Do all that comes before a call. False if it has its outcome already, and is not made."""
    first = call.batch[0]
    run.before_unit(first.place, in_transaction=caller.transactions is not None)
    if first.alone or first.has_history:
        carry_out_action(run, caller, call)
        if call.outputs or call.error is not None:
            return False
    run.hooks.found(call.args)
    caller.setup.have_ready(first)
    return True


def make_at_own_position(caller: Caller, call: UnitCall, options: StageOptions) -> None:
    """Make the call under a position of its own, so that a crash is blamed on it."""
    caller.take_position(call, once=not options.idempotent)
    caller.make(call)


_LONGEST_GAP = 0.01
# `QuickCalls` take the first pairs of counters, and other calls take the last.
MOST_QUICK_THREADS = MOST_CALLS_SHOWN // 2


class ConcurrentCalls:
    """Makes several calls at once, for `concurrency=`.

    Only the calls leave the job's thread, which starts and collects them.

    Attributes:
        busy: the calls that were started, and have not been collected.
    """

    def __init__(self, tracker: PositionTracker, caller: Caller, concurrency: int) -> None:
        self.busy: set[UnitCall] = set()
        self._tracker = tracker
        self._caller = caller
        self._ended: queue.SimpleQueue[UnitCall] = queue.SimpleQueue()
        # When each running call began, by its first unit, oldest first. Calls remove themselves.
        self._running: dict[int, float] = {}
        # Where the monitor sees each of those. Any beyond `MOST_CALLS_SHOWN` are not shown.
        self._pairs: dict[int, int] = {}
        self._free_pairs = [*range(MOST_CALLS_SHOWN)]
        # Those of them that `QuickCalls` began, and what made each.
        self._adopted: dict[UnitCall, QuickCalls] = {}
        self._running_lock = threading.RLock()
        self._concurrency = concurrency
        self._threads = ThreadPoolExecutor(concurrency, "lazaretto-unit")
        self._connections = django_db.ThreadConnections()
        self._background = Background()
        self._in_task = current_task_elsewhere()

    def start(self, call: UnitCall) -> None:
        self.busy.add(call)
        with self._running_lock:
            number = call.unit.number
            self._running[number] = monotonic()
            if self._free_pairs:
                self._pairs[number] = self._free_pairs.pop()
                self._tracker.show_call(self._pairs[number], number, self._running[number])
            self._publish()
        if self._caller.is_async:
            self._background.start(self._make_on_loop(call))
        else:
            self._threads.submit(contextvars.copy_context().run, self._make_on_thread, call)

    def make_quickly(self, quick: QuickCalls, rows: list[Row]) -> list[Row]:
        """Have all threads work through `rows` for a moment, and return those that they began."""
        shared = iter(rows)
        threads = []
        for pair in range(self._concurrency):
            self._tracker.show_call(pair, 0, monotonic())
            work = partial(self._make_rows, quick, shared, pair)
            threads.append(self._threads.submit(contextvars.copy_context().run, work))
        wait(threads, 2 * quick.SECONDS)
        return rows[: len(rows) - len([*shared])]

    def adopt(self, quick: QuickCalls, calls: list[UnitCall]) -> None:
        """Treat these calls, which `quick` has begun and may have ended, as started here."""
        self.busy.update(calls)
        with self._running_lock:
            for call in calls:
                self._running[call.unit.number] = monotonic()
                self._adopted[call] = quick
            self._publish()
            self._end_adopted()

    def _make_rows(self, quick: QuickCalls, rows: Iterator[Row], pair: int) -> None:
        try:
            django_db.drop_dead_connections()
            with self._in_task():
                quick.make(rows, FIRST_CALL + 2 * pair, self._background.wait)
        finally:
            self._connections.note()
            self._end_adopted()

    def _end_adopted(self) -> None:
        with self._running_lock:
            for call in [call for call, quick in self._adopted.items() if quick.has_ended(call)]:
                del self._adopted[call]
                self._end(call)

    @property
    def have_ended(self) -> bool:
        return not self._ended.empty()

    def collect(self, timeout: float, write_seconds: float) -> list[UnitCall]:
        """Return all the calls that have ended, once one has or the time is up.

        A call that just misses a write waits for all of it, and then for its own. So while calls
        keep ending, they are waited for, for a part of the time that the write will take.
        """
        calls = []
        with suppress(queue.Empty):
            calls.append(self._ended.get(timeout=timeout))
            gap = min(write_seconds / 8, _LONGEST_GAP)
            deadline = monotonic() + 4 * gap
            while len(calls) < len(self.busy) and monotonic() < deadline:
                calls.append(self._ended.get(timeout=gap))
        calls += [self._ended.get() for _ in range(self._ended.qsize())]
        self.busy.difference_update(calls)
        return calls

    def close(self) -> None:
        """End the calls, since none may outlive its stage.

        If the job is another's by now, the monitor ends the wait.
        """
        self._background.close()
        self._threads.shutdown(cancel_futures=True)
        self._connections.close()
        for pair in [*self._pairs.values()]:
            self._tracker.show_call(pair, 0, 0)

    def _make_on_thread(self, call: UnitCall) -> None:
        with call:
            django_db.drop_dead_connections()
        if call.error is None:
            with self._in_task():
                self._caller.make(call, self._background.wait)
        self._connections.note()
        self._end(call)

    async def _make_on_loop(self, call: UnitCall) -> None:
        await self._caller.make_async(call)
        self._end(call)

    def _end(self, call: UnitCall) -> None:
        with self._running_lock:
            del self._running[call.unit.number]
            if (pair := self._pairs.pop(call.unit.number, None)) is not None:
                self._tracker.show_call(pair, 0, 0)
                self._free_pairs.append(pair)
            self._publish()
        self._ended.put(call)

    def _publish(self) -> None:
        oldest, began = next(iter(self._running.items()), (0, 0))
        self._tracker.count_several(oldest, began, min(self._running, default=0))
