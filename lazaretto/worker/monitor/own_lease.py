"""Tells the fleet of the monitor's own worker, even while that has only Redis or only the store.

It also stores the jobs that were sent by name and that the main process could not store, or offers
them to a worker that can.
"""

import threading
from collections.abc import Callable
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
_parse_offer = lru_cache(1)(WorkerStatus.model_validate_json)


class OwnLease:
    """Works the lease and the status out from the worker's folder, and has them renewed."""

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

    def keep(self, changing: threading.Event) -> None:
        """Renew the lease if that is due, and return when it is time to do so again."""
        if self.may_speak():
            changing.wait(min(self.heartbeat.beat() - 0.1, _LONGEST_WAIT))

    def may_speak(self) -> bool:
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
        if self._contact.is_lost():
            return as_cut_off(lease, STORE, self._watchdog, self._seconds)
        return lease

    def _job_of(self, token: str) -> str:
        ticket = self._folder.read("held", token)
        return ticket.job_id if ticket else ""

    def _status(self) -> WorkerStatus:
        with suppress(FileNotFoundError):  # until the main process has restored the folder
            self._offered = _parse_offer(self._folder.read_offer())
        return self._offered.model_copy(update={"overdue": self.overdue.by_job()})


# In leases: a renewal that is this late has failed, and a run that waits this long is held up.
_LATE = 0.3
_HELD_UP = 0.5
_SLOW_REQUEST_SECONDS = 1.0


def as_cut_off(lease: Lease, server: str, watchdog: Watchdog, lease_seconds: float) -> Lease:
    """Return the lease of a worker that has lost `server`.

    It lists the runs that supervisors may take, since they do nothing but wait.
    """
    waiting = {
        watch.ticket.job_id: watch.ticket.token
        for watch in watchdog.watches.values()
        if watch.seconds_waiting > _HELD_UP * lease_seconds
    }
    return lease.model_copy(update={"cut_off_from": server, "waiting": waiting})


class WithoutRedis:
    """Leaves the lease in the store while it cannot be renewed, for a supervisor to renew."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        heartbeat: Heartbeat,
        watchdog: Watchdog,
        may_speak: Callable[[], bool],
    ) -> None:
        self._signs = SignsOfLife(dispatcher.catalog.store, heartbeat.current().id)
        self._may_speak = may_speak
        self._lease = dispatcher.lease_seconds
        self._heartbeat = heartbeat
        self._watchdog = watchdog
        self._last: list[str] = []
        self._may_have_left_some = False
        self._shown_at_silence = 0.0

    def show_life(self) -> None:
        silence = self._heartbeat.silence()
        if silence < _LATE * self._lease or not self._watchdog.watches:
            self.withdraw()
        elif (
            not 0 <= silence - self._shown_at_silence < _LATE * self._lease / 2
            and self._may_speak()
        ):
            lease = as_cut_off(self._heartbeat.current(), REDIS, self._watchdog, self._lease)
            self._may_have_left_some = True
            before, self._last = self._last, [self._signs.add(lease.model_dump_json().encode())]
            self._shown_at_silence = silence
            self._signs.remove(before)

    def withdraw(self) -> None:
        """Remove the signs of life, which would delay the verdict on this worker's death."""
        if self._may_have_left_some:
            self._signs.remove(self._signs.names())
            self._may_have_left_some = False
            self._last = []
            self._shown_at_silence = 0


class WithoutStore:
    """Notices that runs wait for the store, and has the messages in hand sent to other workers."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        folder: WorkerFolder,
        watchdog: Watchdog,
        contact: StoreContact,
    ) -> None:
        self._sent = dispatcher.sent
        self._folder = folder
        self._watchdog = watchdog
        self._contact = contact
        # By their tickets' tokens. One is passed on at the second look, when its sender is done.
        self._seen: set[str] = set()
        self._passed_on: set[str] = set()

    def look(self) -> None:
        watches = self._watchdog.watches.values()
        if any(watch.seconds_in_request > _SLOW_REQUEST_SECONDS for watch in watches):
            self._contact.doubt()
        held = {*self._folder.tokens("held")} if self._contact.is_lost() else set()
        for token in held & self._seen - self._passed_on:
            if ticket := self._folder.read("held", token):
                self._sent.note_refusal(ticket.job_id)
            self._passed_on.add(token)
        self._passed_on &= held
        self._seen = held


class Adoption:
    """Stores the jobs that were sent by name, and that the main process could not store.

    It tries until the store has each. Its message may be gone by then, with all of Redis.
    """

    def __init__(
        self, dispatcher: Dispatcher, folder: WorkerFolder, contact: StoreContact, worker: str
    ) -> None:
        self._dispatcher = dispatcher
        self._folder = folder
        self._contact = contact
        self._worker = worker
        self._offered: set[str] = set()

    def store_received(self) -> None:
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
