"""All that `show` and a job's page say of one job."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from lazaretto.dispatch.channel import Channel
from lazaretto.dispatch.listing import listed_call
from lazaretto.dispatch.shown import shown_job
from lazaretto.errors import CorruptLog, Refused
from lazaretto.model import events as ev
from lazaretto.model.parts import Stage
from lazaretto.model.summary import ENDINGS, Progress, Summary, summarize
from lazaretto.operations import waiting_reasons as reasons
from lazaretto.operations.children import Child, Children, children_of
from lazaretto.operations.job_activity import Activity
from lazaretto.operations.reports import JobReport, JobRow, Request, StageReport
from lazaretto.operations.stage_costs import stage_seconds, stage_usd
from lazaretto.operations.stored_values import last_output_of, result_of
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.remembering import RememberingStore
from lazaretto.tasks.definition import Definitions


def row(summary: Summary, result: Any = None) -> JobRow:
    fields = {name: value for name, value in summary if name in JobRow.model_fields}
    return JobRow(**fields, units_done=summary.progress.units_done, result=result)


class JobView:
    """One look at a job, for one thread. Each part is worked out when it is asked for.

    Attributes:
        log: the job's log, as far as record `at` if that is given.
        activity: the work in its stages.
    """

    def __init__(
        self,
        catalog: Catalog,
        channel: Channel,
        definitions: Definitions,
        job_id: str,
        at: int | None = None,
    ) -> None:
        if not isinstance(catalog.store, RememberingStore):
            catalog = Catalog(RememberingStore(catalog.store))
        self.log = log = catalog.view(job_id)
        if at is not None:
            if not 1 <= at <= log.state.seq:
                raise Refused(f"Job {log.state.id} has records 1 to {log.state.seq}, and no {at}.")
            log.state = log.reader.state_at(at)[0]
        self._state = log.state
        self._is_now = at is None
        self._catalog = catalog
        self._channel = channel
        self._code = definitions.get(log.state.task)
        self._children = Children(catalog, channel)
        self._summary = self._children.summary(log.state) if self._is_now else summarize(log.state)
        self._is_moving = self._is_now and self._summary.state in ("queued", "running", "waiting")
        now = datetime.now(UTC)
        self._now = now if self._is_moving else log.state.updated_at or now
        self._shown = shown_job(log, self._code)
        self.activity = Activity(
            log, self._children, channel, self._shown.names_only, self._now, is_now=self._is_now
        )

    @cached_property
    def report(self) -> JobReport:
        state = self._state
        summary = self._summary
        call = listed_call(self.log, self._code)
        stages = [*self._stages()]
        why, until = self._why()
        rate, left = self._rate_and_seconds_left()
        return JobReport(
            **dict(row(summary, result_of(self.log))) | {"args": call.args, "kwargs": call.kwargs},
            why=why,
            until=until,
            seq=state.seq,
            current_stage=self._current_stage,
            finished_stages=[stage.name for stage in stages if stage.finished],
            last_output=self._shown.masker.preview(last_output_of(self.log)),
            forked_from=state.fork.id if state.fork else None,
            worker=state.owner.worker if state.owner else None,
            queue=state.queue,
            stages=stages,
            quarantine=summary.entries,
            usd=state.usd + sum(self._usd_of_children.values()),
            parent=state.parent.id if state.parent else None,
            stuck=summary.stuck,
            requests=[*self._requests()],
            redo_of=state.redo.id if state.redo else None,
            redone_by=self.log.reader.redos() if self._is_now and state.ending else [],
            reused=sum(stage.reused for stage in stages),
            usd_saved=round(sum(stage.usd_saved for stage in stages), 8),
            units_per_second=rate and float(f"{rate:.4g}"),
            seconds_left=None if left is None else round(left, 1),
            running=self.activity.running(self._current_stage),
        )

    def _rate_and_seconds_left(self) -> tuple[float | None, float | None]:
        """Nobody knows when a stage ends that has a child who waits for a person."""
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
            yield StageReport(
                name=name,
                done=done,
                total=progress.total if name == progress.stage else stage.total,
                finished=stage.sealed,
                skipped=[*stage.skipped],
                children=children_of(self.log, name),
                notice=stage.notice,
                reused=stage.reused.units,
                reused_from=[*stage.reused.jobs],
                usd_saved=round(stage.reused.usd, 8),
                seconds_saved=round(stage.reused.ms / 1000, 6),
                **self._costs_of(name, stage),
            )

    @property
    def stages(self) -> list[StageReport]:
        """Those of the report, and the current one even if it has saved nothing yet."""
        name = self._current_stage
        if name is None or name in self._state.stages:
            return self.report.stages
        progress = self._summary.progress if self._summary.progress.stage == name else Progress()
        fields: dict[str, Any] = {"finished": False, "skipped": [], "children": []}
        current = StageReport(
            name=name, done=0, total=progress.total, **fields, **self._costs_of(name, None)
        )
        return [*self.report.stages, current]

    def _costs_of(self, name: str, stage: Stage | None) -> dict[str, Any]:
        seconds, usd = self._costs
        is_current = name == self._summary.progress.stage and not (stage and stage.sealed)
        took = seconds.get(None if is_current else name)
        return {
            "seconds": None if took is None else round(took, 3),
            "usd": round(usd.get(name, 0) + self._usd_of_children.get(name, 0), 8),
        }

    @cached_property
    def _costs(self) -> tuple[dict[str | None, float], dict[str | None, float]]:
        with suppress(CorruptLog):
            return stage_seconds(self.log, self._now), stage_usd(self.log)
        return {}, {}

    @cached_property
    def _usd_of_children(self) -> dict[str, float]:
        """By stage, what they have spent that is not in the job's own log yet."""
        return {
            name: max(
                0, sum(job.usd for job in self.activity.at_work(name)) - self._costs[1].get(name, 0)
            )
            for name, stage in self._state.stages.items()
            if stage.children and not stage.sealed
        }

    def _why(self) -> tuple[str, datetime | None]:
        state = self._state
        why = reasons.recorded_reason(state)
        if not self._is_now:
            return why, state.waits_until
        if self._summary.state == "running":
            logs = self.activity.working_logs(self._current_stage)
            for found in (
                *((reasons.reported_reason(log.state, self._channel), None) for log in logs),
                reasons.limit_reason(self._summary, self._channel),
                *(reasons.next_attempt(log.state) for log in logs),
            ):
                if found[0]:
                    return self._shown.names_only.text(found[0]), found[1]
        if state.phase == "waiting" and state.wait and state.wait.job and not state.wait.children:
            return self._why_not_its_turn(state.wait.job) or why, None
        children = self.activity.at_work(self._current_stage) if state.name == "waiting" else []
        if held := reasons.held_children(children):
            return f"{why}; {held}", state.waits_until
        return why or reasons.reported_reason(state, self._channel), state.waits_until

    def _why_not_its_turn(self, recorded: str) -> str:
        """The turn may have passed on many times since the job last had a look."""
        if not self._catalog.has_ended(recorded):
            return ""
        with suppress(Exception):  # of the job's own `exclusive` function
            name = self._code and self._code.turn(self._state.task, self.log.created().call)
            if name and (holder := self._catalog.turns.holder(name)):
                return f"it is exclusive, and job {holder} has not ended"
        return "it is exclusive, and waits for its turn"

    @property
    def busiest_stage(self) -> str | None:
        """The one whose speed is worth a look: the current one, or else the longest with units."""
        if not self._state.ending:
            return self._current_stage
        stages = [stage for stage in self.report.stages if stage.done > 1]
        return max(stages, key=lambda stage: stage.seconds or 0).name if stages else None

    def count_children(self) -> int:
        return sum(len(stage.children) for stage in self.report.stages)

    def children(self, offset: int, limit: int) -> list[Child]:
        """A page of the shards and child jobs of all stages, the latest stage's first."""
        every = [
            (stage.name, number, job_id)
            for stage in reversed(self.report.stages)
            for number, job_id in enumerate(stage.children, 1)
        ][offset:][:limit]
        ids = [job_id for _, _, job_id in every] if self._is_now else []
        found = {job.id: self._with_share(job) for job in self._children.summaries(ids)}
        return [Child(*each, found.get(each[2])) for each in every]

    def _with_share(self, job: Summary) -> Summary:
        """A shard knows how many units it has only when it is done. Few enough are dealt evenly."""
        if not job.parent or job.parent.shard is None or job.progress.total is not None:
            return job
        stage = self._state.stages[job.parent.stage]
        with suppress(CorruptLog):
            plan = self.log.reader.read(stage.spawned).event
            if isinstance(plan, ev.Spawned) and plan.total == len(plan.dealt):
                total = len(plan.dealt[job.parent.shard :: len(plan.children)])
                known = {"stage": plan.stage, "total": max(total, job.progress.done)}
                return job.model_copy(update={"progress": job.progress.model_copy(update=known)})
        return job

    def _requests(self) -> Iterator[Request]:
        """Those of its shards too."""
        shards = self._children.logs(self._state.open_shards if self._is_now else [])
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
