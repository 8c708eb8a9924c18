"""Renews one lease, and knows whether this process reaches Redis and the store.

If it has not, others may have had no fair chance to renew theirs.
"""

import math
import threading
import time
from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.workers import Lease, WorkerStatus
from lazaretto.worker.periodic import troubles

RENEWALS_A_LEASE = 5
# In between, a renewal only extends what Redis has.
_REWRITE_SECONDS = 30


class Heartbeat:
    """Renews one lease: that of a monitor, or of a supervisor that runs with no worker.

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
        """Renew the lease if it is due or has changed, and return when it is due again."""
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
        """Return the seconds since the last renewal."""
        return time.monotonic() - self._last

    def steady(self) -> bool:
        """Return whether we have reached Redis for a whole lease.

        If not, nor may the others have.
        """
        since = time.monotonic() - self._steady_since
        return self.silence() < self._seconds / 2 and since > self._seconds


_KEY = "settings/probe"
_LEASES_BETWEEN_LOOKS = 6
_SECONDS_BETWEEN_TRIES = 0.25


class StoreContact:
    """Tries the store when something casts doubt on it, and seldom otherwise.

    `check` is repeated on a thread of its own. Any thread may call the rest.
    """

    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store = store
        self._lease = lease_seconds
        self._doubted = threading.Event()
        self._unanswered_since: float | None = None
        self._back_at = -math.inf

    def doubt(self) -> None:
        self._doubted.set()

    def check(self) -> None:
        """Make one try at the store, once that is due."""
        if self._unanswered_since is None:
            self._doubted.wait(_LEASES_BETWEEN_LOOKS * self._lease)
        else:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            # A write costs twelve times as much, but a store that can only be read is lost too.
            if self._doubted.is_set():
                self._store.create(_KEY, b"")
            else:
                self._store.get(_KEY)
        except Exception:
            self._back_at = math.inf
            raise
        if self.is_lost():
            self._back_at = time.monotonic()
        self._unanswered_since = None
        time.sleep(self._lease / 10)
        self._doubted.clear()

    def is_lost(self) -> bool:
        """Return whether the last try has failed, or hangs."""
        since = self._unanswered_since
        hangs = since is not None and time.monotonic() - since > self._lease / 2
        return hangs or self._back_at == math.inf

    def steady(self) -> bool:
        """Return whether others have had the time to write, if the store was down for them too."""
        return not self.is_lost() and time.monotonic() - self._back_at > self._lease / 2
