"""Makes a stage's calls: on the job's thread, or several at once on threads or an event loop."""

import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from time import monotonic

from lazaretto import django_db
from lazaretto.celery_internals.tasks import current_task_elsewhere
from lazaretto.model.position import MOST_CALLS_SHOWN, RUNNING
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoints import CAREFUL_UNITS
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.run.tracker import PositionTracker
from lazaretto.tasks.units.awaiting import Background
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.gate import Gate
from lazaretto.tasks.units.operator_actions import carry_out_action
from lazaretto.tasks.units.pending import Pending, UnitCall

# Between units that are quicker than this, nothing is looked at but the clock.
_LOOK_EVERY = 0.01


def settle(run: Run, caller: Caller, pending: Pending, options: StageOptions) -> UnitCall:
    """Run a step or a loop's turn, and return the call with its outputs. A failure ends the run.

    Only the job function can make such a unit's arguments again, so it is never retried within the
    same run.
    """
    if pending.alone:
        run.checkpoints.save()
    call = caller.prepare([pending])
    if get_ready(run, caller, call):
        if options.limit:
            _make_when_admitted(run, caller, call, options)
        else:
            make_at_own_position(caller, call, options)
    if call.error is not None:
        caller.blame(call)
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


def get_ready(run: Run, caller: Caller, call: UnitCall) -> bool:
    """Do all that comes before a call. False if it has its outcome already, and is not made."""
    first = call.batch[0]
    run.before_unit(first.place)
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


class SharingCalls:
    """Makes calls one at a time under `checkpoint="auto"`, sharing a position and a checkpoint.

    All of `settle_new` is on the path of a unit that may itself last a microsecond.
    """

    def __init__(
        self, run: Run, caller: Caller, buffer: CheckpointBuffer, options: StageOptions
    ) -> None:
        self._run = run
        self._caller = caller
        self._buffer = buffer
        self._options = options
        self._counters = run.hooks.counters
        self._costs_only_time = not (options.cost.ms or options.cost.usd or options.batch_size)
        # When, and at which unit, to look again for a request to stop or a checkpoint that is due.
        self._look_at_time = 0.0
        self._look_at_unit = 0

    def make(self, call: UnitCall) -> None:
        first = call.batch[0]
        if not self._look_at_time:
            self._begin_stretch(first)
        self._counters[RUNNING] = first.number
        self._caller.make(call)
        self._counters[RUNNING] = 0

    def settle_new(self, batch: list[Pending]) -> UnitCall | None:
        """Call units that have no history, and add their outputs. Returns the call if it raised."""
        if not self._costs_only_time:
            self.make(call := self._caller.prepare(batch))
            return self._add(call)
        pending = batch[0]
        if not self._look_at_time:
            self._begin_stretch(pending)
        self._counters[RUNNING] = pending.number
        made = self._caller.make_first(pending)
        self._counters[RUNNING] = 0
        if isinstance(made, UnitCall):
            return self._add(made)
        output, began, ended = made
        is_large = self._buffer.add_plain(pending, output, ended - began)
        if is_large or ended >= self._look_at_time or pending.number >= self._look_at_unit:
            self._save_if_due()
        return None

    def _add(self, call: UnitCall) -> UnitCall | None:
        if call.error is not None:
            return call
        self._buffer.add_call(call)
        self._save_if_due()
        return None

    def _save_if_due(self) -> None:
        self.end_stretch()
        if self._buffer.is_full or self._run.checkpoints.policy.due(self._options):
            self._buffer.save()

    def end_stretch(self) -> None:
        """Have the next call look at everything, since something else has happened."""
        self._look_at_time = 0

    def _begin_stretch(self, first: Pending) -> None:
        self._run.before_unit(first.place)
        self._caller.setup.have_ready(first)
        self._run.tracker.count_from(first.stage, first.number, None, self._options)
        self._look_at_time = monotonic() + _LOOK_EVERY
        self._look_at_unit = first.number + CAREFUL_UNITS - 1 - self._buffer.count % CAREFUL_UNITS


_LONGEST_GAP = 0.01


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
        self._running_lock = threading.Lock()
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
