"""Sending the messages of a long backlog a few at a time, so that they do not fill the broker.

Only messages that no worker has claimed are counted. So this does not limit how many jobs run at
once, and one that is slow, parked or waiting takes up no room.
"""

from collections.abc import Callable

from celery import Celery

from lazaretto.celery_internals.broker import is_empty
from lazaretto.dispatch.results import outages
from lazaretto.model.state import JobState
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.job_sets import JobSet
from lazaretto.storage.cache.messages import SentMessage, SentMessages
from lazaretto.storage.cache.schedule import Due, Schedule

# The tag in the schedule of a backlog that has jobs whose messages are still to be sent.
NEXT_MESSAGES = "messages"
_SOON = 0.05


def queue_is_empty(app: Celery, queue: str) -> bool:
    """Ask the broker, on a connection of its own. Raises `Unavailable` at once in an outage."""
    with outages("broker"), app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        return is_empty(connection, queue)


def backlog_of(job: JobState) -> str:
    """Return the name of the backlog that a job is part of, or "" if there is none.

    A parent's shards and children are one. So are a task's exclusive jobs that have had to wait.
    """
    if job.parent:
        return job.parent.id
    # Once such a job is claimed again it looks like any other that is, and has yet to make room.
    is_claimed_again = job.phase == "running" and job.since > 2
    return f"task {job.task}" if is_claimed_again or (job.owner and not job.started) else ""


class Backlogs:
    """Lets one batch of each backlog's queued jobs have messages, and holds the others back."""

    def __init__(
        self,
        app: Celery,
        cache: Cache,
        schedule: Schedule,
        lease_seconds: float,
        announce: Callable[[list[str]], object],
    ) -> None:
        """`announce` reads and announces jobs by their ids, which sends their messages."""
        self._app = app
        self._cache = cache
        self._lease = lease_seconds
        self._announce = announce
        self._schedule = schedule
        self._sent = SentMessages(cache, lease_seconds)
        self._index = Index(cache)

    def holds_back(self, job: JobState) -> bool:
        """Add a queued job to its backlog, and return whether its message is to be sent later."""
        if not (backlog := backlog_of(job)):
            return False
        # A job that resumes goes before all that have yet to start.
        now = self._cache.now()
        rank = now / 2 if job.started and not job.ending else now
        if is_held := not self._queued(backlog).add_or_tick(job.id, rank):
            self._schedule.add(Due(NEXT_MESSAGES, backlog, backlog), _SOON)
        return is_held

    def remove(self, job: JobState) -> None:
        """Take a job that is no longer queued out of its backlog."""
        if backlog := backlog_of(job):
            self._queued(backlog).remove(job.id)

    def send_more(self, job: JobState) -> None:
        """Send as many messages of the job's backlog as there is room for."""
        if backlog := backlog_of(job):
            self._announce(self._queued(backlog).top_up())

    def go_on(self, due: Due) -> None:
        """Free the room that is taken to no purpose, for a supervisor that has taken `due`."""
        queued = self._queued(due.backlog)
        ticked = queued.front().ticked
        # Whoever ticked these may have died before it sent them.
        self._announce([*{*ticked} - {sent.job_id for sent in self._messages(ticked)}])
        messages = self._messages(ticked)
        # Busy workers may have prefetched them all, while others have nothing to do.
        empty = {queue for queue in {sent.queue for sent in messages} if self._is_empty(queue)}
        kept = {sent.job_id for sent in messages if sent.refused or sent.queue not in empty}
        queued.remove(*{*ticked} - kept)
        self._announce(more := queued.top_up())
        seconds = _SOON if more else min(1, self._lease / 2)
        self._schedule.repeat_while(lambda: self._has_unsent(queued), due, seconds)

    def _has_unsent(self, queued: JobSet) -> bool:
        _, ticked, pending = queued.front()
        return bool(pending) or len(self._messages(ticked)) < len(ticked)

    def _messages(self, job_ids: list[str]) -> list[SentMessage]:
        """Return the messages that have been sent for these jobs, and not claimed."""
        jobs = self._index.summaries(job_ids) if job_ids else ()
        found = ((job, self._sent.get(job.id)) for job in jobs if job.phase == "queued")
        return [sent for job, sent in found if sent and sent.dispatch == job.since]

    def _is_empty(self, queue: str | None) -> bool:
        return queue_is_empty(self._app, queue or self._app.conf.task_default_queue)

    def _queued(self, backlog: str) -> JobSet:
        return JobSet(self._cache, "queued", backlog)
