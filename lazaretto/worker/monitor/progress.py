"""Reporting how far this worker's runs have come."""

from weakref import WeakKeyDictionary

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.model.position import Position
from lazaretto.model.summary import Progress
from lazaretto.worker.ipc.folder import Ticket
from lazaretto.worker.monitor.watchdog import Watch, Watchdog


class ProgressReporter:
    """Reports from the monitor, so that no unit waits for Redis or the result backend."""

    def __init__(self, dispatcher: Dispatcher, watchdog: Watchdog) -> None:
        self._dispatcher = dispatcher
        self._watchdog = watchdog
        self._reported: WeakKeyDictionary[Watch, Progress] = WeakKeyDictionary()

    def report(self) -> None:
        for watch in self._watchdog.running():
            position = watch.position
            if not position or position.place.part == "delivery":
                continue
            header = watch.slot.header
            if header.unit:
                told = {"unit_done": header.unit_done, "unit_total": header.unit_total}
                progress = position.progress.model_copy(update=told)
                position = position.model_copy(update={"progress": progress})
            if position.progress != self._reported.get(watch):
                with watch.slot.locked():
                    if not header.closed:
                        self._send(watch.ticket, position)
                self._reported[watch] = position.progress

    def _send(self, ticket: Ticket, position: Position) -> None:
        self._dispatcher.index.put_progress(ticket.job_id, position.progress)
        if position.shard_of:
            self._dispatcher.show_shards(position.shard_of)
        else:
            self._dispatcher.results.show_progress(
                ticket.job_id, ticket.task, ticket.worker, position.progress
            )
