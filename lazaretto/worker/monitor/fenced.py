"""Stopping a run whose job has been given to another worker."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from lazaretto.errors import NewerFormat, UnknownJob
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.reader import LogReader
from lazaretto.worker.monitor.watchdog import Watch, Watchdog
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.store_contact import StoreContact

# A run that goes from unit to unit finds out at its next checkpoint that it was replaced.
_QUIET_SECONDS = 1.0
# Between two looks at a job's log: around an outage or a freeze of this worker, and otherwise.
_IN_DOUBT_SECONDS = 1.5
_USUAL_SECONDS = 30.0


@dataclass
class _Look:
    at: float = field(default_factory=time.monotonic)
    # The last record at which the run was seen to be its job's owner.
    owner_at: int = 0
    in_doubt: bool = False


class FencedRuns:
    """Asks the store, not Redis: a worker that lost its lease may well be cut off from that."""

    def __init__(
        self, catalog: Catalog, watchdog: Watchdog, heartbeat: Heartbeat, contact: StoreContact
    ) -> None:
        self._catalog = catalog
        self._watchdog = watchdog
        self._heartbeat = heartbeat
        self._contact = contact
        self._looks: WeakKeyDictionary[Watch, _Look] = WeakKeyDictionary()

    def stop_them(self) -> None:
        in_doubt = not (self._heartbeat.steady() and self._contact.steady())
        looks = {
            watch: self._looks.setdefault(watch, _Look()) for watch in self._watchdog.running()
        }
        for look in looks.values():
            look.in_doubt = look.in_doubt or in_doubt
        for watch, look in looks.items():
            now = time.monotonic()
            is_due = now - look.at > (_IN_DOUBT_SECONDS if look.in_doubt else _USUAL_SECONDS)
            if is_due and now - watch.slot.header.since >= _QUIET_SECONDS:
                if self._is_fenced(watch, look):
                    watch.stop("another worker has the job")
                look.at = now
                look.in_doubt = in_doubt

    def _is_fenced(self, watch: Watch, look: _Look) -> bool:
        assert watch.position
        job_id = watch.ticket.job_id
        known = max(watch.position.seq, watch.slot.header.written, look.owner_at)
        if not LogReader(self._catalog.store, job_id).fetch(known + 1):
            return False
        with suppress(NewerFormat, UnknownJob):
            state = self._catalog.view(job_id).state
            if state.held_by(watch.ticket.token):
                look.owner_at = state.seq
                return False
        return True
