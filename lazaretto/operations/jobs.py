"""Looking at any job, and pausing, resuming or cancelling it."""

import builtins
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from lazaretto.errors import CorruptLog, Refused
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState, State
from lazaretto.model.summary import Summary, summarize
from lazaretto.model.tagged import untagged
from lazaretto.operations import forks, sending
from lazaretto.operations.audit import AuditReport, audit
from lazaretto.operations.redo_preview import RedoPreview
from lazaretto.operations.redos import PlannedRedo
from lazaretto.operations.reports import JobReport, JobRow, Request, StageReport
from lazaretto.quarantine.actions import IN_TURN, OperatorCalls, in_turn
from lazaretto.quarantine.patched import with_changes
from lazaretto.quarantine.reports import Released
from lazaretto.storage.log.rows import latest, merged, rows
from lazaretto.storage.log.writer import Log
from lazaretto.values.arguments import from_data

_STEERABLE = {
    "pause": ("queued", "running", "waiting"),
    "resume": ("paused",),
    "cancel": ("queued", "running", "waiting", "paused", "quarantined"),
}
_NO_DATE = datetime.min.replace(tzinfo=UTC)


def row(summary: Summary, result: Any = None) -> JobRow:
    fields: dict[str, Any] = {name: getattr(summary, name, None) for name in JobRow.model_fields}
    return JobRow.model_validate(
        fields | {"units_done": summary.progress.units_done, "result": result}
    )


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
        found = (row(job, _result(log)) for job, log in seen if state in (None, job.state))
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
        log = self._catalog.view(job_id)
        if at is None:
            return self._report(log)
        if not 1 <= at <= log.state.seq:
            raise Refused(f"Job {log.state.id} has records 1 to {log.state.seq}, and no {at}.")
        log.state = log.reader.state_at(at)[0]
        return self._report(log, summarize(log.state))

    def _report(self, log: Log, summary: Summary | None = None) -> JobReport:
        state = log.state
        call = ev.Call()
        current = log.state.current_stage
        is_now = summary is None
        if is_now and state.phase == "running":
            current = current or self._stage_under_way(state)
        summary = summary or self._with_unit_progress(self._catalog.summary(state))
        with suppress(CorruptLog):
            call = log.created().call
        definition = self._definitions.get(state.task)
        masker = Masker(definition.options.redact if definition else ())
        stages = [
            StageReport(
                name=name,
                done=summary.progress.done
                if stage.children and not stage.sealed
                else stage.done + len(stage.early),
                total=stage.total,
                finished=stage.sealed,
                skipped=[*stage.skipped],
                children=stage.children,
                notice=stage.notice,
                reused=stage.reused.units,
                reused_from=[*stage.reused.jobs],
                usd_saved=round(stage.reused.usd, 8),
                seconds_saved=round(stage.reused.ms / 1000, 6),
            )
            for name, stage in state.stages.items()
        ]
        return JobReport(
            **dict(row(summary, _result(log))),
            args=masker.preview(from_data(call.args)),
            kwargs=masker.preview(from_data(call.kwargs)),
            why=_why(state) or (self._held_up_by(state) if is_now else ""),
            seq=state.seq,
            current_stage=current,
            finished_stages=[stage.name for stage in stages if stage.finished],
            last_output=masker.preview(_last_output(log)),
            forked_from=state.fork.id if state.fork else None,
            worker=state.owner.worker if state.owner else None,
            queue=state.queue,
            stages=stages,
            quarantine=summary.entries,
            usd=state.usd,
            parent=state.parent.id if state.parent else None,
            stuck=summary.stuck,
            requests=[*self._requests(state, pending=is_now)],
            until=state.waits_until,
            redo_of=state.redo.id if state.redo else None,
            redone_by=log.reader.redos() if is_now and state.ending else [],
            reused=sum(stage.reused for stage in stages),
            usd_saved=round(sum(stage.usd_saved for stage in stages), 8),
        )

    def _with_unit_progress(self, job: Summary) -> Summary:
        """With what a running unit has said by `progress()`, which is in no log."""
        told = self._channel.summary(job.id) if job.phase == "running" else None
        if told and told.progress.unit_total and told.progress.done >= job.progress.done:
            return job.model_copy(update={"progress": told.progress})
        return job

    def _held_up_by(self, state: JobState) -> str:
        """What the workers say of a job that should be moving."""
        if state.phase not in ("queued", "running") or not (fleet := self._channel.fleet()):
            return ""
        if state.phase == "queued":
            return fleet.obstacle(state.task, state.queue)
        return fleet.overdue(state.id)

    def _requests(self, state: JobState, *, pending: bool) -> Iterator[Request]:
        """Those of its shards too."""
        shards = self._catalog.views(state.open_shards if pending else [])
        for each in (state, *(log.state for log in shards)):
            yield from (_request("refused", refusal, refusal.detail) for refusal in each.refusals)
            items = self._catalog.inbox.requests(each.id) if pending else []
            asked = [item.request for item in items if item.request]
            for action in sorted(asked, key=lambda action: action.request or ""):
                if action.request not in each.requests and (action.request or not each.ending):
                    yield _request("pending", action)

    def _stage_under_way(self, state: JobState) -> str | None:
        if not (job := self._channel.summary(state.id)):
            return None
        known = state.stages.get(job.progress.stage or "")
        return None if known and known.sealed else job.progress.stage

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
        log = self._catalog.view(job_id)
        if stage not in log.state.stages:
            if any(failed.place.stage == stage for failed in log.state.failed_places.values()):
                return iter(())
            known = ", ".join([*log.state.stages][:20]) or "none yet"
            raise Refused(f'Job {log.state.id} has no outputs of "{stage}". Its stages: {known}.')
        found = rows(log, stage)
        if (handed := log.state.stages[stage]).sharded and not handed.sealed:
            shards = [*self._catalog.views(handed.children)]
            found = (each for _, each in merged(shards, stage, [(0, 0)] * len(shards)))
        return (
            {"unit": each.unit, "key": each.key, "output": untagged(each.output)}
            for each in found
            if each.outcome == "done"
        )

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
            left = rules.seconds_left(state, datetime.now(UTC))
            rest = state.wait.model_copy(update={"seconds": max(delay, left, 0.001)})
            rest = rest if rest.review or left or delay else None
        action = ev.Action(
            action=verb, who=self._who, why=storable(reason), wait=rest, budget=budget
        )
        # Asked first: by the time that a shard's log is read, its request may be gone.
        shards = state.open_shards if (verb, state.phase) == ("resume", "paused") else []
        pausing = {*filter(self._actions.is_pausing, shards)}
        children = [log.state for log in self._catalog.views(state.open_children)]
        # Shards are part of the job, and so is a child's pause for its share of the job's budget.
        ours = [
            each for each in children if each.is_shard or (each.pause and each.pause.over_budget)
        ]
        allowed = (each for each in ours if each.id in pausing or not rules.objection(each, action))
        held = [*allowed] if verb != "cancel" else []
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


def _request(status: Any, asked: ev.Action | ev.Refusal, detail: str = "") -> Request:
    return Request(
        status=status,
        action=asked.action,
        who=asked.who,
        why=asked.why,
        stage=asked.place.stage if asked.place else None,
        unit=asked.place.unit if asked.place else None,
        detail=detail,
    )


def _why(state: JobState) -> str:
    if state.ending:
        return state.ending.why
    if state.pause:
        return state.pause.why or f"paused by {state.pause.who}"
    return state.wait.why if state.wait else ""


def _last_output(log: Log) -> Any:
    with suppress(CorruptLog):
        if (stored := latest(log, log.state.stage or "")) and stored.size < 2**20:
            value = log.reader.values.read(stored, 0)
            return untagged(value["outputs"][-1] if isinstance(stored, ev.Span) else value)
    return None


def _result(log: Log) -> Any:
    if not log.state.ending:
        return None
    try:
        return untagged(log.reader.values.read(log.state.ending.result, log.state.progressed))
    except CorruptLog as damage:
        return f"({damage})"
