"""Pausing, resuming, moving or cancelling one job, with its shards and children."""

from contextlib import suppress
from typing import Any

from lazaretto.errors import Refused
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.actions import Operator, Options
from lazaretto.quarantine.releasing import released_meanwhile
from lazaretto.storage.backends.base import overlapped

STATES_THAT_ALLOW = {
    "pause": ("queued", "running", "waiting"),
    "resume": ("paused",),
    "cancel": ("queued", "running", "waiting", "paused", "quarantined"),
}


class Steerer:
    """Takes one action on the jobs of a `Plan`, one after another."""

    def __init__(self, operator: Operator, verb: ev.Verb, options: Options, *, waits: bool) -> None:
        """With `waits`, the worker of a running job gets a few seconds to carry the action out."""
        if (options.budget or options.pilot) and verb != "resume":
            raise Refused(f"A {'budget' if options.budget else 'pilot'} is only for resume.")
        self._operator = operator
        self._catalog = operator.catalog
        self._verb = verb
        self._options = options
        self._waits = waits
        # The jobs that the action has reached. A selection may have a child beside its parent.
        self._reached: set[str] = set()

    def steer(
        self, job_id: str, entry: QuarantineEntry | None, delay: float, dry_run: bool
    ) -> dict[str, Any]:
        """Act on a job, and return the fields of its result. It may have been chosen by `entry`."""
        job = self._catalog.view(entry.log_id if entry else job_id).state
        if entry and (why_not := released_meanwhile(job, entry)):
            raise Refused(why_not)
        warning = _what_a_cancel_ends(job) if self._verb == "cancel" else ""
        if job.is_shard and (entry or self._verb == "cancel"):
            job = self._catalog.view(job.public_id).state
        if job.id not in self._reached or (self._verb == "cancel" and not job.ending):
            seen = self._options.state
            if seen and (now := self._catalog.summary(job).state) != seen:
                raise Refused(f"Job {job_id} was {seen}, and is now {now}.")
            options = self._options
            job = self._take(job, options.budget, options.queue, delay, dry_run, is_named=True)
        # One that waits for its shards is as they are.
        state = self._catalog.summary(job).state if job.name == "waiting" else job.name
        return {"job_id": job.task_id or job.id, "state": state, "delay": delay, "warning": warning}

    def _take(
        self,
        job: JobState,
        budget: float | None,
        queue: str | None,
        delay: float,
        dry_run: bool,
        *,
        is_named: bool = False,
    ) -> JobState:
        """Act on a job and all below it. Raises `Refused` if none of them allows it."""
        action = self._operator.new_action(
            self._verb, self._options.reason, wait=self._wait(job, delay), queue=queue
        )
        children = []
        if self._verb == "cancel":  # Whoever sees to its ending cancels its children.
            self._reached.update(job.open_children)
        else:
            children = self._reach_children(job, budget, queue, dry_run)
        if children and budget:
            # What its children have spent is not in its own log yet.
            budget += sum(child.usd for child in children)
            action = action.model_copy(update={"wait": job.wait or action.wait})
        action = action.model_copy(
            update={"budget": budget, "more_units": None if children else self._options.pilot}
        )
        if not (children and rules.objection(job, action)):
            wait = self._waits and is_named
            job = self._operator.take(job, action, dry_run=dry_run, wait=wait, paced=not is_named)
        self._reached.add(job.id)
        return job

    def _reach_children(
        self, parent: JobState, budget: float | None, queue: str | None, dry_run: bool
    ) -> list[JobState]:
        """Act on the shards and children that allow it. Returns them all, or none if none did."""
        ids = parent.open_children
        # Asked first: by the time that a child's log is read, its request may be gone.
        is_resumed = ids and (self._verb, parent.phase) == ("resume", "paused")
        pausing = self._operator.pausing_among(ids) if is_resumed else set()
        children = [log.state for log in self._catalog.views(ids)]
        paused = sum(child.phase == "paused" or child.id in pausing for child in children)
        share = budget and budget / max(1, paused)

        def reach(child: JobState) -> bool:
            # A child has a queue of its own, unless it is an operator who has put it there.
            moves = child.is_shard or (child.phase == "queued" and child.last_action)
            to = queue if moves else None
            if child.id not in pausing:
                with suppress(Refused):
                    return bool(self._take(child, share, to, 0, dry_run))
                return False
            if not dry_run:
                action = self._operator.new_action(
                    "resume", self._options.reason, budget=share, queue=to
                )
                self._operator.take_after_others(child, action)
            return True

        unended = [child for child in children if not child.ending]
        # Nobody has seen the forecast before all shards are through the pilot.
        piloted = next((child for child in unended if child.finished_pilot), None)
        if piloted and any(rules.is_still_in_pilot(child, piloted) for child in unended):
            unended = [child for child in unended if not child.finished_pilot]
        return children if any([*overlapped(self._catalog.store, reach, unended)]) else []

    def _wait(self, job: JobState, delay: float) -> ev.Wait | None:
        """Return what the job is to wait for afterwards. A pause must not start it early."""
        if not (job.wait and job.wait.seconds) or self._verb == "cancel":
            return self._options.delayed(delay)
        left = rules.seconds_left(job, self._operator.channel.now())
        rest = job.wait.model_copy(update={"seconds": max(delay, left, 0.001)})
        return rest if rest.review or left or delay else None


def _what_a_cancel_ends(job: JobState) -> str:
    if not job.parent:
        return ""
    if job.is_shard:
        return f"{job.id} is one shard of job {job.parent.id}, so this cancels that whole job."
    return f"Job {job.id} is a child of job {job.parent.id}, whose unit then fails."
