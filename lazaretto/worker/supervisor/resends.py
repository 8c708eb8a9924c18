"""Sees to queued jobs whose message has gone astray.

A message is sent again on evidence that it is lost, and slowly without. A job that was sent by name
is stored, if the worker that received it could not do so.
"""

import logging
from contextlib import suppress
from functools import cache

from lazaretto.dispatch.backlogs import queue_is_empty
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import LazarettoError, NewerFormat, Unavailable
from lazaretto.model import rules
from lazaretto.model.events import Created
from lazaretto.storage.cache.client import LONGEST_REST
from lazaretto.storage.cache.messages import UNSTORED, SentMessage, UnstoredJobs
from lazaretto.tasks.definition import Definitions

logger = logging.getLogger("lazaretto")

# With no evidence, the first extra copy is sent after this many leases, and the wait doubles.
_FALLBACK_LEASES = 60


class Resends:
    """The part of a supervisor that looks for the messages of queued jobs."""

    def __init__(self, dispatcher: Dispatcher, name: str) -> None:
        self._dispatcher = dispatcher
        self._sent = dispatcher.sent
        self._lease = dispatcher.lease_seconds
        self._definitions = Definitions(dispatcher.app)
        self._name = name

    def check(self) -> None:
        """Send lost messages again. No log is read for a job whose message is just waiting."""
        if not (batch := self._sent.take(500)):
            return
        now = self._dispatcher.cache.now()
        empty = cache(self._is_empty)
        for sent in batch:  # Queues before leases: a message moves from the one to the other.
            empty(sent.queue)
        held = self._dispatcher.leases.held_jobs()
        fleet = cache(self._dispatcher.statuses.fleet)
        for sent in batch:
            summary = self._dispatcher.index.get(sent.job_id)
            age = now - sent.at
            lost = empty(sent.queue) and sent.job_id not in held
            overdue = age > self._lease * _FALLBACK_LEASES * 2 ** min(sent.resends, 10)
            if summary and summary.phase != "queued":
                self._sent.forget(sent.job_id)
            elif sent.refused and summary and fleet().obstacle(summary.task, sent.queue):
                self._sent.watch(sent, now + self._lease / 5)
            elif (
                sent.refused
                or lost
                or (overdue and self._dispatcher.cache.try_lock("resend", self._lease / 5))
            ):
                self._resend(sent)
            else:
                self._sent.watch(sent, now + max(self._lease, age / 4))

    def _resend(self, sent: SentMessage) -> None:
        with self._dispatcher.schedule.guard(sent.job_id), suppress(NewerFormat):
            log = self._definitions.load_log(
                self._dispatcher.catalog.store, sent.job_id, self._name
            )
            if rules.claimable(log.state, sent.dispatch):
                self._dispatcher.send(log, resends=sent.resends + 1)
            else:
                self._sent.forget(sent.job_id)
                self._dispatcher.sync(log)

    def _is_empty(self, queue: str | None) -> bool:
        return queue is not None and queue_is_empty(self._dispatcher.app, queue)


def adopt(dispatcher: Dispatcher, created: Created, by: str) -> None:
    """Store a job that was sent by name, some time after a worker has received it.

    This needs only the store: a supervisor finds the reminder, and sends the message again.
    """
    definition = Definitions(dispatcher.app).get(created.task)
    try:
        log = dispatcher.catalog.create(created, by, definition.version if definition else None)
    except Unavailable:
        raise
    except LazarettoError as error:
        logger.warning("Job %s was sent by name, and cannot be stored. %s", created.id, error)
        return
    if log.state.seq == 1:
        dispatcher.catalog.inbox.leave(created.id)


def adopt_for_others(dispatcher: Dispatcher, by: str) -> None:
    """Store the jobs and failed tasks of workers that have lost the store, or are gone."""
    if dispatcher.cache.try_lock(UNSTORED, 3 * LONGEST_REST):
        jobs = UnstoredJobs(dispatcher.cache)
        for created in jobs.all():
            if created.message:
                dispatcher.adopt_task(created, by)
            else:
                adopt(dispatcher, created, by)
            jobs.remove(created.id)
