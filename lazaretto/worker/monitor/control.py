"""News between this worker's runs and the rest of the world."""

import json
import time
from contextlib import suppress

from lazaretto.errors import NewerFormat, UnknownJob
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.reader import LogReader
from lazaretto.tasks.services import Services
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import Stop, Watch, Watchdog
from lazaretto.worker.pool.execution import REVOKE

# A run that goes from unit to unit finds out at its next checkpoint that it was replaced.
_QUIET_SECONDS = 1.0


class Liaison:
    def __init__(self, services: Services, shared: WorkerFolder, watchdog: Watchdog) -> None:
        self._services, self._shared, self._watchdog = services, shared, watchdog

    def _running(self) -> list[Watch]:
        watches = self._watchdog.watches.values()
        return [w for w in watches if w.position and not (w.died_at or w.slot.header.closed)]

    def pass_on_requests(self) -> None:
        schedule = self._services.dispatcher.schedule
        for watch in self._running():
            if watch.position and watch.position.place.part == "delivery":
                continue  # of the very cancellation that was asked for, perhaps
            if schedule.asked(watch.ticket.job_id, "kill"):
                watch.slot.header.asked = True
                watch.order = Stop("it is being cancelled")
            if schedule.asked(watch.ticket.job_id, "yield"):
                watch.slot.header.asked = True

    def report_progress(self) -> None:
        """From here and not from the unit loop, which would have nothing to say in a long unit."""
        for watch in self._running():
            position, ticket = watch.position, watch.ticket
            if position and position.progress != watch.shown and position.place.part != "delivery":
                dispatcher = self._services.dispatcher
                with watch.slot.locked():
                    if not watch.slot.header.closed:
                        dispatcher.index.put_progress(ticket.job_id, position.progress)
                        if position.shard_of:
                            dispatcher.show_shards(position.shard_of)
                        else:
                            dispatcher.results.show_progress(
                                ticket.job_id, ticket.task, position.progress
                            )
                watch.shown = position.progress

    def stop_the_fenced(self) -> None:
        """Asks the store, not Redis: a worker that lost its lease may well be cut off from that."""
        for watch in self._running():
            if not watch.position or time.monotonic() - watch.slot.header.since < _QUIET_SECONDS:
                continue
            job_id, known = watch.ticket.job_id, max(watch.position.seq, watch.log_checked)
            if LogReader(self._services.store, job_id).fetch(known + 1):
                with suppress(NewerFormat, UnknownJob):
                    state = self._services.catalog.view(job_id).state
                    if state.held_by(watch.ticket.token):
                        watch.log_checked = state.seq
                        continue
                watch.order = Stop("another worker has the job")

    def cancel_the_revoked(self) -> None:
        services, dispatcher = self._services, self._services.dispatcher
        for name in self._shared.tokens("revoked"):
            path = self._shared.path / "revoked" / name
            indexed = dispatcher.schedule.complete()
            for job_id in json.loads(path.read_bytes()):
                # Most revoked ids are those of plain tasks, and every worker hears of each.
                if dispatcher.index.get(job_id) if indexed else services.catalog.exists(job_id):
                    services.inbox.leave(job_id, REVOKE)
                    dispatcher.schedule.add(Due("request", job_id), 0)
            path.unlink()
