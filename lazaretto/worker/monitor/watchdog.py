"""Watching runs from outside, where a unit that holds the GIL makes no difference."""

import math
import signal
import threading
import time
from collections import deque
from dataclasses import dataclass

from lazaretto.model.events import Cause, Place
from lazaretto.model.position import BEGAN, REACHED, RUNNING, Position
from lazaretto.worker.ipc.cgroups import oom_kills
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.ipc.processes import DUMP_SIGNAL, ProcessTree, sleep_while_alive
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
    """The kernel's count over the last two seconds: a large process takes a while to die."""

    def __init__(self) -> None:
        self._counts = deque[int](maxlen=3)
        self._read_at = -math.inf

    def note(self) -> None:
        if (since := time.monotonic() - self._read_at) > 1:
            count = oom_kills()
            # After a time with no runs, the earlier counts say nothing.
            self._counts = deque([count] if since > 2 else [*self._counts, count], maxlen=3)
            self._read_at = time.monotonic()

    def have_gone_up(self) -> bool:
        return oom_kills() > self._counts[0]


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
        self._order: Stop | None = None
        self.stopped: Stop | None = None
        self.overdue: Overdue | None = None
        self.died_at: float | None = None
        self.exit_code: int | None = None
        self.seconds_in_request = 0.0
        self.seconds_waiting = 0.0
        self.is_judged = False
        self._oom_kills = oom_kills
        self._number = 0
        self._unit = 0
        self._spent = 0.0
        self._ticked = time.monotonic()
        self._searched = 0.0
        self._stopped_at = 0.0
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        """Whether the job may still be this run's."""
        return not (self.slot.header.finished or self.is_judged)

    @property
    def is_quiet(self) -> bool:
        """Whether it is deep in a long unit, of which only the death must be noticed at once."""
        is_limited = bool(self.position and self.position.memory)
        is_ending = bool(self._order or self.stopped or self.died_at)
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
            if stop := self._order or self._limit_passed(memory):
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
        """From any thread. If the run has just moved on, nothing is done."""
        with self._lock:
            self._tick()
            if not (self.stopped or self.died_at):
                self._kill(stop)

    def stop(self, why: str) -> None:
        """Have the run killed at the next tick, through no fault of its own."""
        self._order = Stop(why)

    def _counted_unit(self) -> int:
        """The running unit, at a position that counts. Negative in the source before one."""
        counters = self.slot.counters
        return (
            counters[RUNNING] or -counters[REACHED]
            if self.position and self.position.counting
            else 0
        )

    def _has_moved(self) -> bool:
        return (self.slot.header.positions, self._counted_unit()) != (self._number, self._unit)

    @property
    def killed_for_memory(self) -> bool:
        """Whether the kernel's count of such kills went up as this process died."""
        return self._oom_kills.have_gone_up()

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
        """Runs that go on whether or not they have a file: a cleaner may have taken that."""
        return [token for token, watch in self.watches.items() if watch.is_open]

    def _open(self, token: str) -> Watch | None:
        try:
            ticket = self._folder.read("held", token)
            return Watch(self._folder, ticket, self._oom_kills) if ticket else None
        except FileNotFoundError:  # it has finished already
            return None

    def running(self) -> list[Watch]:
        """The runs that are inside a job's code."""
        watches = self.watches.values()
        return [w for w in watches if w.position and not (w.died_at or w.slot.header.closed)]
