"""All that `show` and a job's page say of one job."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from lazaretto.dispatch.rows import listed_call
from lazaretto.dispatch.shown import shown_job
from lazaretto.errors import CorruptLog, Refused
from lazaretto.model import events as ev
from lazaretto.model.records import untagged
from lazaretto.model.summary import ENDINGS, Progress, Summary, summarize
from lazaretto.model.totals import StageTotals, Totals
from lazaretto.operations.reports import waiting as reasons
from lazaretto.operations.reports.models import (
    JobReport,
    Request,
    StageReport,
    result_of,
    row,
)
from lazaretto.operations.reports.pace import Activity
from lazaretto.operations.reports.pilot import PilotReport
from lazaretto.quarantine.actions import Operator
from lazaretto.storage.backends.wrappers import RememberingStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import latest_output
from lazaretto.storage.log.writer import Log

# An estimate may be of any length, and a date cannot.
_AGES = 1e10


class Child(NamedTuple):
    """A shard or child job, numbered from 1 in its stage. It has no summary until stored."""

    stage: str
    number: int
    id: str
    summary: Summary | None


class JobView:
    """One look at a job, for one thread. Each part is worked out when it is asked for.

    Attributes:
        log: the job's log, as far as record `at` if that is given.
        activity: the work in its stages.
    """

    def __init__(
        self, operator: Operator, job_id: str, at: int | None = None, *, token: str | None = None
    ) -> None:
        """Read the log. `token` picks among those of a plain task, as in `Catalog.view`."""
        catalog = operator.catalog
        if not isinstance(catalog.store, RememberingStore):
            catalog = Catalog(RememberingStore(catalog.store))
        self.log = log = catalog.view(job_id, token)
        if at is not None:
            if not 1 <= at <= log.state.seq:
                raise Refused(f"Job {log.state.id} has records 1 to {log.state.seq}, and no {at}.")
            log.state = log.reader.state_at(at)[0]
        self._state = log.state
        self._is_now = at is None
        self._catalog = catalog
        self._channel = operator.channel
        self._code = operator.definitions.get(log.state.task)
        self._jobs = operator.channel.reader()
        self._summary = self._jobs.summary(log.state) if self._is_now else summarize(log.state)
        self._is_moving = self._is_now and self._summary.state in ("queued", "running", "waiting")
        now = datetime.now(UTC)
        self._now = now if self._is_moving else log.state.updated_at or now
        self._shown = shown_job(log, self._code)
        self.activity = Activity(
            log, self._jobs, self._shown.names_only, self._now, is_now=self._is_now
        )

    @cached_property
    def report(self) -> JobReport:
        state = self._state
        summary = self._summary
        call = listed_call(self.log, self._code)
        stages = [*self._stages()]
        reason = self._reason()
        latest = latest_output(self.log, state.stage or "")
        rate, left = self._rate_and_seconds_left()
        return JobReport(
            **dict(row(summary, result=result_of(self.log), args=call.args, kwargs=call.kwargs)),
            **reason._asdict(),
            seq=state.seq,
            current_stage=self._current_stage,
            finished_stages=[stage.name for stage in stages if stage.finished],
            last_output=self._shown.masker.preview(untagged(latest[1]) if latest else None),
            forked_from=state.fork.id if state.fork else None,
            worker=state.owner.worker if state.owner else None,
            queue=state.queue,
            stages=stages,
            quarantine=summary.entries,
            usd=state.usd + sum(map(self._usd_still_with_children, state.stages)),
            parent=state.parent.id if state.parent else None,
            stuck=summary.stuck,
            requests=[*self._requests()],
            redo_of=state.redo.id if state.redo else None,
            redone_by=self.log.reader.redos() if self._is_now and state.ending else [],
            reused=sum(stage.reused for stage in stages),
            usd_saved=round(sum(stage.usd_saved for stage in stages), 8),
            units_per_second=rate and float(f"{rate:.4g}"),
            seconds_left=None if left is None else round(left, 1),
            ends_at=None if left is None else self._now + timedelta(seconds=min(left, _AGES)),
            running=self.activity.running(self._current_stage),
            forecast=self.pilot.forecast if self.pilot else None,
        )

    @cached_property
    def pilot(self) -> PilotReport | None:
        """What there is to show, while the job is paused after a pilot."""
        logs = self._logs_of_pilot
        if pilot := next(filter(None, (log.state.finished_pilot for log in logs)), None):
            with suppress(CorruptLog):
                return (
                    PilotReport(self.log, logs, pilot, self._shown.masker) if pilot.units else None
                )
        return None

    @cached_property
    def _logs_of_pilot(self) -> list[Log]:
        return (
            self.activity.working_logs(self._current_stage) if self._summary.is_after_pilot else []
        )

    def _rate_and_seconds_left(self) -> tuple[float | None, float | None]:
        """Return the current stage's rate and, unless a child waits for a person, its time left."""
        children = self.activity.at_work(self._current_stage)
        held = [reasons.held_by(job) for job in children if job.state not in ENDINGS]
        if not self._is_moving or (held and all(held)):
            return None, None
        rate = self.activity.rate(self._current_stage)
        progress = self._summary.progress
        if not (rate and progress.total) or any(held):
            return rate, None
        return rate, max(0, progress.total - progress.with_fraction) / rate

    @property
    def _current_stage(self) -> str | None:
        is_running = self._is_now and self._state.name == "running"
        return (is_running and self._summary.progress.stage) or self._state.current_stage

    def _stages(self) -> Iterator[StageReport]:
        progress = self._summary.progress
        for name, stage in self._state.stages.items():
            done = stage.done + len(stage.early)
            if stage.children and not stage.sealed and name == progress.stage:
                done = progress.done
            by_children = sum(stage.skipped_by_children.values())
            if name in self._summary.skips_taken_over:
                listed = len(stage.skipped) if stage.sharded else 0
                by_children = self._summary.skips_taken_over[name] - listed
            yield StageReport(
                name=name,
                done=done,
                total=progress.total if name == progress.stage else stage.total,
                finished=stage.sealed,
                skipped=[*stage.skipped],
                skipped_by_children=by_children,
                children=self._children_of(name),
                notice=stage.notice,
                reused=stage.reused.units,
                reused_from=[*stage.reused.jobs],
                usd_saved=round(stage.reused.usd, 8),
                seconds_saved=round(stage.reused.ms / 1000, 6),
                **self._time_and_usd(name),
            )

    def _children_of(self, name: str) -> list[str]:
        with suppress(CorruptLog):
            return self._state.stages[name].children or self.log.children(name)
        return []

    @property
    def stages(self) -> list[StageReport]:
        """The stages of the report, and the current one even if it has saved nothing yet."""
        name = self._current_stage
        if name is None or name in self._state.stages:
            return self.report.stages
        progress = self._summary.progress if self._summary.progress.stage == name else Progress()
        fields: dict[str, Any] = {"finished": False, "skipped": [], "children": []}
        current = StageReport(
            name=name, done=0, total=progress.total, **fields, **self._time_and_usd(name)
        )
        return [*self.report.stages, current]

    def _time_and_usd(self, name: str) -> dict[str, Any]:
        totals = self._totals.stages.get(name) or StageTotals()
        seconds = totals.seconds
        began = self._totals.stage_began_at
        if seconds is None and began and name == self._summary.progress.stage:
            seconds = max(0, (self._now - began).total_seconds())
        usd = totals.usd + totals.usd_of_shards + self._usd_still_with_children(name)
        return {"seconds": None if seconds is None else round(seconds, 3), "usd": round(usd, 8)}

    @cached_property
    def _totals(self) -> Totals:
        with suppress(CorruptLog):
            return self.log.reader.totals(self._state, only_time_and_usd=True)
        return Totals()

    def _usd_still_with_children(self, name: str) -> float:
        """Return what a stage's shards or children have spent that the job's own log lacks."""
        if not (children := self.activity.at_work(name)):
            return 0
        own = self._totals.stages.get(name) or StageTotals()
        return max(0, sum(job.usd for job in children) - own.usd - own.usd_of_shards)

    def _reason(self) -> reasons.Reason:
        """Say why the job is not moving: by what the workers report, and else by its log."""
        state = self._state
        recorded = reasons.recorded_reason(state)
        if not self._is_now:
            return recorded
        for log in (log for log in self._logs_of_pilot if log.state.finished_pilot):
            return reasons.recorded_reason(log.state)
        if self._summary.state == "running" and (found := self._reason_while_running()).why:
            return found._replace(why=self._shown.names_only.text(found.why))
        if state.phase == "waiting" and state.wait and state.wait.job and not state.wait.children:
            return reasons.Reason(self._why_not_its_turn(state.wait.job) or recorded.why)
        if state.name == "waiting" and (children := self.activity.at_work(self._current_stage)):
            return self._with_reason_of(children, recorded)
        return recorded if recorded.why else reasons.reported_reason(state, self._channel)

    def _reason_while_running(self) -> reasons.Reason:
        states = [log.state for log in self.activity.working_logs(self._current_stage)]
        found = (
            *(reasons.reported_reason(s, self._channel) for s in states if s.name == "running"),
            reasons.limit_reason({self._state.id}, self._channel),
            *map(reasons.next_attempt, states),
        )
        return next((each for each in found if each.why), reasons.Reason())

    def _with_reason_of(self, children: list[Summary], own: reasons.Reason) -> reasons.Reason:
        """Add what holds up the shards or children that the job waits for."""
        limit = reasons.limit_reason({job.id for job in children}, self._channel)
        if not limit.why:
            waiting = [job.id for job in children if job.waits_for_limit and job.state == "waiting"]
            for log in self._jobs.logs(waiting[:1]):
                limit = reasons.recorded_reason(log.state)
        said = (own.why, reasons.held_children(children), self._shown.names_only.text(limit.why))
        return own._replace(why="; ".join(filter(None, said)), limit_command=limit.limit_command)

    def _why_not_its_turn(self, recorded: str) -> str:
        """Say who has the turn now, if the job that this one has recorded has ended since."""
        if not self._catalog.has_ended(recorded):
            return ""
        with suppress(Exception):  # of the job's own `exclusive` function
            name = self._code and self._code.exclusive_name(
                self._state.task, self.log.created().call
            )
            if name and (holder := self._catalog.turns.holder(name)):
                return f"it is exclusive, and job {holder} has not ended"
        return "it is exclusive, and waits for its turn"

    @property
    def busiest_stage(self) -> str | None:
        """The stage whose speed is shown: the current one, or else the longest with units."""
        if not self._state.ending:
            return self._current_stage
        stages = [stage for stage in self.report.stages if stage.done > 1]
        return max(stages, key=lambda stage: stage.seconds or 0).name if stages else None

    def count_children(self) -> int:
        return sum(len(stage.children) for stage in self.report.stages)

    def children(self, offset: int, limit: int) -> list[Child]:
        """Return a page of the shards and children of all stages, the latest stage's first."""
        every = [
            (stage.name, number, job_id)
            for stage in reversed(self.report.stages)
            for number, job_id in enumerate(stage.children, 1)
        ][offset:][:limit]
        ids = [job_id for _, _, job_id in every] if self._is_now else []
        found = {job.id: self._with_share(job) for job in self._jobs.summaries(ids)}
        return [Child(*each, found.get(each[2])) for each in every]

    def _with_share(self, job: Summary) -> Summary:
        """Give a shard its total, which it cannot know yet, if all keys were dealt out in turn."""
        if not job.parent or job.parent.shard is None or job.progress.total is not None:
            return job
        with suppress(CorruptLog):
            plan = self.log.spawned(job.parent.stage)
            if plan.total == len(plan.dealt):
                total = len(plan.dealt[job.parent.shard :: len(plan.children)])
                known = {"stage": plan.stage, "total": max(total, job.progress.done)}
                return job.model_copy(update={"progress": job.progress.model_copy(update=known)})
        return job

    def _requests(self) -> Iterator[Request]:
        """Yield the pending and the refused requests to the job and to its shards."""
        shards = self._jobs.logs(self._state.open_shards if self._is_now else [])
        for each in (self._state, *(log.state for log in shards)):
            yield from (_request("refused", refusal, refusal.detail) for refusal in each.refusals)
            items = self._catalog.inbox.requests(each.id) if self._is_now else []
            asked = [item.request for item in items if item.request]
            for action in sorted(asked, key=lambda action: action.request or ""):
                if action.request not in each.requests and (action.request or not each.ending):
                    yield _request("pending", action)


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
