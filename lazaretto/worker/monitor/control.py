"""Stopping this worker's runs when they are paused, cancelled or revoked."""

import json

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.operations.requests import REVOKE
from lazaretto.storage.cache.schedule import Due
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import Watchdog


class RunControl:
    """Brings the outside world's reasons to stop to the runs of one worker."""

    def __init__(self, dispatcher: Dispatcher, folder: WorkerFolder, watchdog: Watchdog) -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._folder = folder
        self._watchdog = watchdog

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
