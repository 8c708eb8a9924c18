"""Noticing jobs that nobody is moving, and moving them.

Any number of supervisors may run, with no leader: each verdict is a conditional append.
"""

import logging
import threading
from functools import partial

from lazaretto.dispatch.backlogs import NEXT_MESSAGES
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.waits import NEXT_CHILDREN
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
from lazaretto.storage.cache.client import LONGEST_REST
from lazaretto.storage.cache.leases import CENSUS
from lazaretto.storage.cache.unstored import UNSTORED
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.run.notifying import send_unit_failed
from lazaretto.telemetry.incident import Incident
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.log_lines import about
from lazaretto.worker.periodic import repeat, troubles
from lazaretto.worker.reporting import report, report_from_outside
from lazaretto.worker.supervisor.adopting import adopt_for_others
from lazaretto.worker.supervisor.census import Census
from lazaretto.worker.supervisor.expiry import Expiry
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.inbox_reader import InboxReader
from lazaretto.worker.supervisor.poller import Poller
from lazaretto.worker.supervisor.rebuilder import Rebuilder
from lazaretto.worker.supervisor.resends import Resends
from lazaretto.worker.supervisor.store_contact import StoreContact
from lazaretto.worker.supervisor.sweeper import Sweeper

_DUE_AT_ONCE = 10

logger = logging.getLogger("lazaretto")


class Supervisor:
    """Does each of its duties on a thread of its own, for as long as the process lives."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        settings: Settings,
        heartbeat: Heartbeat,
        name: str,
        folder: WorkerFolder | None = None,
        contact: StoreContact | None = None,
    ) -> None:
        """`folder` and `contact` are those of its worker, if it has one."""
        self._folder = folder
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._schedule = dispatcher.schedule
        self._definitions = Definitions(dispatcher.app)
        self._settings = settings
        self._lease = settings.lease_seconds
        self._name = name
        self._contact = contact or StoreContact(self._catalog.store, self._lease)
        self._census = Census(dispatcher, heartbeat, self._contact, self.examine)

    def start(self, busy: threading.Event | None = None) -> None:
        """`busy` is set while its worker starts or ends runs."""
        dispatcher = self._dispatcher
        cache = dispatcher.cache
        poller = Poller(cache, self._contact, busy or threading.Event())
        poller.when_due("due", self._follow_schedule, 0.01)
        poller.when_due("sent-due", Resends(dispatcher, self._name).check, 0.25)
        poller.when_free(CENSUS, self._census.take, 0.01)
        poller.when_free("epoch", self._rebuild, 0.25, or_while=("grace",), or_without=("epoch",))
        poller.when_free("inbox", InboxReader(dispatcher, self._lease, self.examine).read, 0.25)
        poller.when_free("sweep", Sweeper(dispatcher, self._lease, self.examine).sweep, 1)
        poller.when_free(UNSTORED, partial(adopt_for_others, dispatcher, self._name), 0.25)
        poller.when_free("keep-results", self.keep_results, 0.25, needs_store=False)
        if retention := self._settings.retention:
            poller.when_free("retention", Expiry(dispatcher, retention, self._name).collect, 1)
        alerts = Alerts(self._catalog.store, cache, self._settings, self._report_damage)
        poller.when_free("news", alerts.spread_news, 0.25)
        if self._settings.webhook_url:
            poller.when_due("bursts", alerts.call_webhook, 0.25, needs_store=False)
        poller.start()
        repeat(self._contact.check, 0)

    def _follow_schedule(self) -> None:
        while batch := self._schedule.take(_DUE_AT_ONCE):
            for due in batch:
                if due.tag == NEXT_CHILDREN:
                    self._dispatcher.waits.go_on(due)
                elif due.tag == NEXT_MESSAGES:
                    self._dispatcher.backlogs.go_on(due)
                elif self.examine(due.job_id, due.tag):
                    self._schedule.done(due)

    def _rebuild(self) -> None:
        rebuilder = Rebuilder(self._dispatcher, self.examine)
        if self._dispatcher.cache.turn("epoch", min(self._lease, LONGEST_REST)):
            rebuilder.look_for_lost_records()
        rebuilder.rebuild()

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
                logger.warning(
                    "This supervisor cannot handle job %s, which is left as it is. %s",
                    job_id,
                    error,
                    exc_info=not expected,
                )
                return False
        return True

    def _examine(self, job_id: str, tag: str) -> None:
        log = self._definitions.load_log(self._catalog.store, job_id, self._name)
        if not log.state.seq:
            self._dispatcher.sync(log)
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
            return self._census.verdict(state)
        if state.phase == "waiting":
            began = int(tag) if tag.isdecimal() else None
            return rules.time_is_up(state, began) or self._dispatcher.waits.end_of_wait(state)
        return None

    def keep_results(self) -> None:
        results = self._dispatcher.results
        lifetime = results.lifetime()
        every = min(lifetime / 4, 600) if lifetime else 600
        if self._dispatcher.cache.turn("keep-results", every) and lifetime:
            results.keep_alive(self._dispatcher.index.live())
