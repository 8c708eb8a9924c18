"""Making markers, indexes, Celery's states and messages agree with a job's log."""

import logging
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial

from celery import Celery

from lazaretto.dispatch.headers import DISPATCH_HEADER, Interceptor, Message, are_complete
from lazaretto.dispatch.results import Results, outages
from lazaretto.errors import CorruptLog, Refused, Unavailable
from lazaretto.model import events as ev
from lazaretto.model.state import JobState, Phase
from lazaretto.model.summary import Summary, summarize
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.schedule import Due, Schedule, Sent
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import Inbox
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import short_hash
from lazaretto.values.arguments import from_data

_HELD = ("quarantined", "paused")

logger = logging.getLogger("lazaretto")


def create(catalog: Catalog, created: ev.Created, by: str, version: str | None = None) -> Log:
    """Accept a job: once this returns, the store alone is enough to find and run it."""
    log = Log(catalog.store, created.id, by, version)
    if not log.append(created):
        if log.load().state.deleted:
            raise Refused(f"The id {created.id!r} is that of a deleted job. Use a new task id.")
        first = log.created()
        ours, theirs = (
            (e.task, e.call.args, e.call.kwargs, e.call.exact) for e in (created, first)
        )
        # An equal call is a duplicate, such as a chain's link that was sent twice.
        if repr(ours) != repr(theirs):
            raise Refused(
                f"The id {created.id!r} belongs to another call of {first.task}, for life. "
                "Use a new task id."
            )
    catalog.update_markers(log.state)
    return log


def cancel_children(catalog: Catalog, parent: str, children: list[str]) -> list[str]:
    """Leave a request for each that has not ended, and return their ids."""
    request = ev.Action(
        action="cancel", who=f"job {parent}", why="its parent has no more use for it"
    )
    unended = [log.state.id for log in catalog.views(children) if not log.state.ending]
    for child in unended:
        Inbox(catalog.store).leave(child, request)
    return unended


class Dispatcher:
    def __init__(self, app: Celery, catalog: Catalog, cache: Cache, lease_seconds: float) -> None:
        self._app, self._catalog, self._cache = app, catalog, cache
        self._lease = lease_seconds
        self.schedule, self.index = Schedule(cache, lease_seconds), Index(cache)
        self.results = Results(app)
        # For a drill, none of whose jobs may reach another worker.
        self.only_queue: str | None = None

    def enqueue(
        self, created: ev.Created, by: str, version: str | None, message: Message | None = None
    ) -> None:
        """Store a new job, and send it unless it must wait. Celery may have made its `message`."""
        accepted = False
        try:
            with self.schedule.guard(created.id):
                log = create(self._catalog, created, by, version)
                accepted = True
                self.announce(log, created, message)
        except Unavailable as error:
            if not accepted:
                raise
            logger.warning("Job %s is stored, and a supervisor will send it. %s", created.id, error)

    def sync(self, log: Log) -> None:
        """Finish all that the log implies. Safe to repeat, and to die in under a guard."""
        while True:
            self._catalog.update_markers(log.state)
            self.announce(log)
            # What we just wrote may have landed on top of what a later record implied.
            seen = log.state.phase, log.state.since
            if not log.catch_up() or (log.state.phase, log.state.since) == seen:
                return

    def announce(
        self, log: Log, created: ev.Created | None = None, message: Message | None = None
    ) -> None:
        state = log.state
        if state.deleted:
            self.index.forget(state.id)
            self.schedule.forget_sent(state.id)
            return
        was = self.index.put(summary := summarize(state))
        if summary.children:
            summary = self.index.get(state.id) or summary
        self.results.show(summary, state.ending)
        if state.is_shard:
            self.show_shards(state.public_id)
        if not was or (was.seq < state.seq and was.since != state.since):
            self._tell_monitors(state, was.phase if was else None)
        if state.phase == "queued":
            sent = self.schedule.sent(state.id)
            unsent = not sent or sent.dispatch != state.since
            if unsent and message and state.seq == 1 and not self.only_queue:
                self._send_first(state, message)
            elif unsent:
                self.send(log, created=created if state.seq == 1 else None)
        elif state.phase == "waiting" and state.wait:
            self._schedule_wait(state, state.wait)
        if state.ending:
            self.schedule.wake_waiters(state.id)
            if state.parent:
                # A tag of its own, or it could be taken for a sibling's that is being seen to.
                self.schedule.add(Due(f"child-{short_hash(state.id)}", state.parent.id), 0)
            for child in cancel_children(self._catalog, state.id, state.open_children):
                self.schedule.add(Due("request", child), 0)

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
        # Under a worker's name, or Flower would list the sender as a worker.
        if state.owner:
            events = self._app.events.default_dispatcher(hostname=state.owner.worker)
            with outages("broker"), events as dispatcher:
                dispatcher.send(event, uuid=state.id, name=state.task, retry=True)

    def _schedule_wait(self, state: JobState, wait: ev.Wait) -> None:
        if wait.seconds is not None:
            self.schedule.add(Due(str(state.since), state.id), remaining(state))
        if wait.job is not None:
            self.schedule.wait_for(wait.job, state.id)
        if wait.children is not None:
            children = state.stages[wait.children].children
            known = {child.id for child in self.index.summaries(children) if self._is_sent(child)}
            for log in self._catalog.views(child for child in children if child not in known):
                self.announce(log)
        # What it waits for may have ended before it knew of us.
        if self._catalog.end_of_wait(state):
            self.schedule.add(Due(f"awaited-{state.since}", state.id), 0)

    def _is_sent(self, job: Summary) -> bool:
        return job.seq > 1 or self.schedule.sent(job.id) is not None

    def _send_first(self, state: JobState, message: Message) -> None:
        message.options["headers"] |= {DISPATCH_HEADER: state.since, "eta": None, "expires": None}
        message.options.pop("expiration", None)
        with outages("broker"):
            message.publish()
        self.expect(state)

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
        options = from_data(created.call.options)
        headers = {**options.get("headers", {}), DISPATCH_HEADER: state.since}
        if (queue := self.only_queue or state.queue) != created.queue:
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

        options |= {"headers": deepcopy(headers), "producer": Interceptor(self._app, publish)}
        # An app's own `send_task` has had its say, and may need a context that we lack here.
        as_celery_does = partial(Celery.send_task, self._app)
        send_task = as_celery_does if are_complete(headers) else self._app.send_task
        with outages("broker"):
            send_task(state.task, args, kwargs, **options)
        self.expect(state, resends)

    def expect(self, state: JobState, resends: int = 0) -> None:
        """Note that the job's message is on its way, for supervisors to notice if it is lost."""
        now = self._cache.now()
        sent = Sent(
            job_id=state.id,
            dispatch=state.since,
            queue=self.only_queue or state.queue,
            at=now,
            resends=resends,
        )
        self.schedule.watch_sent(sent, now + self._lease * 2 ** min(resends, 10))


def remaining(state: JobState) -> float:
    """What is left of the job's wait. A wrong clock can shorten it or restart it, no more."""
    if not (state.wait and state.wait.seconds and state.since_at):
        return 0
    passed = (datetime.now(UTC) - state.since_at).total_seconds()
    return min(state.wait.seconds, max(0, state.wait.seconds - passed))
