"""Renewing one lease, and knowing whether others have had a fair chance to renew theirs."""

import math
import threading
import time
from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.fleet import WorkerStatus
from lazaretto.storage.cache.leases import Lease
from lazaretto.worker.periodic import troubles

RENEWALS_A_LEASE = 5
# In between, a renewal only extends what Redis has.
_REWRITE_SECONDS = 30


class Heartbeat:
    """Each monitor has one, and so has a supervisor that runs with no worker.

    Attributes:
        current: gives the lease as it is now.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        current: Callable[[], Lease],
        status: Callable[[], WorkerStatus] = WorkerStatus,
    ) -> None:
        self.current = current
        self._leases = dispatcher.leases
        self._statuses = dispatcher.statuses
        self._seconds = dispatcher.lease_seconds
        self._status = status
        self._written: tuple[Lease, WorkerStatus] | None = None
        self._written_at = -math.inf
        self._last = time.monotonic()
        self._steady_since = -math.inf
        self._lock = threading.Lock()
        self._ended = False

    def beat(self) -> float:
        """Renews when that is due, and at once after a change. Returns when it is due again."""
        lease = self.current()
        status = self._status().model_copy(update={"trouble": troubles.lasting(self._seconds)})
        due_in = self._seconds / RENEWALS_A_LEASE - self.silence()
        if (lease, status) == self._written and due_in > 0:
            return due_in
        with self._lock:
            if not self._ended:
                try:
                    self._renew(lease, status)
                except Exception:
                    self._steady_since = math.inf
                    raise
        now = time.monotonic()
        if self._steady_since > now or now - self._last > self._seconds / 2:
            self._steady_since = now
        self._last = now
        return self._seconds / RENEWALS_A_LEASE

    def _renew(self, lease: Lease, status: WorkerStatus) -> None:
        is_fresh = time.monotonic() - self._written_at < _REWRITE_SECONDS
        # After a silence, a supervisor may have renewed it for us, with what it said then.
        is_same = (lease, status) == self._written and is_fresh and self.steady()
        if is_same and self._leases.extend(lease.id, self._seconds):
            return
        if is_same:  # Redis has lost it, and may have lost those of the others too.
            self._steady_since = math.inf
        before = self._written and self._written[0]
        is_news = not before or before.cut_off_from != lease.cut_off_from
        self._statuses.put(lease.id, status)
        self._leases.renew(lease, self._seconds, is_news=is_news or not self.steady())
        self._written = lease, status
        self._written_at = time.monotonic()

    def end(self) -> None:
        """Give the lease up now, so that nobody has to wait for it to run out."""
        with self._lock:
            self._ended = True
            self._leases.renew(self.current(), 0)

    def silence(self) -> float:
        """The seconds since the last renewal."""
        return time.monotonic() - self._last

    def steady(self) -> bool:
        """Whether we have reached Redis for a whole lease. If not, nor may the others have."""
        since = time.monotonic() - self._steady_since
        return self.silence() < self._seconds / 2 and since > self._seconds
