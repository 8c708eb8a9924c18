"""Making markers, indexes, Celery's states and messages agree with a job's log."""

import logging
from collections.abc import Callable, Mapping
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Celery

from lazaretto import shared_clock
from lazaretto.dispatch.backlogs import Backlogs, backlog_of
from lazaretto.dispatch.delivery import restore_result
from lazaretto.dispatch.message import are_complete, dispatch_headers
from lazaretto.dispatch.plain_tasks import HandOver, record_failure
from lazaretto.dispatch.producer import Interceptor, Message
from lazaretto.dispatch.refusals import send_or_park
from lazaretto.dispatch.results import Results, TooLarge, outages
from lazaretto.dispatch.rows import Rows
from lazaretto.dispatch.shown import shown_job
from lazaretto.dispatch.waits import Waits
from lazaretto.errors import CorruptLog, Unavailable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState, Phase
from lazaretto.model.summary import Summary, summarize
from lazaretto.storage.backends.base import is_in_doubt
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.index import Beside, Index
from lazaretto.storage.cache.limits import RedisLimits
from lazaretto.storage.cache.messages import SentMessage, SentMessages
from lazaretto.storage.cache.rebuild import Rebuild
from lazaretto.storage.cache.schedule import Due, Guard, Schedule
from lazaretto.storage.cache.workers import Leases, Statuses, StopRequests
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.telemetry import traces
from lazaretto.values.arguments import from_data

# The supervisors' periodic work that the ending of an exclusive job brings forward.
CLEAR_TURNS = "clear-turns"
_HELD = ("quarantined", "paused")

logger = logging.getLogger("lazaretto")


class Dispatcher:
    """Makes all that follows from a job's log agree with it, and sends the job's messages.

    Attributes:
        schedule, sent, index, rebuild, stop_requests, leases, statuses, limits: the parts of Redis.
        rows: writes a job's row in the index.
        waits: wakes the jobs that wait for other jobs.
        backlogs: holds back the messages of a long backlog.
        results: Celery's result backend.
        hand_over: gives a released plain task back to Celery.
    """

    def __init__(
        self,
        app: Celery,
        catalog: Catalog,
        cache: Cache,
        lease_seconds: float,
        only_queue: str | None = None,
    ) -> None:
        """`only_queue` is for a drill, none of whose jobs may reach another worker."""
        self.app = app
        self.catalog = catalog
        self.cache = cache
        self.lease_seconds = lease_seconds
        self.schedule = Schedule(cache, lease_seconds)
        self.sent = SentMessages(cache, lease_seconds)
        self.index = Index(cache)
        self.rows = Rows(cache, catalog)
        self.rebuild = Rebuild(cache, lease_seconds)
        self.stop_requests = StopRequests(cache, lease_seconds)
        self.leases = Leases(cache)
        self.statuses = Statuses(cache, lease_seconds)
        self.limits = RedisLimits(cache, self.rebuild, catalog.store)
        self.results = Results(app, catalog.store)
        self.hand_over = HandOver(app, self.results)
        self.waits = Waits(catalog, cache, self.schedule, self._announce_all)
        self.backlogs = Backlogs(app, cache, self.schedule, lease_seconds, self._announce_all)
        self._only_queue = only_queue

    def enqueue(
        self,
        created: ev.Created,
        by: str,
        version: str | None,
        message: Message | None = None,
        *,
        guard: Guard | None = None,
        has_new_id: bool = False,
    ) -> None:
        """Store a new job, and send it unless it must wait.

        Celery may have made its `message`, and the caller may have left its `guard`.
        """
        guard = guard or self.schedule.leave_guard(created.id)
        log = self.catalog.create(created, by, version, has_new_id=has_new_id)
        try:
            # Nothing else can know of a job with a new id, so its row need not be asked first.
            if has_new_id and message and log.state.phase == "queued" and not self._only_queue:
                self._send_first(log, created, message, guard)
            else:
                self.announce(log, created, message)
            self.schedule.lift(guard)
        except Unavailable as error:
            logger.warning("Job %s is stored, and a supervisor will send it. %s", created.id, error)

    def adopt_task(self, created: ev.Created, by: str, *, counts: bool = False) -> JobState:
        """Store and announce a plain task's failure, as `record_failure` takes it."""
        log = record_failure(self.catalog.store, created, by, counts)
        recorded = log.state.model_copy(deep=True)
        try:
            self.sync(log)
        except Unavailable:
            self.catalog.inbox.leave(log.state.id)
        return recorded

    def sync(self, log: Log, *, paced: bool = True) -> None:
        """Finish all that the log implies. Safe to repeat, and to die in under a guard.

        What an operator has done is not `paced`: it waits behind no backlog.
        """
        while log.state.seq:
            if log.state.task_id and log.state.phase == "queued":
                self.index.put(summarize(log.state))  # Its entry is gone, whatever comes next.
                self.hand_over.carry_out(log)
            stays_live = self.waits.is_cancelling(log.state)
            self.catalog.update_markers(log.state, stays_live=stays_live)
            self.announce(log, paced=paced)
            # What we just wrote may have landed on top of what a later record implied.
            seen = log.state.phase, log.state.since
            is_the_same = not log.catch_up() or (log.state.phase, log.state.since) == seen
            # Or on a store that has gone back to before the record which implied it.
            if is_the_same and not log.recover_if_lost():
                return
        self.index.disown(log.state.id)
        if (listed := self.index.get(log.state.id)) and self._forget_if_lost(listed):
            logger.warning("The store no longer has job %s, of %s.", listed.id, listed.task)

    def finish_first_run(self, log: Log, counts: Callable[[], Mapping[str, float]]) -> bool:
        """Do what `sync` would for a job that this process has just run and delivered, if little.

        That needs no guard: until the row is written it names the worker, whose death would have
        the job looked at. Returns False, having done nothing, if other jobs may be concerned.
        `counts` gives what is to be added to the metrics.
        """
        state, code = log.state, self._code_of(log.state)
        has_others = state.parent or any(stage.spawned for stage in state.stages.values())
        if has_others or state.failed_places or not code or code.options.exclusive:
            return False
        if state.phase != "finished" or is_in_doubt(log.own_writes.seen_at):
            return False
        self.catalog.update_markers(state)
        self.rows.put(log, summarize(state), code, beside=Beside(counts=counts()))
        return not log.recover_if_lost()

    def announce(
        self,
        log: Log,
        created: ev.Created | None = None,
        message: Message | None = None,
        *,
        paced: bool = True,
        guard: Guard | None = None,
    ) -> None:
        """Make Redis, the result backend and the broker agree with the log as it was read.

        The `guard` of a claim is lifted with the row, which from then on names the job's worker.
        """
        if log.state.task_id:
            self._announce_task(log.state)
            return
        self._announce(log, created, message, paced=paced, guard=guard)
        self.backlogs.send_more(log.state)

    def _announce_task(self, state: JobState) -> None:
        """Announce the log of a plain task. Celery's backend hears only that it is held."""
        was = self.index.put(summary := summarize(state))
        if was and was.hash != state.hash and was.seq >= state.seq and self._forget_if_lost(was):
            self.index.put(summary)
        if state.is_held:
            self.results.show(summary)
        elif state.phase == "waiting":
            self._set_timer(state, "", is_new=not was or was.hash != state.hash)
        elif state.phase == "queued":
            self.schedule.add(Due("later", state.id), 0)

    def _announce(
        self,
        log: Log,
        created: ev.Created | None,
        message: Message | None,
        *,
        paced: bool,
        guard: Guard | None = None,
    ) -> None:
        state = log.state
        if state.phase == "finished":
            restore_result(self.app, self.results, self.index, log)
        if state.deleted:
            self.index.forget(state.id)
            self.sent.forget(state.id)
            self.waits.update(state)
            return
        code = self._code_of(state)
        was = self.rows.put(log, summary := summarize(state), code, created, beside=Beside(guard))
        is_new = not was or was.hash != state.hash
        if was and is_new and was.seq >= state.seq and self._forget_if_lost(was):
            if state.phase != "finished":  # Its worker may have removed them after the loss.
                self.catalog.add_markers(state.id)
            self._announce(log, created, message, paced=paced)
            return
        if summary.children:
            summary = self.index.get(state.id) or summary
        self.results.show(summary, state.ending, state.owner.worker if state.owner else None)
        if state.is_shard:
            self.show_shards(state.public_id)
        if not was or (was.seq < state.seq and was.since != state.since):
            self._tell_monitors(state, was.phase if was else None)
        if state.phase == "queued":
            sent = self.sent.get(state.id)
            unsent = not sent or sent.dispatch != state.since
            if unsent and message and created and state.seq == 1 and not self._only_queue:
                self._send_first(log, created, message)
            elif unsent and not (paced and self.backlogs.holds_back(state)):
                self.send(log, created=created if state.seq == 1 else None)
        else:
            self.backlogs.remove(state)
        if state.phase == "waiting" and state.wait and state.wait.seconds is not None:
            self._set_timer(state, backlog_of(state) if paced else "", is_new)
        self.waits.update(state)
        if state.ending and code and code.options.exclusive:
            self.cache.unlock(CLEAR_TURNS)

    def _code_of(self, state: JobState) -> Any:
        return getattr(self.app.tasks.get(state.task), "_definition", None)

    def _forget_if_lost(self, listed: Summary) -> bool:
        """Drop what Redis has of a job, if that comes from a record which the store has lost."""
        reader = LogReader(self.catalog.store, listed.id)
        if not listed.hash or reader.holds(listed.seq, listed.hash):
            return False
        # Other jobs have probably lost theirs too. A rebuild that is under way comes to them.
        if self.rebuild.complete():
            self.rebuild.call_for()
        self.sent.forget(listed.id)
        self.index.forget(listed.id)
        return True

    def _announce_all(self, job_ids: list[str]) -> list[str]:
        """Read and announce these jobs, and return the ids of those that have no log."""
        logs = [*self.catalog.views(job_ids)]
        for log in logs:
            try:
                self._announce(log, None, None, paced=True)
            except Unavailable:
                raise
            except Exception:  # It must not hold up the others. A supervisor will say what it is.
                self.schedule.add(Due("later", log.state.id, backlog_of(log.state)), 0)
        unread = {*job_ids} - {log.state.id for log in logs}
        return [job_id for job_id in unread if not self.catalog.exists(job_id)]

    def show_shards(self, job_id: str) -> None:
        """Bring the one state that Celery has for a sharded job up to date."""
        if (summary := self.index.get(job_id)) and summary.phase == "waiting":
            self.results.show(summary)

    def _tell_monitors(self, state: JobState, was: Phase | None) -> None:
        if state.phase in _HELD:
            event = f"task-{state.phase}"
        elif was in _HELD:
            event = "task-retried"  # the only one that replaces a custom state in Flower
        else:
            return
        if state.owner and (worker := self._living_worker(state.owner)):
            events = self.app.events.default_dispatcher(hostname=worker)
            with outages("broker"), events as dispatcher:
                dispatcher.send(event, uuid=state.id, name=state.task, retry=True)

    def _living_worker(self, owner: ev.Owner) -> str | None:
        """Flower takes the sender of any event for a worker that is online."""
        if self.leases.alive(owner.lease):
            return owner.worker
        return next((lease.worker for lease in self.leases.living() if lease.pool), None)

    def _set_timer(self, state: JobState, backlog: str, is_new: bool) -> None:
        now = datetime.fromtimestamp(self.cache.now(), UTC)
        # A wait that the store has lost may have left a timer of the same name.
        timer = Due(str(state.since), state.id, backlog)
        self.schedule.add(timer, rules.seconds_left(state, now), replace=is_new)

    def _send_first(
        self, log: Log, created: ev.Created, message: Message, guard: Guard | None = None
    ) -> None:
        """Send the message that Celery has made. Then write the row, and lift any `guard`."""
        state, code = log.state, self._code_of(log.state)
        reprs = shown_job(log, code, created).reprs()
        message.options["headers"] |= dispatch_headers(state.since, created)
        message.options["headers"] |= {"eta": None, "expires": None, **reprs}
        message.options.pop("expiration", None)
        put_row = partial(self.rows.put, log, summarize(state), code, created)
        try:
            with outages("broker"):
                message.publish()
        except Unavailable as error:
            put_row()
            if not isinstance(error, TooLarge):
                raise
            self.send(log)  # which parks the job
        else:
            sent = self._sent_now(state, shared_clock.now().timestamp())
            put_row(beside=Beside(guard, (sent, self.lease_seconds)))

    def send(self, log: Log, *, created: ev.Created | None = None, resends: int = 0) -> None:
        """Publish the message of a queued job. Extra copies start nothing."""
        state = log.state
        try:
            created = created or log.created()
        except CorruptLog as damage:
            if state.name == "cancelled":  # Whom to tell of that was in the lost record.
                log.append(ev.Delivered())
            else:
                log.park_damaged(damage)
            self.sync(log)
            return
        options = from_data(created.call.options) | shown_job(log, None, created).reprs()
        headers = options.get("headers", {}) | dispatch_headers(state.since, created)
        if (queue := self._only_queue or state.queue) != created.queue:
            options.pop("exchange", None)
            options.pop("routing_key", None)
        if queue:
            options["queue"] = queue
        args, kwargs = from_data([created.call.args, created.call.kwargs])
        # We decide expiry: Celery would drop the message of a job that has long since started.
        options |= {"task_id": state.id, "expires": None, "add_to_parent": False}

        def publish(message: Message) -> None:
            message.put_back(headers)
            message.publish()

        options |= {"headers": deepcopy(headers), "producer": Interceptor(self.app, publish)}
        # An app's own `send_task` has had its say, and may need a context that we lack here.
        as_celery_does = partial(Celery.send_task, self.app)
        send_task = as_celery_does if are_complete(headers) else self.app.send_task
        root_id = options.get("root_id") or state.id
        send = partial(send_task, state.task, **options)
        with traces.in_trace_of(headers, root_id):
            is_sent = send_or_park(self.app, log, send, tuple(args), kwargs)
        if is_sent:
            self.expect(state, resends)
        else:
            self.sync(log)

    def expect(self, state: JobState, resends: int = 0) -> None:
        """Note that the job's message is on its way, for supervisors to notice if it is lost."""
        sent = self._sent_now(state, self.cache.now(), resends)
        self.sent.watch(sent, sent.at + self.lease_seconds * 2 ** min(resends, 10))

    def _sent_now(self, state: JobState, now: float, resends: int = 0) -> SentMessage:
        queue = self._only_queue or state.queue
        return SentMessage(
            job_id=state.id, dispatch=state.since, queue=queue, at=now, resends=resends
        )
