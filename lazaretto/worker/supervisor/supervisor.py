"""Noticing jobs that nobody is moving, and moving them.

Any number of supervisors may run, with no leader: each verdict is a conditional append.
"""

import logging
import random

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import NewerFormat, Unavailable
from lazaretto.formatting.records import describe
from lazaretto.formatting.text import plain
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry
from lazaretto.operations.requests import carry_out_requests
from lazaretto.quarantine.alerts import Alerts
from lazaretto.settings import Settings
from lazaretto.storage.cache.neighbours import Neighbours
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.run.notifying import send_unit_failed
from lazaretto.telemetry.incident import Incident
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.log_lines import about
from lazaretto.worker.periodic import repeat, troubles
from lazaretto.worker.reporting import report, report_from_outside
from lazaretto.worker.supervisor.due_jobs import DueJobs
from lazaretto.worker.supervisor.expiry import Expiry
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.inbox_reader import InboxReader
from lazaretto.worker.supervisor.rebuilder import Rebuilder
from lazaretto.worker.supervisor.resends import Resends
from lazaretto.worker.supervisor.sweeper import Sweeper

logger = logging.getLogger("lazaretto")


class Supervisor:
    """Repeats each of its methods on a thread of its own, for as long as the process lives."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: Settings,
        heartbeat: Heartbeat,
        name: str,
        folder: WorkerFolder | None = None,
    ) -> None:
        """`folder` is that of its worker, if it has one."""
        self._folder = folder
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._schedule = dispatcher.schedule
        self._rebuild = dispatcher.rebuild
        self._leases = dispatcher.leases
        self._turn = dispatcher.cache.turn
        self._definitions = Definitions(dispatcher.app)
        self._settings = settings
        self._lease = settings.lease_seconds
        self._heartbeat = heartbeat
        self._name = name

    def start(self) -> None:
        repeat(DueJobs(self._dispatcher, self.examine).see_to, 0.1)
        repeat(self.take_census, 0.25)
        repeat(Rebuilder(self._dispatcher, self.examine).rebuild, 0.5)
        repeat(Neighbours(self._dispatcher.cache).look_around, 0.25)
        repeat(InboxReader(self._dispatcher, self._lease, self.examine).read, 0.5)
        repeat(Resends(self._dispatcher, self._name).check, 0.5)
        repeat(self.keep_results, 0.25)
        repeat(Sweeper(self._dispatcher, self._lease, self.examine).sweep, self._lease)
        if retention := self._settings.retention:
            repeat(Expiry(self._dispatcher, retention, self._name).collect, 1)
        cache = self._dispatcher.cache
        alerts = Alerts(self._catalog.store, cache, self._settings.webhook_url, self._report_damage)
        repeat(alerts.spread_news, 0.5)
        if self._settings.webhook_url:
            repeat(alerts.call_webhook, 0.5)

    def _report_damage(self, entry: QuarantineEntry) -> None:
        """Any reader of a log may be the one to park it for damage, so no writer reports that."""
        if entry.cause == "corrupt_log":
            log = Log(self._catalog.store, entry.log_id, self._name).view()
            report(log, Incident.of_damage(entry), self._folder)

    def examine(self, job_id: str, tag: str = "") -> bool:
        """Read one job's log and do all that it calls for. False if we cannot."""
        with self._schedule.guard(job_id):
            try:
                self._examine(job_id, tag)
            except Unavailable:
                raise
            except Exception as error:
                if not (expected := isinstance(error, NewerFormat)):
                    troubles.note(error)
                logger.warning("Job %s is left as it is. %s", job_id, error, exc_info=not expected)
                return False
        return True

    def _examine(self, job_id: str, tag: str) -> None:
        log = self._definitions.load_log(self._catalog.store, job_id, self._name)
        if not log.state.seq:
            self._dispatcher.index.disown(job_id)
            return
        if event := log.update(lambda state: self._decide(state, tag)):
            told = plain(describe(log.reader.read(log.state.seq).flat()))
            logger.info(
                "Job %s: %s", job_id, told, extra=about(job_id, getattr(event, "place", None))
            )
            if isinstance(event, ev.Failure):
                report_from_outside(log, event, self._folder)
                send_unit_failed(log, event)
        for item in carry_out_requests(log, self._catalog.inbox):
            assert item.request
            self._dispatcher.stop_requests.ask(
                job_id, "kill" if item.request.action == "cancel" else "yield"
            )
        self._dispatcher.sync(log)

    def _decide(self, state: JobState, tag: str) -> ev.Event | None:
        if state.phase == "running" and state.owner:
            if self._leases.alive(state.owner.lease) or not self._may_judge():
                return None
            last = self._leases.find(state.owner.lease)
            was_stopping = bool(last and last.stopping)
            return rules.worker_lost(state, random.random(), was_stopping=was_stopping)
        if state.phase == "waiting":
            began = int(tag) if tag.isdecimal() else None
            return rules.time_is_up(state, began) or self._dispatcher.end_of_wait(state)
        return None

    def _may_judge(self) -> bool:
        return self._heartbeat.steady() and not self._rebuild.in_grace()

    def take_census(self) -> None:
        if not self._heartbeat.steady() or not self._turn("census", 0.2):
            return
        # Owners first: a lease is always older than the claims under it.
        owners = self._dispatcher.index.owners()
        living, dead = self._leases.census()
        alive = {lease.id for lease in living}
        # One that is not in our list may be a neighbour's.
        gone = {lease for lease in {*owners.values()} - alive if not self._leases.alive(lease)}
        orphans = {job_id for job_id, lease in owners.items() if lease in gone}
        if not (orphans or dead) or not self._may_judge():
            return
        for job_id in orphans:
            if not self.examine(job_id):
                self._leave_for_later(job_id)
                self._dispatcher.index.disown(job_id)
        for lease in dead:
            for job_id in set(lease.held) - orphans:
                self._dispatcher.sent.forget(job_id)
                if not self.examine(job_id):
                    self._leave_for_later(job_id)
            self._leases.forget(lease)

    def _leave_for_later(self, job_id: str) -> None:
        self._schedule.add(Due("later", job_id), self._lease)

    def keep_results(self) -> None:
        results = self._dispatcher.results
        lifetime = results.lifetime()
        if lifetime and self._turn("keep-results", min(lifetime / 4, 600)):
            results.keep_alive(self._dispatcher.index.live())
