"""Hearing of a pause or a cancel from the store, when the operator or this worker has no Redis."""

import logging
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.waits import cancel_descendants
from lazaretto.errors import NewerFormat
from lazaretto.model import rules
from lazaretto.operations.requests import carry_out_requests
from lazaretto.storage.inbox import InboxItem
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.worker.monitor.watchdog import Watch, Watchdog
from lazaretto.worker.supervisor.inbox_reader import read_inbox_soon

_BELL_EVERY = 1.0
# A shorter run is over before a request could reach it, and adds nothing to the bill.
_SHORT_RUN_SECONDS = 0.5
_REDIS_PATIENCE = 1.0

logger = logging.getLogger("lazaretto")


class BellListener:
    """While jobs run, has supervisors read the inbox as soon as it has news.

    Workers take turns, so the whole fleet makes one read a second, and an idle one makes none.
    Asking for the turn also shows whether Redis answers.
    """

    def __init__(self, dispatcher: Dispatcher, watchdog: Watchdog) -> None:
        self._cache = dispatcher.cache
        self._inbox = dispatcher.catalog.inbox
        self._watchdog = watchdog
        self._first_seen: WeakKeyDictionary[Watch, float] = WeakKeyDictionary()
        self._unanswered_since: float | None = None

    def redis_is_away(self) -> bool:
        """Any thread may ask, also while `listen` hangs. It is known only while there are runs."""
        since = self._unanswered_since
        return since is not None and time.monotonic() - since > _REDIS_PATIENCE

    def listen(self) -> None:
        now = time.monotonic()
        seen = [self._first_seen.setdefault(each, now) for each in self._watchdog.watches.values()]
        if now - min(seen, default=now) < _SHORT_RUN_SECONDS:
            self._unanswered_since = None
            return
        self._unanswered_since = self._unanswered_since or now
        is_our_turn = self._cache.turn("bell", _BELL_EVERY)
        self._unanswered_since = None
        if is_our_turn and self._inbox.has_rung():
            read_inbox_soon(self._cache)


class StoreRequests:
    """While Redis is away, does for this worker's jobs what supervisors would with their requests.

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
        """The job after its ancestors, whose ending is its own too."""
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
