"""Making several of a stage's calls at once, on threads or on an event loop."""

import contextvars
import queue
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from lazaretto import django_db
from lazaretto.model.events import Place, Settled
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.awaiting import Background
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import Pending, UnitCall
from lazaretto.tasks.units.runners import Runner, size_of
from lazaretto.tasks.units.task_context import current_task_elsewhere

# How far the others may get ahead of a slow unit.
MOST_AHEAD = 10_000
_MOST_BYTES_AHEAD = 64 * 2**20
# While calls are being started, how long an output may wait for others to share its write.
_GATHER_SECONDS = 0.05


class ConcurrentRunner(Runner):
    """For `concurrency=`. Only the calls leave the job's thread, which does all else.

    A call counts towards the concurrency until its output is saved, or shares a checkpoint by
    choice. One that ends before its turn is saved as early, and passed when those before it end.
    """

    def __init__(
        self, run: Run, caller: Caller, buffer: CheckpointBuffer, options: StageOptions
    ) -> None:
        super().__init__(run, caller, buffer, options)
        # The calls that the cursor has not passed, in order; and their units and stored bytes.
        self._unpassed: deque[UnitCall] = deque()
        self._units_ahead = 0
        self._bytes_ahead = 0
        # Of those, the ones that are done, with their outputs as they are stored.
        self._done: dict[UnitCall, list[tuple[Settled, int]]] = {}
        self._failed: list[UnitCall] = []
        # How many were started and have not been taken from `_ended`.
        self._busy = 0
        self._ended: queue.SimpleQueue[UnitCall] = queue.SimpleQueue()
        self._gathered_at = monotonic()
        # When each running call began, by its first unit, oldest first. Calls remove themselves.
        self._running: dict[int, float] = {}
        self._running_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(options.concurrency, "lazaretto-unit")
        self._background = Background()
        self._in_task = current_task_elsewhere()

    def take(self, batch: list[Pending]) -> None:
        first = batch[0]
        while self._busy and (self._failed or not self._has_room()):
            self._gather()
        if self._failed:
            self.finish()
        call = self._caller.prepare(batch)
        if first.saved:
            size = size_of(first.saved)
            self._done[call] = [(first.saved, size)]
            self._bytes_ahead += size
        else:
            self._run.before_unit(first.place)
            self._caller.setup.have_ready(first)
            self._start(call)
        self._unpassed.append(call)
        self._units_ahead += len(batch)
        self._pass_done_calls()
        if monotonic() - self._gathered_at > _GATHER_SECONDS and not self._ended.empty():
            self._gather()

    def finish(self) -> None:
        while self._busy:
            self._gather()
        if not self._failed:
            return
        first, *others = sorted(self._failed, key=lambda call: call.unit.number)
        self._failed = []
        # Only the first failure is charged. The others use no attempt, and are run alone next.
        split = None
        if hard := [call for call in others if not self._caller.is_put_off(call)]:
            last = hard[-1].batch[-1].number
            split = Place(
                part="unit", stage=self._caller.stage, unit=hard[0].unit.number, last=last
            )
        self._buffer.save(split)
        self._caller.blame(first, others)

    def close(self) -> None:
        """No call outlives its stage. If the job is another's by now, the monitor ends the wait."""
        self._background.close()
        self._threads.shutdown(cancel_futures=True)

    def _has_room(self) -> bool:
        return (
            self._busy < self._options.concurrency
            and self._units_ahead < MOST_AHEAD + self._options.at_once
            and self._bytes_ahead < _MOST_BYTES_AHEAD
        )

    def _start(self, call: UnitCall) -> None:
        self._run.tracker.count_from(self._caller.stage, call.unit.number, None, self._options)
        self._busy += 1
        with self._running_lock:
            self._running[call.unit.number] = monotonic()
            self._publish_oldest()
        if self._caller.is_async:
            self._background.start(self._make_on_loop(call))
        else:
            self._threads.submit(contextvars.copy_context().run, self._make_on_thread, call)

    def _make_on_thread(self, call: UnitCall) -> None:
        with call:
            django_db.drop_dead_connections()
        if call.error is None:
            with self._in_task():
                self._caller.make(call, self._background.wait)
        self._end(call)

    async def _make_on_loop(self, call: UnitCall) -> None:
        await self._caller.make_async(call)
        self._end(call)

    def _end(self, call: UnitCall) -> None:
        if call.error is None:  # Its items may be large, and its turn far off.
            call.args = ()
            for pending in call.batch:
                pending.entry.item = None
        with self._running_lock:
            del self._running[call.unit.number]
            self._publish_oldest()
        self._ended.put(call)

    def _publish_oldest(self) -> None:
        self._run.tracker.count_oldest(*next(iter(self._running.items()), (0, 0)))

    def _gather(self) -> None:
        """Wait for a call to end, and save it together with all others that have."""
        calls = [self._next_to_end()]
        calls += [self._ended.get() for _ in range(self._ended.qsize())]
        self._busy -= len(calls)
        self._run.owned.unwind_if_suspended()
        self._failed += [call for call in calls if call.error is not None]
        done = [call for call in calls if call.error is None]
        for call in done:
            self._buffer.add_cost(call)
            self._done[call] = self._stored_outputs(call)
        self._pass_done_calls()
        for call in done:
            for pending, (unit, size) in zip(call.batch, self._done.get(call, ()), strict=False):
                self._buffer.add_early(unit.model_copy(update={"mark": pending.entry.mark}), size)
        if self._buffer.is_full or self._run.checkpoints.policy.due(self._options):
            self._save()
        self._gathered_at = monotonic()

    def _next_to_end(self) -> UnitCall:
        while True:
            try:
                return self._ended.get(timeout=0.1)
            except queue.Empty:
                # A slow unit must not keep the others' outputs unsaved.
                if self._buffer.has_work and self._run.checkpoints.policy.due(self._options):
                    self._save()

    def _stored_outputs(self, call: UnitCall) -> list[tuple[Settled, int]]:
        """Each with the size that it takes in a record. Large ones leave memory here."""
        kept = self._run.log.reader.values.keep_all([output for output, _ in call.outputs])
        units = []
        for pending, (_, size), stored in zip(call.batch, call.outputs, kept, strict=True):
            unit = Settled(unit=pending.number, key=pending.entry.key, **vars(stored))
            units.append((unit, 0 if unit.blob else size))
        self._bytes_ahead += sum(size for _, size in units)
        call.outputs = ()
        return units

    def _pass_done_calls(self) -> None:
        while self._unpassed and self._unpassed[0] in self._done:
            call = self._unpassed.popleft()
            self._units_ahead -= len(call.batch)
            for pending, (unit, size) in zip(call.batch, self._done.pop(call), strict=True):
                self._buffer.add(pending, unit, size)
                self._bytes_ahead -= size
            if self._buffer.is_full:
                self._save()

    def _save(self) -> None:
        self._buffer.save()
        if self._busy:
            first = self._buffer.passed + 1
            self._run.tracker.count_from(self._caller.stage, first, None, self._options)
