"""Looking at any job, and pausing, resuming or cancelling it."""

import builtins
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from lazaretto.errors import Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState, State
from lazaretto.model.summary import Summary
from lazaretto.operations import forks, sending
from lazaretto.operations.audit import AuditReport, audit
from lazaretto.operations.children import Children
from lazaretto.operations.job_report import JobView, row
from lazaretto.operations.redo_preview import RedoPreview
from lazaretto.operations.redos import PlannedRedo
from lazaretto.operations.reports import JobReport, JobRow
from lazaretto.operations.stage_outputs import StageOutputs
from lazaretto.operations.stored_values import result_of
from lazaretto.quarantine.actions import IN_TURN, OperatorCalls, in_turn
from lazaretto.quarantine.patched import with_changes
from lazaretto.quarantine.reports import Released

_STEERABLE = {
    "pause": ("queued", "running", "waiting"),
    "resume": ("paused",),
    "cancel": ("queued", "running", "waiting", "paused", "quarantined"),
}
_NO_DATE = datetime.min.replace(tzinfo=UTC)


class Jobs(OperatorCalls):
    """`lz.jobs`: every job in the store. The CLI and Flower call this class too.

    These parameters mean the same in every method:
        job_id: the job's id, or a prefix that only it has.
        state: take only the jobs in this state, such as "running".
        reason: is kept in the job's log.
        dry_run: check the action, and change nothing.
    """

    def list(self, state: State | None = None) -> list[JobRow]:
        """Oldest first. Reads the log of every job that may be in `state`."""
        ids = self._catalog.ids("live" if state in _STEERABLE["cancel"] else "jobs")
        logs = (log for log in self._catalog.views(ids) if not log.state.is_shard)
        seen = ((self._catalog.summary(log.state), log) for log in logs)
        found = (row(job, result_of(log)) for job, log in seen if state in (None, job.state))
        return sorted(found, key=lambda each: each.created_at or _NO_DATE)

    def recent(self, state: State | None = None) -> builtins.list[JobRow]:
        """Newest first: every unfinished job and the last that ended, without their results."""
        if index := self._channel.whole_index():
            found = [row(job) for job in chain(index.live(), index.recent()) if not job.is_shard]
            found.sort(key=lambda each: each.created_at or _NO_DATE)
        else:
            found = self.list(state)
        return [each for each in reversed(found) if state in (None, each.state)]

    def show(self, job_id: str, *, at: int | None = None) -> JobReport:
        """One job: its arguments, state, stages and result.

        Args:
            at: a record's number, for the job as it was after that record.
        """
        return self._view(job_id, at).report

    def _view(self, job_id: str, at: int | None = None) -> JobView:
        return JobView(self._catalog, self._channel, self._definitions, job_id, at)

    def _with_news(self, state: JobState) -> Summary:
        return Children(self._catalog, self._channel).summary(state)

    def fork(
        self,
        job_id: str,
        stage: str,
        *,
        unit: int = 1,
        output: Any = forks.UNCHANGED,
        reason: str = "",
        dry_run: bool = False,
    ) -> str:
        """Start a new job that has all outputs before one unit, and return its id.

        The fork is durable once this returns, and the original is not changed.

        Args:
            stage: the stage of that unit.
            unit: its number.
            output: JSON data to take the place of that unit's output. Without it, the unit runs
                again.
        """
        log = self._catalog.view(job_id)
        why = storable(reason)
        return forks.fork(
            log,
            stage,
            unit,
            output,
            self._actions,
            self._definitions,
            who=self._who,
            why=why,
            dry_run=dry_run,
        )

    def redo(
        self,
        job_id: str,
        stage: str | None = None,
        *,
        keys: Sequence[str] = (),
        reason: str = "",
        dry_run: bool = False,
    ) -> str:
        """Start a new job that runs only some units of an ended one again, and return its id.

        By default those are the units that were skipped or never finished. What depends on them
        runs too, and all else is copied. A dry run returns "".

        Args:
            stage: all of this stage is to run again, or else its units in `keys`.
            keys: those of the units that are to run again.
        """
        planned = self._plan_redo(job_id, stage, keys)
        return "" if dry_run else self._start_redo(planned, reason)

    def preview_redo(
        self, job_id: str, stage: str | None = None, *, keys: Sequence[str] = ()
    ) -> RedoPreview:
        """How many units a redo would run, what they cost last time, and what would follow.

        Args:
            stage: as for `redo`.
            keys: as for `redo`.
        """
        return self._plan_redo(job_id, stage, keys).preview()

    def _plan_redo(self, job_id: str, stage: str | None, keys: Sequence[str]) -> PlannedRedo:
        return PlannedRedo(self._catalog.view(job_id), stage, keys)

    def _start_redo(self, planned: PlannedRedo, reason: str) -> str:
        return planned.start(self._actions, self._definitions, who=self._who, why=storable(reason))

    def audit(self, job_id: str) -> AuditReport:
        """What the job, its children and its forks decided, and whether their logs are intact."""
        return audit(self._catalog, job_id)

    def log(self, job_id: str, *, after: int = 0, skim: bool = False) -> Iterator[dict[str, Any]]:
        """Every record as it is stored. One that cannot be read has the kind `unreadable`.

        That of a patch also has its `changes`.

        Args:
            after: the number of the last record to leave out.
            skim: neither read nor return most of each run of plain checkpoints.
        """
        log = self._catalog.view(job_id)
        yield from with_changes(log, self._definitions, log.reader.flat_records(after, skim=skim))

    def outputs(self, job_id: str, stage: str) -> Iterator[dict[str, Any]]:
        """`{unit, key, output}` for each unit done so far, with the output as JSON data.

        Args:
            stage: the name of the stage whose units are wanted.
        """
        return StageOutputs(self._catalog.view(job_id), stage).all()

    def pause(self, job_id: str, *, reason: str = "", dry_run: bool = False) -> JobRow:
        """A running job first finishes its unit, so it may still be running when this returns."""
        return self._act(job_id, "pause", reason, dry_run)

    def resume(
        self, job_id: str, *, budget: float | None = None, reason: str = "", dry_run: bool = False
    ) -> JobRow:
        """Let a paused job go on, at its next unit.

        Args:
            budget: the dollars that it may spend from here on. By default, a job that has spent
                its budget may spend as much again.
        """
        return self._act(job_id, "resume", reason, dry_run, budget=budget)

    def send(
        self, job_id: str, name: str, value: Any, *, reason: str = "", dry_run: bool = False
    ) -> JobRow:
        """Give a job the value for a `wait_for`, which it need not have reached.

        The value is durable once this returns. The same one may be sent again. Another is refused,
        and so is one that comes after the wait's timeout.

        Args:
            name: that of the `wait_for`.
            value: JSON data, or a model.
        """
        log = self._catalog.view(job_id)
        why = storable(reason)
        sending.send(log, name, value, self._actions, who=self._who, why=why, dry_run=dry_run)
        return row(self._catalog.summary(log.view().state))

    def cancel(self, job_id: str, *, reason: str = "", dry_run: bool = False) -> JobRow:
        """A running unit is killed within seconds. Errbacks fire once; outputs stay readable."""
        return self._act(job_id, "cancel", reason, dry_run)

    def select(
        self, action: ev.Verb, *, task: str | None = None, state: State | None = None
    ) -> builtins.list[str]:
        """The ids of the jobs that an action is meant for, oldest first.

        Args:
            action: "pause", "resume" or "cancel".
            task: take only the jobs of the task with this name.
        """
        found = (job for job in reversed(self.recent(state)) if job.state in _STEERABLE[action])
        return [job.id for job in found if task in (None, job.task)]

    def steer(
        self,
        action: ev.Verb,
        job_ids: Sequence[str],
        *,
        state: State | None = None,
        budget: float | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> builtins.list[Released]:
        """Pause, resume or cancel several jobs. Resumed ones go back to work in turn.

        Args:
            action: "pause", "resume" or "cancel".
            job_ids: as from `select`.
            state: a job that is no longer in this state is refused.
            budget: as for `resume`, for each job.
        """

        def one(job_id: str, delay: float) -> Released:
            delay = delay if action == "resume" else 0
            given: dict[str, Any] = {"wait": False, "seen": state, "budget": budget}
            after = self._act(job_id, action, reason, dry_run, delay, **given).state
            return Released(job_id=job_id, action=action, dry_run=dry_run, state=after, delay=delay)

        def refused(job_id: str, why: str) -> Released:
            return Released(job_id=job_id, action=action, dry_run=dry_run, refused=why)

        return in_turn(job_ids, one, refused)

    def _act(
        self,
        job_id: str,
        verb: ev.Verb,
        reason: str,
        dry_run: bool,
        delay: float = 0,
        *,
        wait: bool = True,
        seen: State | None = None,
        budget: float | None = None,
    ) -> JobRow:
        if budget is not None and not (verb == "resume" and 0 < budget < math.inf):
            raise Refused(f"A budget is given to resume, in dollars above 0, not {budget!r}.")
        state = self._catalog.view(job_id).state
        if seen and (now := self._catalog.summary(state).state) != seen:
            raise Refused(f"Job {job_id} was {seen}, and is now {now}.")
        # A pause must not start a job before its time.
        rest = ev.Wait(why=IN_TURN, seconds=delay) if delay else None
        if state.wait and state.wait.seconds and verb != "cancel":
            left = rules.seconds_left(state, self._channel.now())
            rest = state.wait.model_copy(update={"seconds": max(delay, left, 0.001)})
            rest = rest if rest.review or left or delay else None
        action = ev.Action(
            action=verb, who=self._who, why=storable(reason), wait=rest, budget=budget
        )
        # Asked first: by the time that a shard's log is read, its request may be gone.
        shards = state.open_shards if (verb, state.phase) == ("resume", "paused") else []
        pausing = {*filter(self._actions.is_pausing, shards)}
        logs = self._catalog.views(state.open_children if verb != "cancel" else [])
        children = [log.state for log in logs]
        # Shards are part of the job, and so is a child's pause for its share of the job's budget.
        ours = [
            each for each in children if each.is_shard or (each.pause and each.pause.over_budget)
        ]
        held = [each for each in ours if each.id in pausing or not rules.objection(each, action)]
        if budget and held and state.phase == "waiting":
            # What its children have spent is not in its own log yet.
            whole = {"budget": budget + sum(each.usd for each in children), "wait": state.wait}
            with suppress(Refused):
                self._actions.take(state, action.model_copy(update=whole), dry_run=dry_run)
        for child in held:
            share = action.model_copy(update={"budget": budget and budget / len(held)})
            with suppress(Refused):
                if child.id not in pausing:
                    self._actions.take(child, share, dry_run=dry_run, wait=False)
                elif not dry_run:
                    self._actions.take_after_others(child, share)
        if not (held and rules.objection(state, action)):
            state = self._actions.take(state, action, dry_run=dry_run, wait=wait)
        return row(self._catalog.summary(state))
