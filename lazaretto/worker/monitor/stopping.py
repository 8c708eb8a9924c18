"""Stops a worker's runs when they are paused, cancelled, revoked, or given to another worker.

A pause or a cancel comes through Redis, or through the store when the operator or this worker has
no Redis.
"""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.waits import cancel_descendants
from lazaretto.errors import NewerFormat, UnknownJob
from lazaretto.model import rules
from lazaretto.quarantine.actions import REVOKE, carry_out_requests
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import InboxItem
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import task_log_id, task_logs_start
from lazaretto.tasks.definition import Definitions
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import Watch, Watchdog
from lazaretto.worker.supervisor.finding import read_inbox_soon
from lazaretto.worker.supervisor.heartbeat import Heartbeat, StoreContact

logger = logging.getLogger("lazaretto")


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
            _stop(watches[job_id], kill=action == "kill")

    def cancel_the_revoked(self) -> None:
        dispatcher = self._dispatcher
        for job_ids in self._folder.take("revoked"):
            indexed = dispatcher.rebuild.complete()
            for job_id in (*job_ids, *self._held_tasks(job_ids)):
                # Most revoked ids are those of plain tasks, and every worker hears of each.
                if dispatcher.index.get(job_id) if indexed else self._catalog.exists(job_id):
                    self._catalog.inbox.leave(job_id, REVOKE)
                    dispatcher.schedule.add(Due("request", job_id), 0)

    def _held_tasks(self, task_ids: list[str]) -> list[str]:
        """Return the logs of those of these plain tasks that are held in quarantine."""
        index = self._dispatcher.index
        starts = {*map(task_log_id, task_ids)}
        found = index.summaries(i for i in index.open_ids() if task_logs_start(i) in starts)
        return [job.id for job in found if any(not entry.dead_letter for entry in job.entries)]

    def give_back_the_unknown(self) -> None:
        for job_id in self._folder.take("unknown"):
            self._dispatcher.sent.note_refusal(job_id)


_BELL_EVERY = 1.0
# A shorter run is over before a request could reach it, and adds nothing to the bill.
_SHORT_RUN_SECONDS = 0.5
_REDIS_PATIENCE = 1.0


class BellListener:
    """Has supervisors read the inbox as soon as it has news, while jobs run.

    Workers share one lock, so the whole fleet makes one read a second, and an idle one makes none.
    Asking for the lock also shows whether Redis answers.
    """

    def __init__(self, dispatcher: Dispatcher, watchdog: Watchdog) -> None:
        self._cache = dispatcher.cache
        self._inbox = dispatcher.catalog.inbox
        self._watchdog = watchdog
        self._first_seen: WeakKeyDictionary[Watch, float] = WeakKeyDictionary()
        self._unanswered_since: float | None = None

    def redis_is_away(self) -> bool:
        """Return whether Redis has stopped answering, which is known only while there are runs.

        Any thread may ask, also while `listen` hangs.
        """
        since = self._unanswered_since
        return since is not None and time.monotonic() - since > _REDIS_PATIENCE

    def listen(self) -> None:
        now = time.monotonic()
        seen = [self._first_seen.setdefault(each, now) for each in self._watchdog.watches.values()]
        if now - min(seen, default=now) < _SHORT_RUN_SECONDS:
            self._unanswered_since = None
            return
        self._unanswered_since = self._unanswered_since or now
        has_lock = self._cache.try_lock("bell", _BELL_EVERY)
        self._unanswered_since = None
        if has_lock and self._inbox.has_rung():
            read_inbox_soon(self._cache)


class StoreRequests:
    """Carries out operators' requests for this worker's jobs, while Redis is away.

    The rest, such as errbacks, waits for Redis: a reminder in the inbox has a supervisor do it.
    """

    def __init__(
        self, dispatcher: Dispatcher, watchdog: Watchdog, bell: BellListener, worker: str
    ) -> None:
        self._catalog = dispatcher.catalog
        self._inbox = dispatcher.catalog.inbox
        self._definitions = Definitions(dispatcher.app)
        self._watchdog = watchdog
        self._bell = bell
        self._worker = worker
        # Both are kept for one outage. The second has the jobs whose descendants are seen to.
        self._logs: dict[str, Log] = {}
        self._ended: set[str] = set()

    def look(self) -> None:
        if not self._bell.redis_is_away():
            self._logs.clear()
            self._ended.clear()
            return
        watches = [*self._watchdog.watches.values()]
        lines = (self._line_of(watch.ticket.job_id) for watch in watches)
        job_ids = dict.fromkeys(job_id for line in lines for job_id in line)
        for job_id, requests in self._inbox.requests_of_named(job_ids).items():
            with suppress(NewerFormat):
                self._see_to(self._logs[job_id], requests, watches)

    def _line_of(self, job_id: str) -> list[str]:
        """Return the ids of the job's ancestors, whose ending is its own too, and then its own."""
        if job_id not in self._logs:
            try:
                log = self._definitions.load_log(self._catalog.store, job_id, self._worker)
            except NewerFormat:
                return []
            self._logs[job_id] = log
        parent = self._logs[job_id].state.parent
        return [*(self._line_of(parent.id) if parent else ()), job_id]

    def _see_to(self, log: Log, requests: list[InboxItem], watches: list[Watch]) -> None:
        log.catch_up()
        if requests and log.state.seq and log.state.phase != "running":
            self._inbox.leave(log.state.id)
            carry_out_requests(log, self._inbox, requests)
            self._catalog.update_markers(log.state)
            logger.info(
                "Job %s is %s. Celery will be told when Redis is back.",
                log.state.id,
                log.state.name,
            )
        state = log.state
        asked = (item.request for item in requests if item.request)
        verbs = {action.action for action in asked if not rules.objection(state, action)}
        for watch in watches:
            if verbs and state.held_by(watch.ticket.token):
                _stop(watch, kill="cancel" in verbs)
        if state.ending and state.id not in self._ended:
            cancel_descendants(self._catalog, state)
            self._ended.add(state.id)


def _stop(watch: Watch, *, kill: bool) -> None:
    watch.slot.header.asked = True
    if kill:
        watch.stop("it is being cancelled")
    elif not watch.slot.header.positions:
        # It has claimed the job, and would wait for Redis before it came to look.
        watch.stop("an operator asked it to stop")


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
    """Stops a run whose job has been given to another worker.

    It asks the store and not Redis, which a worker that lost its lease may well not reach.
    """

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
