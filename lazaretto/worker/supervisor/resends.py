"""Sending a queued job's message again: on evidence that it is lost, and slowly without."""

from contextlib import suppress
from functools import cache

from lazaretto.dispatch.results import outages
from lazaretto.errors import NewerFormat
from lazaretto.model import rules
from lazaretto.storage.cache.schedule import Sent
from lazaretto.tasks.services import Services

# With no evidence, the first extra copy is sent after this many leases, and the wait doubles.
_FALLBACK_LEASES = 60


class Resends:
    def __init__(self, services: Services, name: str) -> None:
        self._services, self._name = services, name
        self._dispatcher, self._schedule = services.dispatcher, services.dispatcher.schedule
        self._lease = services.settings.lease_seconds

    def check(self) -> None:
        """Reads no log for a job that is merely waiting its turn in a backlog."""
        if not (batch := self._schedule.take_sent(500)):
            return
        now, empty = self._services.cache.now(), cache(self._is_empty)
        for sent in batch:  # Queues before leases: a message moves from the one to the other.
            empty(sent.queue)
        held = {job for lease in self._services.leases.census()[0] for job in lease.held}
        for sent in batch:
            summary, age = self._dispatcher.index.get(sent.job_id), now - sent.at
            lost = empty(sent.queue) and sent.job_id not in held
            overdue = age > self._lease * _FALLBACK_LEASES * 2**sent.resends
            if summary and summary.phase != "queued":
                self._schedule.forget_sent(sent.job_id)
            elif lost or (overdue and self._services.cache.turn("resend", self._lease / 5)):
                self._resend(sent)
            else:
                self._schedule.watch_sent(sent, now + max(self._lease, age / 4))

    def _resend(self, sent: Sent) -> None:
        with self._schedule.guard(sent.job_id), suppress(NewerFormat):
            log = self._services.log(sent.job_id, self._name)
            if rules.claimable(log.state, sent.dispatch):
                self._dispatcher.send(log, resends=sent.resends + 1)
            else:
                self._schedule.forget_sent(sent.job_id)
                if log.state.seq:
                    self._dispatcher.sync(log)

    def _is_empty(self, queue: str | None) -> bool:
        assert self._services.app
        if queue is None:
            return False
        with outages("broker"), self._services.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            try:
                found = connection.default_channel.queue_declare(queue, passive=True)
            except connection.channel_errors as error:
                # On Redis an empty queue does not exist.
                return "NOT_FOUND" in str(error)
            return not found.message_count
