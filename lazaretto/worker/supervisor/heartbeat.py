"""Renewing one lease, and knowing whether others have had a fair chance to renew theirs."""

import math
import threading
import time
from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.fleet import WorkerStatus
from lazaretto.storage.cache.leases import Lease
from lazaretto.worker.periodic import troubles


class Heartbeat:
    """Each monitor has one, and so has a supervisor that runs with no worker."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        current: Callable[[], Lease],
        status: Callable[[], WorkerStatus] = WorkerStatus,
    ) -> None:
        self._leases = dispatcher.leases
        self._statuses = dispatcher.statuses
        self._seconds = dispatcher.lease_seconds
        self._current = current
        self._status = status
        self._renewed: tuple[Lease, WorkerStatus] | None = None
        self._last = time.monotonic()
        self._steady_since = -math.inf
        self._lock = threading.Lock()
        self._ended = False

    def beat(self) -> None:
        """Renews five times a lease, and at once when what it says has changed."""
        lease = self._current()
        status = self._status().model_copy(update={"trouble": troubles.lasting(self._seconds)})
        if (lease, status) == self._renewed and time.monotonic() - self._last < self._seconds / 5:
            return
        with self._lock:
            if self._ended:
                return
            try:
                self._statuses.put(lease.id, status)
                self._leases.renew(lease, self._seconds)
            except Exception:
                self._steady_since = math.inf
                raise
        now = time.monotonic()
        if self._steady_since > now or now - self._last > self._seconds / 2:
            self._steady_since = now
        self._renewed = lease, status
        self._last = now

    def end(self) -> None:
        """Give the lease up now, so that nobody has to wait for it to run out."""
        with self._lock:
            self._ended = True
            self._leases.renew(self._current(), 0)

    def steady(self) -> bool:
        """Whether we have reached Redis for a whole lease. If not, nor may the others have."""
        now = time.monotonic()
        return now - self._last < self._seconds / 2 and now - self._steady_since > self._seconds
