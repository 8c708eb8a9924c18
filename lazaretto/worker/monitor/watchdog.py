"""Watching runs from outside, where a unit that holds the GIL makes no difference."""

import signal
import time
from collections import deque
from dataclasses import dataclass

from lazaretto.model.events import Cause
from lazaretto.model.summary import Progress
from lazaretto.tasks.run.hooks import BEGAN, REACHED, RUNNING, Position
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.ipc.processes import DUMP_SIGNAL, ProcessTree, oom_kills
from lazaretto.worker.ipc.slot import Slot


@dataclass(frozen=True)
class Stop:
    """Why we killed a run. With no cause, it was not the run's fault."""

    why: str
    cause: Cause | None = None


class Watch:
    def __init__(self, shared: WorkerFolder, ticket: Ticket) -> None:
        self.ticket, self.slot = ticket, Slot(shared, ticket.token)
        self.family = ProcessTree(self.slot.header.pid, ticket.token)
        self.isolated = self.slot.header.pid != ticket.main_pid
        self.position: Position | None = None
        self.order: Stop | None = None
        self.stopped: Stop | None = None
        self.died_at: float | None = None
        self.exit_code: int | None = None
        # The last two seconds of it: a large process takes a while to die.
        self._oom_kills = deque([oom_kills()], maxlen=8)
        self.shown: Progress | None = None
        self.log_checked = 0
        self._number, self._unit, self._spent = 0, 0, 0.0
        self._ticked, self._searched, self._stopped_at = time.monotonic(), 0.0, 0.0

    def tick(self) -> None:
        now = time.monotonic()
        # A long gap means that the whole worker was frozen, which is not the unit's time.
        passed, self._ticked = min(now - self._ticked, 0.5), now
        header = self.slot.header
        if self._has_moved() or not self.position:
            self._number, self.position = self.slot.position()
            self._unit, began = self._counted_unit(), self.slot.counters[BEGAN]
            # Beside others, a unit may have run for a while before it came to be the oldest.
            self._spent = now - began / 1000 if began and self._unit > 0 else 0
        elif not header.aside:
            self._spent += passed
        if not self.family.alive():
            self.exit_code = self.exit_code or self.family.exit_code()
            self.died_at = self.died_at or now
        elif self.stopped:
            if now - self._stopped_at > 0.5:
                self.family.signal(signal.SIGKILL)
        elif self.isolated and not header.closed:
            if now - self._searched > 0.25:
                self.family.look_for_descendants()
                self._oom_kills.append(oom_kills())
                self._searched = now
            if stop := self.order or self._limit_passed():
                self._kill(stop)

    def _counted_unit(self) -> int:
        """In a scene that counts, the unit that is running. Negative in the source before one."""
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
        return oom_kills() > self._oom_kills[0]

    def _limit_passed(self) -> Stop | None:
        memory, header, position = self.family.memory(), self.slot.header, self.position
        if memory and (header.peak_position != self._number or memory > header.peak):
            header.peak, header.peak_position = memory, self._number
        if not position:
            return None
        if position.memory and memory > position.memory:
            sizes = (
                f"{memory / 2**20:.0f} MiB, past its unit_memory of {position.memory / 2**20:.0f}"
            )
            return Stop(f"It was stopped at {sizes} MiB.", "out_of_memory")
        timeout = position.timeout if self._unit >= 0 else None
        limits = {"its unit_timeout": timeout, "Celery's time limit": self.ticket.time_limit}
        for name, limit in limits.items():
            if limit and self._spent > limit:
                return Stop(f"It was stopped after {name} of {limit:g} s.", "timeout")
        return None

    def _kill(self, stop: Stop) -> None:
        # Held still while we look: by now the process may be on another unit, or another task.
        self.family.freeze()
        header = self.slot.header
        if (
            header.closed
            or (stop.cause == "timeout" and self._has_moved())
            or (stop.cause and header.positions != self._number)
        ):
            self.family.signal(signal.SIGCONT)
            return
        self.stopped, self._stopped_at = stop, time.monotonic()
        self.family.look_for_descendants()
        # The signal that dumps the stack also ends the process. If the unit could go on, a call
        # that the signal had cut short might pass for a finished one, and be checkpointed.
        self.family.signal(DUMP_SIGNAL if stop.cause else signal.SIGKILL)
        self.family.signal(signal.SIGCONT)


class Watchdog:
    def __init__(self, shared: WorkerFolder) -> None:
        self._shared = shared
        self.watches: dict[str, Watch] = {}

    def tick(self) -> None:
        # Replaced whole, because other threads read it.
        watches = {}
        for token in self._shared.tokens("runs"):
            if watch := self.watches.get(token) or self._open(token):
                watches[token] = watch
                watch.tick()
        self.watches = watches

    def _open(self, token: str) -> Watch | None:
        try:
            ticket = self._shared.read("held", token)
            return Watch(self._shared, ticket) if ticket else None
        except FileNotFoundError:  # it has finished already
            return None
