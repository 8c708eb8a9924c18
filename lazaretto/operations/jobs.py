"""Looking at any job, and pausing, resuming or cancelling it."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from lazaretto.dispatch.dispatcher import remaining
from lazaretto.errors import CorruptLog, Refused, Unavailable
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model import events as ev
from lazaretto.model import records
from lazaretto.model.state import JobState, State
from lazaretto.model.summary import Summary, summarize
from lazaretto.model.tagged import untagged
from lazaretto.model.triage import objection
from lazaretto.operations import forks
from lazaretto.operations.audit import AuditReport, audit
from lazaretto.quarantine.actions import IN_TURN, act, in_turn, whoever_runs_this
from lazaretto.quarantine.listing import whole_index
from lazaretto.quarantine.reports import JobReport, JobRow, Released, Request, StageReport
from lazaretto.storage.log.rows import latest, merged, rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.services import Services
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


class Jobs:
    """Every `job_id` may be a prefix that only one job has."""

    def __init__(self, services: Services, who: str | None = None) -> None:
        self._services, self._catalog = services, services.catalog
        self._who = who or whoever_runs_this()

    def list(self, state: State | None = None) -> list[JobRow]:
        """Oldest first. Reads the log of every job that may be in `state`."""
        ids = self._catalog.ids("live" if state in _STEERABLE["cancel"] else "jobs")
        logs = (log for log in self._catalog.views(ids) if not log.state.is_shard)
        seen = ((self._catalog.summary(log.state), log) for log in logs)
        found = (row(job, _result(log)) for job, log in seen if state in (None, job.state))
        return sorted(found, key=lambda each: each.created_at or _NO_DATE)

    def recent(self, state: State | None = None) -> builtins.list[JobRow]:
        """Newest first: every unfinished job and the last that ended, without their results."""
        if index := whole_index(self._services):
            found = [row(job) for job in chain(index.live(), index.recent()) if not job.is_shard]
            found.sort(key=lambda each: each.created_at or _NO_DATE)
        else:
            found = self.list(state)
        return [each for each in reversed(found) if state in (None, each.state)]

    def show(self, job_id: str, *, at: int | None = None) -> JobReport:
        """With `at`, the job as it was after that record of its log."""
        log = self._catalog.view(job_id)
        if at is None:
            return self._report(log)
        if not 1 <= at <= log.state.seq:
            raise Refused(f"Job {log.state.id} has records 1 to {log.state.seq}, and no {at}.")
        log.state = log.reader.state_at(at)[0]
        return self._report(log, summarize(log.state))

    def _report(self, log: Log, summary: Summary | None = None) -> JobReport:
        state, call, current = log.state, ev.Call(), log.state.current_stage
        is_now = summary is None
        if is_now and state.phase == "running":
            current = current or self._stage_under_way(state)
        summary = summary or self._catalog.summary(state)
        with suppress(CorruptLog):
            call = log.created().call
        definition = self._services.definition(state.task)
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
            )
            for name, stage in state.stages.items()
        ]
        return JobReport(
            **dict(row(summary, _result(log))),
            args=masker.preview(from_data(call.args)),
            kwargs=masker.preview(from_data(call.kwargs)),
            why=_why(state),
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
        )

    def _requests(self, state: JobState, *, pending: bool) -> Iterator[Request]:
        """Those of its shards too."""
        stages = (stage for stage in state.stages.values() if stage.sharded and not stage.sealed)
        shards = self._catalog.views(i for stage in stages if pending for i in stage.children)
        for each in (state, *(log.state for log in shards)):
            yield from (_request("refused", refusal, refusal.detail) for refusal in each.refusals)
            notes = self._services.inbox.requests(each.id) if pending else []
            asked = [note.request for note in notes if note.request]
            for action in sorted(asked, key=lambda action: action.request or ""):
                if action.request not in each.requests and (action.request or not each.ending):
                    yield _request("pending", action)

    def _stage_under_way(self, state: JobState) -> str | None:
        with suppress(Unavailable):
            if self._services.app and (job := self._services.dispatcher.index.get(state.id)):
                known = state.stages.get(job.progress.stage or "")
                return None if known and known.sealed else job.progress.stage
        return None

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
        """Start a new job that has all outputs before `unit` of `stage`, and return its id.

        That unit runs again, unless `output` takes the place of its own. The fork is durable once
        this returns, and the original is not changed.
        """
        log, why = self._catalog.view(job_id), storable(reason)
        return forks.fork(self._services, log, stage, unit, output, self._who, why, dry_run)

    def audit(self, job_id: str) -> AuditReport:
        """What the job, its children and its forks decided, and whether their logs are intact."""
        return audit(self._catalog, job_id)

    def log(self, job_id: str, *, after: int = 0, skim: bool = False) -> Iterator[dict[str, Any]]:
        """Every record as it is stored. One that cannot be read has the kind `unreadable`.

        With `skim`, most of each run of plain checkpoints is neither read nor returned.
        """
        reader = self._catalog.view(job_id).reader
        first, last = after + 1, reader.last_seq()
        seqs = reader.skim(first, last) if skim else []
        skimmed = ((seq, reader.fetch(seq)) for seq in seqs)
        for seq, data in skimmed if skim else reader.fetch_range(first, last):
            try:
                yield records.decode(seq, data).flat()
            except CorruptLog as damage:
                yield {"seq": seq, "kind": "unreadable", "at": None, "detail": str(damage)}

    def outputs(self, job_id: str, stage: str) -> Iterator[dict[str, Any]]:
        """`{unit, key, output}` for each unit done so far, with the output as JSON data."""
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

    def resume(self, job_id: str, *, reason: str = "", dry_run: bool = False) -> JobRow:
        return self._act(job_id, "resume", reason, dry_run)

    def cancel(self, job_id: str, *, reason: str = "", dry_run: bool = False) -> JobRow:
        """A running unit is killed within seconds. Errbacks fire once; outputs stay readable."""
        return self._act(job_id, "cancel", reason, dry_run)

    def select(
        self, action: ev.Verb, *, task: str | None = None, state: State | None = None
    ) -> builtins.list[str]:
        """The ids of the jobs that `pause`, `resume` or `cancel` is meant for, oldest first."""
        found = (job for job in reversed(self.recent(state)) if job.state in _STEERABLE[action])
        return [job.id for job in found if task in (None, job.task)]

    def steer(
        self,
        action: ev.Verb,
        job_ids: Sequence[str],
        *,
        state: State | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> builtins.list[Released]:
        """`pause`, `resume` or `cancel` several. Resumed ones go back to work in turn.

        With `state`, a job that is no longer in that state is refused.
        """

        def one(job_id: str, delay: float) -> Released:
            delay = delay if action == "resume" else 0
            after = self._act(job_id, action, reason, dry_run, delay, wait=False, seen=state).state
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
    ) -> JobRow:
        state = self._catalog.view(job_id).state
        if seen and (now := self._catalog.summary(state).state) != seen:
            raise Refused(f"Job {job_id} was {seen}, and is now {now}.")
        # A pause must not start a job before its time.
        rest = ev.Wait(why=IN_TURN, seconds=delay) if delay else None
        if state.wait and state.wait.seconds and verb != "cancel":
            rest = state.wait.model_copy(update={"seconds": max(delay, remaining(state), 0.001)})
            rest = rest if rest.review or remaining(state) or delay else None
        action = ev.Action(action=verb, who=self._who, why=storable(reason), wait=rest)
        children = [log.state for log in self._catalog.views(state.open_children)]
        # Shards are part of the job, and so is a child's pause for its share of the job's budget.
        ours = [
            each for each in children if each.is_shard or (each.pause and each.pause.over_budget)
        ]
        held = [each for each in ours if verb != "cancel" and not objection(each, action)]
        for child in held:
            with suppress(Refused):
                act(self._services, child, action, dry_run=dry_run, wait=False)
        if not (held and objection(state, action)):
            state = act(self._services, state, action, dry_run=dry_run, wait=wait)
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
