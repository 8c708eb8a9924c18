"""Several calls at once, on threads or on an event loop.

A call keeps its place among the `concurrency` until its output is saved, or shares a checkpoint
by choice. One that ends before its turn is saved as early, and passed when those before it end.
"""

import contextvars
import queue
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic

from lazaretto import django_db
from lazaretto.model.events import Place, Settled
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.hooks import BEGAN, RUNNING
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import Unit, running
from lazaretto.tasks.units.awaiting import Background
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller, Encoded
from lazaretto.tasks.units.feed import Pending
from lazaretto.tasks.units.runners import Lane, size_of
from lazaretto.tasks.units.task_context import current_task_elsewhere

# How far the others may get ahead of a slow unit.
MOST_AHEAD, _MOST_BYTES_AHEAD = 10_000, 64 * 2**20
# While places are being filled, how long an output may wait for others to share its write.
_GATHER = 0.05


@dataclass(slots=True)
class _Call:
    batch: list[Pending]
    unit: Unit
    began: float = 0
    seconds: float = 0
    outputs: list[Encoded] = field(default_factory=list)
    error: BaseException | None = None
    # Set once the stage's own thread has taken the outputs in.
    settled: list[tuple[Settled, int]] | None = None


class Crew(Lane):
    def __init__(
        self, run: Run, caller: Caller, ledger: CheckpointBuffer, options: StageOptions
    ) -> None:
        super().__init__(run, caller, ledger, options)
        self._line: deque[_Call] = deque()
        self._ended: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._failed: list[_Call] = []
        # By their first units, oldest first. Unlike the rest, the calls' threads change it too.
        self._running: dict[int, _Call] = {}
        self._lock = threading.Lock()
        self._busy = self._units = self._bytes = 0
        self._gathered = monotonic()
        self._threads = ThreadPoolExecutor(options.concurrency, "lazaretto-unit")
        self._background = Background()
        self._in_task = current_task_elsewhere()

    def take(self, batch: list[Pending]) -> None:
        first = batch[0]
        while self._busy and (self._failed or not self._has_room()):
            self._gather()
        if self._failed:
            self.finish()
        call = _Call(batch, self._caller.unit(batch))
        if first.saved:
            call.settled = [(first.saved, size_of(first.saved))]
            self._bytes += call.settled[0][1]
        else:
            self._run.before_unit(first.place)
            self._caller.set_up(first)
            self._start(call)
        self._line.append(call)
        self._units += len(batch)
        self._advance()
        if monotonic() - self._gathered > _GATHER and not self._ended.empty():
            self._gather()

    def finish(self) -> None:
        while self._busy:
            self._gather()
        if not self._failed:
            return
        first, *others = sorted(self._failed, key=lambda call: call.unit.number)
        self._failed = []
        # Only one failure is charged at a time. For each of the others, this one was free.
        hard = [
            call for call in others if not self._run.judge.is_put_off(call.error, self._options)
        ]
        split = None
        if hard:
            span = {"unit": hard[0].unit.number, "last": hard[-1].batch[-1].number}
            split = Place.model_validate({"part": "unit", "stage": first.unit.stage, **span})
        self._ledger.save(split)
        for call in others:
            self._run.judge.waste(call.unit, call.error, self._options)
        assert first.error
        self._caller.blame(first.batch, first.unit, first.error, first.seconds)

    def close(self) -> None:
        """No call outlives its stage. If the job is another's by now, the monitor ends the wait."""
        self._background.close()
        self._threads.shutdown(cancel_futures=True)

    def _has_room(self) -> bool:
        near = self._units < MOST_AHEAD + self._options.at_once and self._bytes < _MOST_BYTES_AHEAD
        return near and self._busy < self._options.concurrency

    def _start(self, call: _Call) -> None:
        self._count(call.unit.number)
        self._busy, call.began = self._busy + 1, monotonic()
        with self._lock:
            self._running[call.unit.number] = call
            self._point_at_oldest()
        if self._caller.is_async:
            self._background.start(self._await(call))
        else:
            self._threads.submit(contextvars.copy_context().run, self._call, call)

    def _count(self, number: int) -> None:
        if not self._run.counting:
            self._run.count_from(self._caller.stage, number, None, self._options)

    def _call(self, call: _Call) -> None:
        running.set(call.unit)
        try:
            django_db.drop_dead_connections()
            with self._in_task():
                call.outputs = self._caller.outputs(call.batch, self._background.wait)
        except BaseException as error:
            call.error = error
        self._end(call)

    async def _await(self, call: _Call) -> None:
        running.set(call.unit)
        try:
            returned = await self._caller.invoke(call.batch)
            call.outputs = self._caller.encoded(call.batch, returned)
        except BaseException as error:
            call.error = error
        self._end(call)

    def _end(self, call: _Call) -> None:
        call.seconds = monotonic() - call.began
        for pending in call.batch if call.error is None else ():
            pending.entry.item = None
        with self._lock:
            del self._running[call.unit.number]
            self._point_at_oldest()
        self._ended.put(call)

    def _point_at_oldest(self) -> None:
        oldest, counters = next(iter(self._running.values()), None), self._run.hooks.counters
        counters[BEGAN] = int(oldest.began * 1000) if oldest else 0
        counters[RUNNING] = oldest.unit.number if oldest else 0

    def _gather(self) -> None:
        """Wait for a call to end, and save it together with all others that have."""
        ledger, keep = self._ledger, self._run.log.reader.values.keep_all
        calls = [self._next_to_end()]
        calls += [self._ended.get() for _ in range(self._ended.qsize())]
        self._busy -= len(calls)
        self._run.go_on()
        self._failed += [call for call in calls if call.error is not None]
        done = [call for call in calls if call.error is None]
        for call in done:
            ledger.charge(call.unit, call.seconds)
            call.settled = []
            kept = keep([output for output, _ in call.outputs])
            for pending, (_, size), stored in zip(call.batch, call.outputs, kept, strict=True):
                unit = Settled(unit=pending.number, key=pending.entry.key, **vars(stored))
                call.settled.append((unit, 0 if unit.blob else size))
                self._bytes += call.settled[-1][1]
            call.outputs = []
        self._advance()
        for call in (call for call in done if call.unit.number > ledger.passed):
            for pending, (unit, size) in zip(call.batch, call.settled or (), strict=True):
                ledger.early.append(unit.model_copy(update={"mark": pending.entry.mark}))
                ledger.size += size
        if ledger.full or self._run.cadence.due(self._options):
            self._save()
        self._gathered = monotonic()

    def _next_to_end(self) -> _Call:
        while True:
            try:
                return self._ended.get(timeout=0.1)
            except queue.Empty:
                # A slow unit must not keep the others' outputs unsaved.
                if self._ledger.worked and self._run.cadence.due(self._options):
                    self._save()

    def _advance(self) -> None:
        while self._line and (settled := self._line[0].settled) is not None:
            batch = self._line.popleft().batch
            self._units -= len(batch)
            for pending, (unit, size) in zip(batch, settled, strict=True):
                self._enter(pending, unit, size)
                self._bytes -= size
            if self._ledger.full:
                self._save()

    def _save(self) -> None:
        self._ledger.save()
        if self._busy:
            self._count(self._ledger.passed + 1)
