"""Finding the unfinished jobs that do not advance and have no reason to wait."""

import time
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple

from lazaretto import shared_clock
from lazaretto.dispatch.backlogs import backlog_of, queue_is_empty
from lazaretto.dispatch.channel import RedisChannel
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.shown import masked_record, shown_job
from lazaretto.formatting.records import describe
from lazaretto.formatting.text import duration
from lazaretto.model.state import JobState
from lazaretto.operations.reports.waiting import next_attempt
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions

# Within so many leases, supervisors have moved any job that they are going to move.
_LEASES = 3
# A running job is too quiet after so many times its usual gap between records.
_GAPS = 10
# Between two looks, since a job that has waited long may be on its way just now.
_SECOND_LOOK_SECONDS = 1.0


class Stall(NamedTuple):
    """One such job. It is not certain if a slow unit or plain tasks could be why."""

    log: Log
    why: str
    is_certain: bool = True

    def sentence(self, definitions: Definitions) -> str:
        state = self.log.state
        *_, last = self.log.reader.flat_records(state.seq - 1, last=state.seq)
        shown = shown_job(self.log, definitions.get(state.task))
        told = describe(masked_record(last, shown, definitions.get)).rstrip(".")[:300]
        ago = duration(_seconds_since(state.updated_at))
        return (
            f"Job {state.id} is {state.phase}. {self.why} "
            f"Its last record, {ago} ago, is `{last['kind']}`: {told}."
        )


def find_stalls(dispatcher: Dispatcher, live: list[Log]) -> list[Stall]:
    """Return those among these logs of unfinished jobs, the certain ones first."""
    if not (suspects := [stall.log for stall in filter(None, map(_Look(dispatcher).at, live))]):
        return []
    time.sleep(_SECOND_LOOK_SECONDS)
    unmoved = [log for log in suspects if not log.reader.fetch(log.state.seq + 1)]
    stalls = filter(None, map(_Look(dispatcher).at, unmoved))
    return sorted(stalls, key=lambda stall: not stall.is_certain)


def _seconds_since(moment: datetime | None) -> float:
    return max(0, (shared_clock.now() - moment).total_seconds()) if moment else 0


class _Look:
    """What the workers, Redis and the broker say at one moment."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._patience = _LEASES * dispatcher.lease_seconds
        dispatcher.cache.now()  # which sets the shared clock
        self._fleet = dispatcher.statuses.fleet()
        self._held = dispatcher.leases.held_jobs()
        self._is_empty = cache(partial(queue_is_empty, dispatcher.app))
        limits = RedisChannel(dispatcher).limits_in_use()
        self._in_line = {
            user.log
            for limit, now in limits
            for user in limit.users.values()
            if user.in_line_until > now
        }

    def at(self, log: Log) -> Stall | None:
        job = log.state
        fleet = self._fleet
        if job.phase == "finished" or job.task_id:
            return None
        queue = job.queue if job.phase == "queued" else None
        if why := fleet.overdue(job.id) or fleet.obstacle(job.task, queue):
            return Stall(log, why)
        if (quiet := _seconds_since(job.updated_at)) < self._patience:
            return None
        if why := self._left_behind(job):
            return Stall(log, why)
        has_reason = job.phase != "running" or job.id in self._in_line or next_attempt(job)[0]
        if not has_reason and quiet > _GAPS * self._usual_gap(job):
            return Stall(log, "It has been quiet for much longer than usual.", is_certain=False)
        if job.phase == "queued" and not self._held and quiet > _GAPS * self._patience:
            return Stall(log, "No worker takes it, and none has another job.", is_certain=False)
        return None

    def _usual_gap(self, job: JobState) -> float:
        records = job.seq - job.since
        seconds = _seconds_since(job.since_at) - _seconds_since(job.updated_at)
        return seconds / records if records else self._patience

    def _left_behind(self, job: JobState) -> str:
        """Say why nothing is going to move the job, or tell a person of it."""
        dispatcher = self._dispatcher
        if job.phase == "running":
            return "" if job.id in self._held else "No worker that can go on has it."
        if job.phase == "waiting":
            is_late = job.waits_until and _seconds_since(job.waits_until) > self._patience
            is_over = is_late or dispatcher.catalog.end_of_wait(job)
            return "Its wait is over, and nothing has woken it." if is_over else ""
        if job.phase != "queued":
            listed = dispatcher.index.get(job.id)
            return "" if listed and listed.since == job.since else "Redis's lists do not say so."
        if not self._fleet.has_workers:
            return "No worker is running."
        is_held_back = backlog_of(job) and not dispatcher.sent.get(job.id)
        queue = job.queue or dispatcher.app.conf.task_default_queue
        if job.id in self._held or is_held_back or not self._is_empty(queue):
            return ""
        return f"Its message is neither in the queue {queue} nor with a worker."
