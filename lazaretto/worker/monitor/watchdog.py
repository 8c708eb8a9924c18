"""Watches runs from outside, where a unit that holds the GIL makes no difference.

It stops a run at its time or memory limit, and the largest one before the kernel would kill the
whole container. On a pool that cannot stop a unit, it reports those that are overdue.
"""

import math
import signal
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import psutil

from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.evidence.processes import (
    DUMP_SIGNAL,
    MemoryGroup,
    ProcessTree,
    oom_kills,
    sleep_while_alive,
)
from lazaretto.formatting.text import size
from lazaretto.model import events as ev
from lazaretto.model.events import Cause, Place, fingerprint
from lazaretto.model.position import BEGAN, REACHED, RUNNING, Position
from lazaretto.storage.catalog import Catalog
from lazaretto.telemetry.incident import Incident
from lazaretto.worker import reporting
from lazaretto.worker.ipc import dumps
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.ipc.slot import Slot

# A unit that can be stopped from inside its process is left this long for that.
_GRACE_SECONDS = 1.0
# Between two looks at a run's memory and subprocesses. One with a `unit_memory` is measured at
# every tick, and one that has stayed at its position for a while less often.
_MEASURE_SECONDS = 0.25
_MEASURE_SLOWLY_SECONDS = 1.0
_A_WHILE = 5.0
# The pause between two ticks while every run has stayed at its position for that while.
_SLOW_TICK = 0.25


@dataclass(frozen=True)
class Stop:
    """Why we killed a run. With no cause, it was not the run's fault."""

    why: str
    cause: Cause | None = None


@dataclass(frozen=True)
class Overdue:
    """A time limit that a run has passed, in a process that we may not kill."""

    place: Place
    why: str


class OomKills:
    """Keeps the kernel's count of the last few seconds: a large process takes a while to die."""

    def __init__(self, seconds: int = 2) -> None:
        self._counts = deque[int](maxlen=seconds + 1)
        self._read_at = -math.inf

    def note(self) -> None:
        if (since := time.monotonic() - self._read_at) > 1:
            count = oom_kills()
            # After a time with no runs, the earlier counts say nothing.
            counts = [count] if since > 2 else [*self._counts, count]
            self._counts = deque(counts, self._counts.maxlen)
            self._read_at = time.monotonic()

    def have_gone_up(self) -> bool:
        """Return whether the kernel has just killed a process for lack of memory."""
        return bool(self._counts) and oom_kills() > self._counts[0]


class Watch:
    """Watches one run from the monitor process, and kills it when it passes a limit.

    Attributes:
        processes: the run's process and its subprocesses.
        isolated: whether that process runs nothing else, and so may be killed.
        position: the last one that the run has published.
        stopped: why we have killed it, if we have.
        overdue: for as long as it stays past a time limit, if it is not isolated.
        seconds_in_request: how long it has waited for one answer of the store or Redis.
        seconds_waiting: how long it has run no unit, for that or any other reason.
        is_judged: whether the monitor has seen to its end.
        died_at: when it was first seen dead, on the monotonic clock.
    """

    def __init__(self, folder: WorkerFolder, ticket: Ticket, oom_kills: OomKills) -> None:
        self.ticket = ticket
        self.slot = Slot(folder, ticket.token)
        self.processes = ProcessTree(self.slot.header.pid, ticket.token)
        self.isolated = self.slot.header.pid != ticket.main_pid
        self.position: Position | None = None
        self._pending_stop: Stop | None = None
        self.stopped: Stop | None = None
        self.overdue: Overdue | None = None
        self.died_at: float | None = None
        self.exit_code: int | None = None
        self.seconds_in_request = 0.0
        self.seconds_waiting = 0.0
        self.is_judged = False
        self.oom_kills = oom_kills
        self._number = 0
        self._unit = 0
        self._spent = 0.0
        self._ticked = time.monotonic()
        self._searched = 0.0
        self._stopped_at = 0.0
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        """Return whether the job may still be this run's."""
        return not (self.slot.header.finished or self.is_judged)

    @property
    def is_quiet(self) -> bool:
        """Return whether the run is deep in a long unit, where only a death is urgent."""
        is_limited = bool(self.position and self.position.memory)
        is_ending = bool(self._pending_stop or self.stopped or self.died_at)
        return self.isolated and self._spent > _A_WHILE and not (is_limited or is_ending)

    def tick(self) -> None:
        with self._lock:
            self._tick()

    def _tick(self) -> None:
        now = time.monotonic()
        # A long gap means that the whole worker was frozen, which is not the unit's time.
        passed = min(now - self._ticked, 0.5)
        self._ticked = now
        header = self.slot.header
        has_moved = self._has_moved()
        self._count_waiting(passed, has_moved=has_moved)
        if has_moved or not self.position:
            self._number, self.position = self.slot.position()
            self._unit = self._counted_unit()
            began = self.slot.counters[BEGAN]
            # Beside others, a unit may have run for a while before it came to be the oldest.
            self._spent = now - began / 1000 if began and self._unit > 0 else 0
        elif not header.aside:
            self._spent += passed
        if not self.processes.alive():
            self.exit_code = self.exit_code or self.processes.exit_code()
            self.died_at = self.died_at or now
        elif self.stopped:
            if now - self._stopped_at > 0.5:
                self.processes.signal(signal.SIGKILL)
        elif self.isolated and not header.closed:
            pause = _MEASURE_SLOWLY_SECONDS if self._spent > _A_WHILE else _MEASURE_SECONDS
            is_limited = bool(self.position and self.position.memory)
            if is_due := now - self._searched > (_MEASURE_SECONDS if is_limited else pause):
                self.processes.look_for_descendants()
                self._searched = now
            memory = self._measure() if is_due or is_limited or has_moved else 0
            if stop := self._pending_stop or self._limit_passed(memory):
                self._kill(stop)
        elif not header.closed:
            self.overdue = self._overdue()

    def _count_waiting(self, passed: float, *, has_moved: bool) -> None:
        position = self.position
        dozes = bool(position and position.only_waits)
        in_request = bool(self.slot.header.aside) and not (dozes or has_moved)
        self.seconds_in_request = self.seconds_in_request + passed if in_request else 0
        waits = in_request or (dozes and not has_moved)
        self.seconds_waiting = self.seconds_waiting + passed if waits else 0

    def stop_at_once(self, stop: Stop) -> None:
        """Kill the run, from any thread. If it has just moved on, nothing is done."""
        with self._lock:
            self._tick()
            if not (self.stopped or self.died_at):
                self._kill(stop)

    def stop(self, why: str) -> None:
        """Have the run killed at the next tick, through no fault of its own."""
        self._pending_stop = Stop(why)

    def _counted_unit(self) -> int:
        """Return the running unit, at a position that counts.

        It is negative in the source before one.
        """
        counters = self.slot.counters
        return (
            counters[RUNNING] or -counters[REACHED]
            if self.position and self.position.counting
            else 0
        )

    def _has_moved(self) -> bool:
        return (self.slot.header.positions, self._counted_unit()) != (self._number, self._unit)

    def _measure(self) -> int:
        memory = self.processes.memory()
        header = self.slot.header
        if memory and (header.peak_position != self._number or memory > header.peak):
            header.peak = memory
            header.peak_position = self._number
        return memory

    def _limit_passed(self, memory: int) -> Stop | None:
        position = self.position
        if not position:
            return None
        if position.memory and memory > position.memory:
            sizes = (
                f"{memory / 2**20:.0f} MiB, past its unit_memory of {position.memory / 2**20:.0f}"
            )
            return Stop(f"It was stopped at {sizes} MiB.", "out_of_memory")
        passed = self._time_limit_passed(position)
        return Stop(f"It was stopped after {passed}.", "timeout") if passed else None

    def _time_limit_passed(self, position: Position, grace: float = 0) -> str | None:
        timeout = position.timeout if self._unit >= 0 else None
        limits = {"its unit_timeout": timeout, "Celery's time limit": self.ticket.time_limit}
        for name, limit in limits.items():
            if limit and self._spent > limit + grace:
                return f"{name} of {limit:g} s"
        return None

    def _overdue(self) -> Overdue | None:
        position = self.position
        if not (position and (passed := self._time_limit_passed(position, _GRACE_SECONDS))):
            return None
        place = position.place
        if position.counting:
            place = place.model_copy(update={"unit": abs(self._unit), "last": None})
        return Overdue(place, f"It is past {passed}, and only the prefork pool could stop it.")

    def _kill(self, stop: Stop) -> None:
        # Held still while we look: by now the process may be on another unit, or another task.
        self.processes.freeze()
        header = self.slot.header
        if (
            header.closed
            or (stop.cause == "timeout" and self._has_moved())
            or (stop.cause and header.positions != self._number)
        ):
            self.processes.signal(signal.SIGCONT)
            return
        self.stopped = stop
        self._stopped_at = time.monotonic()
        self.processes.look_for_descendants()
        # The signal that dumps the stack also ends the process. If the unit could go on, a call
        # that the signal had cut short might pass for a finished one, and be checkpointed.
        self.processes.signal(DUMP_SIGNAL if stop.cause else signal.SIGKILL)
        if stop.cause == "out_of_memory":  # They may be what is growing.
            self.processes.kill_known_descendants()
        self.processes.signal(signal.SIGCONT)


class Watchdog:
    """Has a `Watch` for each run in the worker's folder, by its ticket's token.

    Attributes:
        has_endings: set while a run has died, or the pool has reported a message as over.
    """

    def __init__(self, folder: WorkerFolder) -> None:
        self._folder = folder
        self._oom_kills = OomKills()
        self.watches: dict[str, Watch] = {}
        self.has_endings = threading.Event()

    def watch(self, pause: float, changing: threading.Event) -> None:
        """Tick, and return when it is time to do so again. `changing` is set while runs start."""
        self.tick()
        watches = self.watches.values()
        is_quiet = watches and all(each.is_quiet for each in watches) and not changing.is_set()
        pids = (each.slot.header.pid for each in watches)
        if not is_quiet:
            time.sleep(pause)
        elif not sleep_while_alive(pids, _SLOW_TICK):
            self.tick()
            time.sleep(pause)

    def tick(self) -> None:
        if tokens := self._folder.tokens("runs") + self._unlisted():
            self._oom_kills.note()
        # Replaced whole, because other threads read it.
        watches = {}
        for token in {*tokens}:
            if watch := self.watches.get(token) or self._open(token):
                watches[token] = watch
                watch.tick()
        self.watches = watches
        if any(each.died_at for each in watches.values()) or self._folder.tokens("over"):
            self.has_endings.set()
        else:
            self.has_endings.clear()

    def _unlisted(self) -> list[str]:
        """Return the runs that go on, with or without a file: a cleaner may have taken that."""
        return [token for token, watch in self.watches.items() if watch.is_open]

    def _open(self, token: str) -> Watch | None:
        try:
            ticket = self._folder.read("held", token)
            return Watch(self._folder, ticket, self._oom_kills) if ticket else None
        except FileNotFoundError:  # it has finished already
            return None

    def running(self) -> list[Watch]:
        """Return the watches of the runs that are in a job's code."""
        watches = self.watches.values()
        return [w for w in watches if w.position and not (w.died_at or w.slot.header.closed)]


# As fast as a few processes can fill memory. The less is left, the more often we look.
_BYTES_A_SECOND = 4 * 2**30
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.1


class MemoryGuard:
    """Stops one unit before the kernel would kill the whole container for lack of memory.

    It serves the setting `memory_guard`, on a thread of the monitor.
    """

    def __init__(self, group: MemoryGroup, share: float, watchdog: Watchdog, main_pid: int) -> None:
        self._group = group
        self._share = share
        self._watchdog = watchdog
        self._main = psutil.Process(main_pid)

    def check(self) -> None:
        """Look at the memory in use, and return when it is time to look again."""
        pause = _LONGEST_PAUSE
        if limit := self._group.limit():
            used = self._group.in_use()
            left = limit * self._share - used
            if left <= 0:
                self._stop_largest(used, limit)
            pause = min(pause, max(_SHORTEST_PAUSE, left / _BYTES_A_SECOND))
        time.sleep(pause)

    def _stop_largest(self, used: int, limit: int) -> None:
        watches = self._watchdog.watches.values()
        # The memory of one that was stopped comes back only when it has died.
        if any(watch.stopped and not watch.died_at for watch in watches):
            return
        sizes = {watch: watch.processes.memory() for watch in self._watchdog.running()}
        if not sizes:
            time.sleep(_LONGEST_PAUSE / 2)
            return
        largest = max(sizes, key=sizes.__getitem__)
        # A plain task is at fault, then, and to stop a unit would only have that parked.
        if self._largest_child() > 2 * sizes[largest]:
            time.sleep(_LONGEST_PAUSE / 2)
            return
        why = (
            f"It was the largest unit, at {size(sizes[largest])}, and was stopped when its "
            f"container had used {size(used)} of {size(limit)}."
        )
        largest.stop_at_once(Stop(why, "out_of_memory"))

    def _largest_child(self) -> int:
        largest = 0
        for child in self._main.children():
            with suppress(psutil.Error):
                largest = max(largest, child.memory_info().rss)
        return largest


class OverdueUnits:
    """Reports each unit once that is past its time limit, on a pool that cannot stop it.

    It is charged nothing, and its output counts if it ever returns.
    """

    def __init__(self, catalog: Catalog, folder: WorkerFolder, watchdog: Watchdog) -> None:
        self._catalog = catalog
        self._folder = folder
        self._watchdog = watchdog
        self._reported: WeakKeyDictionary[Watch, Overdue] = WeakKeyDictionary()

    def by_job(self) -> dict[str, str]:
        found = ((watch.ticket.job_id, watch.overdue) for watch in self._watchdog.running())
        return {job_id: f"It {_what(each)}. {each.why}" for job_id, each in found if each}

    def report(self) -> None:
        dump = ""
        for watch in self._watchdog.running():
            if (overdue := watch.overdue) and overdue != self._reported.get(watch):
                dump = dump or dumps.WorkerDumps(self._folder).ask(watch.processes)
                self._report(watch, overdue, dump)
                self._reported[watch] = overdue

    def _report(self, watch: Watch, overdue: Overdue, dump: str) -> None:
        place = overdue.place
        thread = watch.slot.header.thread
        stack = stacks.of_thread(dumps.stack_of(dump, watch.ticket.token, thread, place.unit or 0))
        log = self._catalog.view(watch.ticket.job_id)
        evidence = ev.Evidence(detail=overdue.why, frames=stack.frames)
        incident = Incident(
            job_id=log.state.public_id,
            task=log.state.task,
            stage=place.stage,
            unit=place.unit,
            cause="timeout",
            attempt=log.state.failures_at(place).attempts + 1,
            fingerprint=fingerprint(log.state.task, place, "timeout", evidence),
            what=_what(overdue),
            detail=overdue.why,
            stack=Masker().text(stack.text, 10_000),
            is_error=True,
        )
        reporting.report(log, incident, self._folder)


def _what(overdue: Overdue) -> str:
    return f"is still running at {Masker().text(str(overdue.place))}"
