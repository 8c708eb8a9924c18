"""What a monitor tells the fleet of its own worker."""

import threading
from contextlib import suppress
from functools import lru_cache

import psutil

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.fleet import WorkerStatus
from lazaretto.storage.cache.leases import STORE, Lease
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.cut_off import as_cut_off
from lazaretto.worker.monitor.overdue import OverdueUnits
from lazaretto.worker.monitor.watchdog import Watchdog
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.store_contact import StoreContact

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
        """Returns when it is time to do so again."""
        if self.may_speak():
            changing.wait(min(self.heartbeat.beat() - 0.1, _LONGEST_WAIT))

    def may_speak(self) -> bool:
        """A lease speaks for the worker, and one that is frozen can start and reap nothing."""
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
