"""Tells the fleet of the monitor's own worker, even while that has only Redis or only the store.

It also stores the jobs that were sent by name and that the main process could not store, or offers
them to a worker that can.
"""

import threading
from contextlib import suppress
from functools import lru_cache

import psutil

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import Unavailable
from lazaretto.storage.cache.messages import UnstoredJobs
from lazaretto.storage.cache.workers import REDIS, STORE, Lease, WorkerStatus
from lazaretto.storage.signs_of_life import SignsOfLife
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import OverdueUnits, Watchdog
from lazaretto.worker.supervisor.heartbeat import Heartbeat, StoreContact
from lazaretto.worker.supervisor.resends import adopt

# For what changes with no sign in the folder, such as an outage of the store.
_LONGEST_WAIT = 1.0
# In leases: a renewal that is this late has failed, and a run that waits this long is held up.
_LATE = 0.3
_HELD_UP = 0.5
_SLOW_REQUEST_SECONDS = 1.0
_parse_offer = lru_cache(1)(WorkerStatus.model_validate_json)


class OwnLease:
    """Works the lease and the status out from the worker's folder, and has them renewed.

    While the lease cannot be renewed, it is left in the store for a supervisor to renew.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        folder: WorkerFolder,
        lease: Lease,
        watchdog: Watchdog,
        contact: StoreContact,
        main_pid: int,
    ) -> None:
        self.heartbeat = Heartbeat(dispatcher, self._current, self._status)
        self.overdue = OverdueUnits(dispatcher.catalog, folder, watchdog)
        self._seconds = dispatcher.lease_seconds
        self._folder = folder
        self._lease = lease
        self._watchdog = watchdog
        self._contact = contact
        self._main = psutil.Process(main_pid)
        # The job of each ticket, by its token.
        self._held: dict[str, str] = {}
        self._offered = WorkerStatus()
        self._signs = SignsOfLife(dispatcher.catalog.store, lease.id)
        self._last_signs: list[str] = []
        self._may_have_left_signs = False
        self._shown_at_silence = 0.0

    def keep(self, changing: threading.Event) -> None:
        """Renew the lease if that is due, and return when it is time to do so again."""
        if self._may_speak():
            changing.wait(min(self.heartbeat.beat() - 0.1, _LONGEST_WAIT))

    def _may_speak(self) -> bool:
        """Return whether to vouch for the worker. One that is frozen can start and reap nothing."""
        with suppress(psutil.Error):
            return self._main.status() != psutil.STATUS_STOPPED
        return False

    def _current(self) -> Lease:
        tokens = self._folder.tokens("held")
        self._held = {token: self._held.get(token) or self._job_of(token) for token in tokens}
        running = (each.ticket.job_id for each in self._watchdog.watches.values() if each.is_open)
        jobs = sorted({*self._held.values(), *running} - {""})
        lease = self._lease.model_copy(update={"held": jobs, "stopping": self._folder.stopping})
        return self._cut_off(lease, STORE) if self._contact.is_lost() else lease

    def _cut_off(self, lease: Lease, server: str) -> Lease:
        """Return the lease of a worker that has lost `server`.

        It lists the runs that supervisors may take, since they do nothing but wait.
        """
        waiting = {
            watch.ticket.job_id: watch.ticket.token
            for watch in self._watchdog.watches.values()
            if watch.seconds_waiting > _HELD_UP * self._seconds
        }
        return lease.model_copy(update={"cut_off_from": server, "waiting": waiting})

    def _job_of(self, token: str) -> str:
        ticket = self._folder.read("held", token)
        return ticket.job_id if ticket else ""

    def _status(self) -> WorkerStatus:
        with suppress(FileNotFoundError):  # until the main process has restored the folder
            self._offered = _parse_offer(self._folder.read_offer())
        return self._offered.model_copy(update={"overdue": self.overdue.by_job()})

    def show_life(self) -> None:
        """Leave the lease in the store, if its renewal is late while jobs run."""
        silence = self.heartbeat.silence()
        late = _LATE * self._seconds
        if silence < late or not self._watchdog.watches:
            self._withdraw()
        elif not 0 <= silence - self._shown_at_silence < late / 2 and self._may_speak():
            data = self._cut_off(self._current(), REDIS).model_dump_json().encode()
            self._may_have_left_signs = True
            before, self._last_signs = self._last_signs, [self._signs.add(data)]
            self._shown_at_silence = silence
            self._signs.remove(before)

    def _withdraw(self) -> None:
        """Remove the signs of life, which would delay the verdict on this worker's death."""
        if self._may_have_left_signs:
            self._signs.remove(self._signs.names())
            self._may_have_left_signs = False
            self._last_signs = []
            self._shown_at_silence = 0


class WithoutStore:
    """Sees to the messages in hand while the store is lost, and notices that runs wait for it."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        folder: WorkerFolder,
        watchdog: Watchdog,
        contact: StoreContact,
        worker: str,
    ) -> None:
        self._dispatcher = dispatcher
        self._worker = worker
        self._folder = folder
        self._watchdog = watchdog
        self._contact = contact
        # By their tickets' tokens. One is passed on at the second look, when its sender is done.
        self._seen: set[str] = set()
        self._passed_on: set[str] = set()
        self._offered: set[str] = set()

    def look(self) -> None:
        """Have the messages in hand sent to other workers, if the store is lost."""
        watches = self._watchdog.watches.values()
        if any(watch.seconds_in_request > _SLOW_REQUEST_SECONDS for watch in watches):
            self._contact.doubt()
        held = {*self._folder.tokens("held")} if self._contact.is_lost() else set()
        for token in held & self._seen - self._passed_on:
            if ticket := self._folder.read("held", token):
                self._dispatcher.sent.note_refusal(ticket.job_id)
            self._passed_on.add(token)
        self._passed_on &= held
        self._seen = held

    def store_received(self) -> None:
        """Store the jobs that were sent by name, and that the main process could not store.

        It tries until the store has each. Its message may be gone by then, with all of Redis.
        """
        for token in self._folder.tokens("unstored"):
            try:
                if created := self._folder.read_unstored(token):
                    adopt(self._dispatcher, created, self._worker)
            except Unavailable:
                self._contact.doubt()
                raise
            self._folder.clear_unstored(token)

    def offer_to_others(self) -> None:
        """Leave the unstored jobs in Redis for other workers, while the store is lost.

        This is on another thread, since a request to the store may hang.
        """
        tokens = {*self._folder.tokens("unstored")} if self._contact.is_lost() else set()
        for token in tokens - self._offered:
            if created := self._folder.read_unstored(token):
                with suppress(Unavailable):
                    UnstoredJobs(self._dispatcher.cache).add(created)
        self._offered = tokens
