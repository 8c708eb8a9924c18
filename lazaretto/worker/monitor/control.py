"""Stopping this worker's runs when they are paused, cancelled, revoked or replaced."""

import json
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import NewerFormat, UnknownJob
from lazaretto.operations.requests import REVOKE
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.reader import LogReader
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import Watch, Watchdog

# A run that goes from unit to unit finds out at its next checkpoint that it was replaced.
_QUIET_SECONDS = 1.0


class RunControl:
    """Brings the outside world's reasons to stop to the runs of one worker."""

    def __init__(self, dispatcher: Dispatcher, folder: WorkerFolder, watchdog: Watchdog) -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._folder = folder
        self._watchdog = watchdog
        # The last record at which each run was seen to be its job's owner.
        self._owner_at: WeakKeyDictionary[Watch, int] = WeakKeyDictionary()

    def pass_on_requests(self) -> None:
        watches = {
            watch.ticket.job_id: watch
            for watch in self._watchdog.running()
            # It may be the delivery of the very cancellation that was asked for.
            if watch.position and watch.position.place.part != "delivery"
        }
        for job_id, action in self._dispatcher.stop_requests.take([*watches]) if watches else ():
            watches[job_id].slot.header.asked = True
            if action == "kill":
                watches[job_id].stop("it is being cancelled")

    def stop_the_fenced(self) -> None:
        """Asks the store, not Redis: a worker that lost its lease may well be cut off from that."""
        for watch in self._watchdog.running():
            if not watch.position or time.monotonic() - watch.slot.header.since < _QUIET_SECONDS:
                continue
            job_id = watch.ticket.job_id
            known = max(watch.position.seq, watch.slot.header.written, self._owner_at.get(watch, 0))
            if LogReader(self._catalog.store, job_id).fetch(known + 1):
                with suppress(NewerFormat, UnknownJob):
                    state = self._catalog.view(job_id).state
                    if state.held_by(watch.ticket.token):
                        self._owner_at[watch] = state.seq
                        continue
                watch.stop("another worker has the job")

    def cancel_the_revoked(self) -> None:
        dispatcher = self._dispatcher
        for name in self._folder.tokens("revoked"):
            path = self._folder.path / "revoked" / name
            indexed = dispatcher.rebuild.complete()
            for job_id in json.loads(path.read_bytes()):
                # Most revoked ids are those of plain tasks, and every worker hears of each.
                if dispatcher.index.get(job_id) if indexed else self._catalog.exists(job_id):
                    self._catalog.inbox.leave(job_id, REVOKE)
                    dispatcher.schedule.add(Due("request", job_id), 0)
            path.unlink()

    def give_back_the_unknown(self) -> None:
        for name in self._folder.tokens("unknown"):
            path = self._folder.path / "unknown" / name
            self._dispatcher.sent.note_refusal(json.loads(path.read_bytes()))
            path.unlink()
