"""Waking the jobs that wait for other jobs, and cancelling the children that nobody waits for.

Shards, delegated children and exclusive jobs follow one rule. A wait is first entered in a set in
Redis, and the logs of the awaited jobs are read after that. An ending is first in its log, and the
sets are told after that. So one of the two always finds the other, and has a supervisor look at the
waiting job. Both are safe to repeat, and are repeated after a death or a loss of Redis.

No call reads more than one batch of children. Supervisors read the rest.
"""

import uuid
from collections.abc import Callable

from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.job_sets import BATCH, JobSet
from lazaretto.storage.cache.schedule import Due, Schedule
from lazaretto.storage.catalog import Catalog, cancel_by_parent
from lazaretto.storage.log.writer import Log

# The tag in the schedule of a parent that has children still to be read or cancelled.
NEXT_CHILDREN = "children"
# The label of children that are to be cancelled. It is kept, so that this is done only once.
_UNWANTED = "unwanted"
_UNWANTED_SECONDS = 7 * 86400


class Waits:
    """Keeps Redis's record of which job waits for which in line with the logs."""

    def __init__(
        self,
        catalog: Catalog,
        cache: Cache,
        schedule: Schedule,
        announce: Callable[[list[str]], list[str]],
    ) -> None:
        """`announce` reads and announces jobs by their ids, and returns those that have no log."""
        self._catalog = catalog
        self._cache = cache
        self._schedule = schedule
        self._announce = announce

    def update(self, job: JobState) -> None:
        """Enter the job's wait, or tell those that wait for it of its ending."""
        if job.phase == "waiting" and job.wait:
            self._enter(job, job.wait)
        # One that is parked or paused may have been woken, with others behind it, and never run.
        if job.ending or job.phase in ("quarantined", "paused"):
            self._wake_next(job.id)
        if job.ending and job.parent:
            self._tell_parent(job.parent.id, job)
        if job.ending and any(stage.spawned for stage in job.stages.values()):
            self._cancel_children(job)

    def end_of_wait(self, job: JobState) -> ev.Woken | None:
        """Return the record that wakes a waiting job, if what it waits for has come about.

        Redis answers for delegated children, which may be thousands. It is trusted with nothing,
        since the run that is woken reads their logs.
        """
        stage = job.wait.children if job.wait else None
        if stage is None or job.stages[stage].sharded:
            return self._catalog.end_of_wait(job)
        front = self._children(job.id).front()
        return ev.Woken() if front.is_empty and front.label == _label(job) else None

    def is_cancelling(self, job: JobState) -> bool:
        """Return whether the job has ended, and has children that supervisors are to cancel.

        Its `live` marker stays meanwhile, so that a rebuild finds the work that is left.
        """
        if not job.ending or len(job.open_children) <= BATCH:
            return False
        front = self._children(job.id).front()
        return front.label != _UNWANTED or not front.is_empty

    def go_on(self, due: Due) -> None:
        """Read or cancel a parent's next children, for a supervisor that has taken `due`."""
        self._next_children(due.job_id)
        children = self._children(due.job_id)
        self._schedule.repeat_while(lambda: bool(children.front().pending), due, 0)

    def _enter(self, job: JobState, wait: ev.Wait) -> None:
        if wait.children is not None:
            self._go_through(job, job.stages[wait.children].children)
        elif wait.job is not None:
            self._stand_behind(wait.job, job)
        if not self.end_of_wait(job):
            return
        if wait.job is None:
            self._look_at(job.id)
        else:
            self._wake_next(wait.job)

    def _tell_parent(self, parent_id: str, child: JobState) -> None:
        """Note a child's ending, and have its parent looked at if that may end the wait."""
        children = self._children(parent_id)
        children.remove(child.id)
        front = children.front()
        has_gone_wrong = child.is_shard and child.name != "succeeded"
        if front.label not in ("", _UNWANTED) and (front.is_empty or has_gone_wrong):
            self._look_at(parent_id)

    def _stand_behind(self, holder: str, job: JobState) -> None:
        """Put an exclusive job behind the one that it waits for, with all that stand behind it."""
        assert job.created_at
        self._behind(holder).add(job.id, job.created_at.timestamp())
        if self._behind(job.id).members(1):
            with self._schedule.guard(holder):
                # If it was one of them, nothing else is going to wake it.
                if self._behind(job.id).move_to(self._behind(holder)):
                    self._look_at(holder)

    def _wake_next(self, job_id: str) -> None:
        """Wake the oldest job behind this one. The others then stand behind the one that is woken.

        Whatever becomes of that one, `update` moves them on.
        """
        for first in self._behind(job_id).members(1):
            with self._schedule.guard(first):
                self._behind(job_id).move_to(self._behind(first))
                self._look_at(first)

    def _cancel_children(self, parent: JobState) -> None:
        if len(children := parent.open_children) <= BATCH:
            self._children(parent.id).expire(0)
            self._ask_to_cancel(parent.id, children, backlog="")
        elif self.is_cancelling(parent):
            self._go_through(parent, children)
        else:
            self._children(parent.id).expire(_UNWANTED_SECONDS)

    def _go_through(self, parent: JobState, job_ids: list[str]) -> None:
        """Have each of these children read once, or cancelled if the parent has ended."""
        children = self._children(parent.id)
        front = children.front()
        if front.label != (label := _label(parent)):
            children.fill(label, job_ids)
        elif not front.pending:
            if front.is_empty or not all(map(self._catalog.has_ended, front.ticked)):
                return
            # Their endings have not reached Redis, or the store has lost their logs.
            children.fill(label, children.members())
        self._next_children(parent.id)
        if children.front().pending:
            self._schedule.add(Due(NEXT_CHILDREN, parent.id, backlog=parent.id), 0)

    def _next_children(self, parent_id: str) -> None:
        children = self._children(parent_id)
        label, _, batch = children.front()
        if label == _UNWANTED:
            self._ask_to_cancel(parent_id, batch, backlog=parent_id)
            children.remove(*batch)
        else:
            # The parent's next run creates those that have no log.
            children.remove(*self._announce(batch))
            children.tick(label, batch)
        if label and children.front().is_empty:
            self._look_at(parent_id)

    def _ask_to_cancel(self, parent_id: str, job_ids: list[str], backlog: str) -> None:
        for child in self._catalog.cancel_children(parent_id, job_ids):
            self._schedule.add(Due("request", child, backlog), 0)

    def _look_at(self, job_id: str) -> None:
        # A tag of its own, or it could be taken for one that a supervisor is just seeing to.
        self._schedule.add(Due(f"awaited-{uuid.uuid4().hex[:12]}", job_id), 0)

    def _children(self, parent_id: str) -> JobSet:
        return JobSet(self._cache, "children", parent_id)

    def _behind(self, job_id: str) -> JobSet:
        return JobSet(self._cache, "behind", job_id)


def _label(parent: JobState) -> str:
    """Return what the parent's set of children is for. Each run that waits has it filled anew."""
    return _UNWANTED if parent.ending else f"run {parent.owner and parent.owner.run}"


def cancel_descendants(catalog: Catalog, job: JobState) -> None:
    """Cancel the shards and children of a job that has ended, and theirs, without Redis.

    That is recorded for those which are at rest, and asked of those that run. Each is left an item
    in the inbox, so that a supervisor tells Redis and Celery later. It is safe to repeat.
    """
    action = cancel_by_parent(job.id)

    def cancel(child: Log) -> JobState:
        return _cancel(catalog, child.state, action)

    children = catalog.views(job.open_children if job.ending else [])
    for child in [*overlapped(catalog.store, cancel, children)]:
        cancel_descendants(catalog, child)


def _cancel(catalog: Catalog, child: JobState, action: ev.Action) -> JobState:
    if child.phase != "running" and not child.ending:
        catalog.inbox.leave(child.id)
        log = Log(catalog.store, child.id, action.who).load()
        log.update(lambda state: None if state.phase == "running" or state.ending else action)
        child = log.state
        catalog.update_markers(child)
    if not child.ending and action not in (e.request for e in catalog.inbox.requests(child.id)):
        catalog.inbox.leave(child.id, action)
    return child
