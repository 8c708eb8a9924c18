"""Sending the messages of a long backlog a few at a time.

The window counts only messages that no worker has claimed. So it does not limit how many jobs run
at once, and one that is slow, parked or waiting takes up no room.
"""

import json
from collections.abc import Callable

from celery import Celery

from lazaretto.celery_internals.broker import is_empty
from lazaretto.dispatch.results import outages
from lazaretto.model.state import JobState
from lazaretto.storage.cache.backlogs import Backlogs
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.schedule import Due, Schedule
from lazaretto.storage.cache.sent import Sent, SentMessages

WINDOW = 16
# The tag in the schedule of a look at a window, for as long as its lane holds jobs back.
CHECK_WINDOW = "window"
_SOON = 0.05


def queue_is_empty(app: Celery, queue: str) -> bool:
    """Asks the broker, on a connection of its own. Raises `Unavailable` at once in an outage."""
    with outages("broker"), app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        return is_empty(connection, queue)


def lane_of(state: JobState) -> str:
    """The backlog that a job may be part of: its parent's, or that of its task's turns."""
    if state.parent:
        return "" if state.is_shard else state.parent.id
    has_waited_for_turn = state.owner and not state.started
    return _lane_of_turns(state) if has_waited_for_turn else ""


def _last_lane_of(state: JobState) -> str:
    """A job that has waited for its turn looks like any other once it is claimed again."""
    is_claimed_again = state.phase == "running" and state.since > 2 and not state.parent
    return _lane_of_turns(state) if is_claimed_again else lane_of(state)


def _lane_of_turns(state: JobState) -> str:
    return json.dumps([state.task])


class Pacing:
    """Part of a `Dispatcher`. `announce` reads the logs of the given jobs, and announces them."""

    def __init__(
        self,
        app: Celery,
        cache: Cache,
        schedule: Schedule,
        lease_seconds: float,
        announce: Callable[[list[str]], object],
    ) -> None:
        self._app = app
        self._cache = cache
        self._lease = lease_seconds
        self._announce = announce
        self._backlogs = Backlogs(cache, WINDOW)
        self._schedule = schedule
        self._sent = SentMessages(cache, lease_seconds)
        self._index = Index(cache)

    def holds_back(self, state: JobState) -> bool:
        """Whether the message of this queued job is to be sent later."""
        if not (lane := lane_of(state)):
            return False
        # A job that resumes goes before all that have yet to start.
        now = self._cache.now()
        rank = now / 2 if state.started and not state.ending else now
        if held := self._backlogs.hold(lane, state.id, rank):
            self._schedule.add(Due(CHECK_WINDOW, lane, lane), _SOON)
        return held

    def release(self, state: JobState) -> None:
        """For a job that needs no message now."""
        if lane := _last_lane_of(state):
            self._backlogs.remove(lane, state.id)

    def refill(self, state: JobState) -> None:
        """Send as many of the job's lane as there is room for."""
        if lane := _last_lane_of(state):
            self._announce(self._backlogs.admit(lane))

    def check_window(self, lane: str) -> float:
        """Free the room that is taken to no purpose. Returns the seconds until the next look."""
        window = self._backlogs.window(lane)
        # Whoever let these in may have died before it sent them.
        self._announce([*{*window} - {sent.job_id for sent in self._messages(window)}])
        messages = self._messages(window)
        # Busy workers may have prefetched them all, while others have nothing to do.
        empty = {queue for queue in {sent.queue for sent in messages} if self._is_empty(queue)}
        kept = {sent.job_id for sent in messages if sent.refused or sent.queue not in empty}
        if gone := {*window} - kept:
            self._backlogs.remove(lane, *gone)
        self._announce(admitted := self._backlogs.admit(lane))
        return _SOON if admitted else min(1, self._lease / 2)

    def has_unsent(self, lane: str) -> bool:
        if self._backlogs.holds_any(lane):
            return True
        window = self._backlogs.window(lane)
        return len(self._messages(window)) < len(window)

    def _messages(self, job_ids: list[str]) -> list[Sent]:
        """Those that have been sent for these jobs, and not claimed."""
        jobs = self._index.summaries(job_ids) if job_ids else ()
        found = ((job, self._sent.get(job.id)) for job in jobs if job.phase == "queued")
        return [sent for job, sent in found if sent and sent.dispatch == job.since]

    def _is_empty(self, queue: str | None) -> bool:
        return queue_is_empty(self._app, queue or self._app.conf.task_default_queue)
