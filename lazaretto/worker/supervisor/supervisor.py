"""Notices jobs that nobody is moving, and moves them.

One request to Redis tells a supervisor which of its duties need doing.

Any number of supervisors may run, with no leader: each verdict is a conditional append.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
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
from lazaretto.quarantine.actions import carry_out_requests
from lazaretto.quarantine.alerts import Alerts
from lazaretto.settings import Settings
from lazaretto.storage.cache.client import LONGEST_REST, Cache
from lazaretto.storage.cache.messages import UNSTORED
from lazaretto.storage.cache.rebuild import EPOCH
from lazaretto.storage.cache.workers import CENSUS, FLEET_SIZE
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.run.hooks import send_unit_failed
from lazaretto.telemetry.incident import Incident
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.periodic import repeat, troubles
from lazaretto.worker.reporting import about, report, report_from_outside
from lazaretto.worker.supervisor.census import Census
from lazaretto.worker.supervisor.expiry import Expiry
from lazaretto.worker.supervisor.finding import InboxReader, Sweeper
from lazaretto.worker.supervisor.heartbeat import Heartbeat, StoreContact
from lazaretto.worker.supervisor.rebuilder import Rebuilder
from lazaretto.worker.supervisor.resends import Resends, adopt_for_others

logger = logging.getLogger("lazaretto")

_DUE_AT_ONCE = 10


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
        """Start nothing yet. `folder` and `contact` are those of its worker, if it has one."""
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
        """Start a thread for each duty. `busy` is set while its worker starts or ends runs."""
        dispatcher = self._dispatcher
        dispatcher.hand_over.is_supervisor = True
        cache = dispatcher.cache
        poller = Poller(cache, self._contact, busy or threading.Event())
        poller.when_due("due", self._follow_schedule, 0.01)
        poller.when_due("sent-due", Resends(dispatcher, self._name).check, 0.25)
        poller.when_free(CENSUS, self._census.take, 0.01)
        poller.when_free("epoch", self._rebuild, 0.25, or_while=("grace",), or_without=(EPOCH,))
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
        if self._dispatcher.cache.try_lock("epoch", min(self._lease, LONGEST_REST)):
            rebuilder.look_for_lost_records()
        rebuilder.rebuild()

    def _report_damage(self, entry: QuarantineEntry) -> None:
        """Report a job that is parked for a damaged log.

        Any reader of a log may be the one to park it, so no writer reports that.
        """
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
        if self._dispatcher.cache.try_lock("keep-results", every) and lifetime:
            results.keep_alive(self._dispatcher.index.live())


# Between two looks of a supervisor whose worker starts or ends runs, and of any other.
_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 0.4
# In a fleet larger than this, each looks less often, since another will soon.
_FEW_SUPERVISORS = 8
_LONGEST_SECONDS = 2.0

# It may return the seconds after which it is to be called again, whatever Redis says.
Work = Callable[[], float | None]


@dataclass
class _Duty:
    work: Work
    # Given the values of the keys that were read, by their names.
    is_wanted: Callable[[dict[str, str | None]], bool]
    needs_store: bool
    called: threading.Event = field(default_factory=threading.Event)
    timer: float | None = None


class Poller:
    """Runs each duty on a thread of its own, whenever its lock in Redis is free.

    A duty keeps its lock for as long as it has nothing to do, and whoever makes work for it frees
    that lock. So the load on Redis is one request for each supervisor, a few times a second.
    """

    def __init__(self, cache: Cache, contact: StoreContact, busy: threading.Event) -> None:
        """Begin with no duties.

        `busy` is set while this supervisor's worker starts or ends runs.
        """
        self._cache = cache
        self._contact = contact
        self._busy = busy
        self._duties: list[_Duty] = []
        self._names = [FLEET_SIZE]
        self._has_failed = False

    def when_free(
        self,
        lock: str,
        work: Work,
        pause: float,
        *,
        needs_store: bool = True,
        or_while: tuple[str, ...] = (),
        or_without: tuple[str, ...] = (),
    ) -> None:
        """Do `work` whenever its lock is free, which it then takes itself.

        It is also done while the keys `or_while` are there, or those `or_without` are missing.
        """
        missing = (f"turn:{lock}", *or_without)

        def is_wanted(found: dict[str, str | None]) -> bool:
            return any(found[name] for name in or_while) or not all(found[n] for n in missing)

        self._names += [*missing, *or_while]
        self._duties.append(duty := _Duty(work, is_wanted, needs_store))
        repeat(partial(self._serve, duty), pause)

    def when_due(
        self, name: str, work: Callable[[], object], pause: float, *, needs_store: bool = True
    ) -> None:
        """Do `work` whenever members of the sorted set `name` are due, which it then takes."""

        def work_or_rest() -> float:
            if not (rest := self._cache.rest_until_due(name)):
                work()
            return rest

        self.when_free(name, work_or_rest, pause, needs_store=needs_store)

    def start(self) -> None:
        repeat(self._look, 0)

    def _look(self) -> None:
        has_failed, self._has_failed = self._has_failed, True
        found = self._cache.read(self._names)
        self._has_failed = False
        for duty in self._duties:
            # After an outage this may be another server, whose locks say nothing.
            if has_failed or duty.is_wanted(found):
                duty.called.set()
        crowd = max(1, int(found[FLEET_SIZE] or 1) / _FEW_SUPERVISORS)
        if self._busy.is_set():
            time.sleep(min(_BUSY_SECONDS * crowd, _LONGEST_SECONDS))
        else:
            self._busy.wait(min(_IDLE_SECONDS * crowd, _LONGEST_SECONDS))

    def _serve(self, duty: _Duty) -> None:
        duty.called.wait(duty.timer)
        duty.called.clear()
        duty.timer = None
        # It would only keep the work from a supervisor that can do it.
        if duty.needs_store and self._contact.is_lost():
            return
        try:
            duty.timer = duty.work()
        except Unavailable:
            self._contact.doubt()
            raise
