"""Making several of a stage's calls at once, on threads or on an event loop."""

import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic

from lazaretto import django_db
from lazaretto.celery_internals.tasks import current_task_elsewhere
from lazaretto.model.position import MOST_LANES
from lazaretto.tasks.run.tracker import PositionTracker
from lazaretto.tasks.units.awaiting import Background
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import UnitCall

_LONGEST_GAP = 0.01


class ConcurrentCalls:
    """For `concurrency=`. Only the calls leave the job's thread, which starts and collects them.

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
        # Where the monitor sees each of those. Any beyond `MOST_LANES` are not shown.
        self._lanes: dict[int, int] = {}
        self._free_lanes = [*range(MOST_LANES)]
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
            if self._free_lanes:
                self._lanes[number] = self._free_lanes.pop()
                self._tracker.show_in_lane(self._lanes[number], number, self._running[number])
            self._publish()
        if self._caller.is_async:
            self._background.start(self._make_on_loop(call))
        else:
            self._threads.submit(contextvars.copy_context().run, self._make_on_thread, call)

    @property
    def have_ended(self) -> bool:
        return not self._ended.empty()

    def collect(self, timeout: float, write_seconds: float) -> list[UnitCall]:
        """All that have ended, once one has or the time is up.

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
        """No call outlives its stage. If the job is another's by now, the monitor ends the wait."""
        self._background.close()
        self._threads.shutdown(cancel_futures=True)
        self._connections.close()
        for lane in [*self._lanes.values()]:
            self._tracker.show_in_lane(lane, 0, 0)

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
            if (lane := self._lanes.pop(call.unit.number, None)) is not None:
                self._tracker.show_in_lane(lane, 0, 0)
                self._free_lanes.append(lane)
            self._publish()
        self._ended.put(call)

    def _publish(self) -> None:
        oldest, began = next(iter(self._running.items()), (0, 0))
        self._tracker.count_several(oldest, began, min(self._running, default=0))
