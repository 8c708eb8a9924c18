"""The pages of jobs."""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from lazaretto.errors import CorruptLog
from lazaretto.formatting import records as log_text
from lazaretto.formatting.text import as_text
from lazaretto.model.state import JOB_STATES
from lazaretto.model.summary import ENDINGS
from lazaretto.operations.client import Client
from lazaretto.operations.exports.failures import has_own_failed_units
from lazaretto.operations.jobs import find_jobs
from lazaretto.operations.reports.job import JobView
from lazaretto.operations.reports.models import LONGEST_SHOWN, JobReport, JobRow
from lazaretto.operations.reports.pace import SLOWEST_OF_RECORDS
from lazaretto.operations.reports.pilot import forecast_basis, forecast_rows, forecast_title
from lazaretto.quarantine.patches import with_changes
from lazaretto.quarantine.reports import diagnosis
from lazaretto.quarantine.triage import Triage
from lazaretto.storage.log.writer import Log
from lazaretto.web.api import chosen_search
from lazaretto.web.pages.base import LINES_SHOWN, PAGE, Page, is_redone
from lazaretto.web.timeline import Records, timeline

_BARS = 48
_UNITS_SHOWN = 5
_SHARDS_DRAWN = 32
_MOST_RECORDS = 2000


class JobList(Page):
    """The list of jobs."""

    has_actions = True
    selects = "jobs"

    async def get(self) -> None:
        search = chosen_search(self)
        offset = self.number("offset") or 0
        found = await self.with_client(lambda c: find_jobs(c, search, offset, PAGE, hurry=True))
        self.render(
            "lazaretto_jobs.html",
            found=found,
            unfinished=sum(job.state not in ENDINGS for job in found.jobs),
            verbs_of=_verbs_of,
            offset=offset,
            where={"search": search.text, "task": search.task, "state": search.state},
            states=JOB_STATES,
        )


class JobDetail(Page):
    """One job: its stages, its speed, its children, its timeline and its log."""

    has_actions = True

    async def get(self, job_id: str) -> None:
        offsets = {name: self.number(name) or 0 for name in ("stages", "children")}

        def read(client: Client) -> dict[str, Any]:
            view = JobView(client, job_id)
            job = view.report
            records = [*with_changes(view.log, client.definitions, _recent_records(view.log))]
            shards, left_out = _shards(view)
            everyones = chain(records, *(theirs for _, theirs in shards))
            busiest = view.busiest_stage
            stages = view.stages
            children = view.children(offsets["children"], PAGE)
            return {
                "job": job,
                "pilot": view.pilot,
                "ended": job.state in ENDINGS,
                "is_shard": view.log.state.is_shard,
                "is_stranded": _is_stranded(client, job),
                "is_redone": is_redone(client, job),
                "result": as_text(job.result) if job.state == "succeeded" else "",
                "stage_count": len(stages),
                # The latest are on the first page.
                "stages": stages[::-1][offsets["stages"] :][:PAGE][::-1],
                "busiest": busiest,
                "bars": view.activity.throughput(busiest, _BARS) if busiest else [],
                "slowest": view.activity.slowest(busiest, _UNITS_SHOWN) if busiest else [],
                "children": children,
                "child_count": view.count_children(),
                "is_over": view.log.state.phase == "finished" and not job.quarantine,
                "review": view.log.state.open_review
                or any(child.summary and child.summary.in_review for child in children),
                "diagnosis": diagnosis(job.quarantine[0]) if job.stuck and job.quarantine else "",
                "awaited": view.log.state.wait and view.log.state.wait.job,
                "has_failures": any(entry.part != "task" for entry in job.quarantine)
                or bool(job.skipped)
                or has_own_failed_units(view.log)
                or any(child.summary and child.summary.skipped for child in children),
                "failed_stages": sorted(
                    {
                        each.stage or ""
                        for each in job.quarantine
                        if each.job_id == job.id and each.part == "unit"
                    }
                    | {stage.name for stage in job.stages if stage.skipped}
                ),
                "lines": [*log_text.lines(records, fold=True)][-LINES_SHOWN:],
                "picture": timeline(records, shards, datetime.now(UTC)),
                "is_whole": records[0]["seq"] == 1,
                "shards_left_out": left_out,
                "noted_failures": Triage(client.catalog).noted_failures(everyones),
            }

        found = await self.with_client(read, looking=True)
        self.render(
            "lazaretto_job.html",
            offsets=offsets,
            verbs_of=_verbs_of,
            now=datetime.now(UTC),
            longest=LONGEST_SHOWN,
            diagnosis_of=diagnosis,
            forecast_title=forecast_title,
            forecast_rows=forecast_rows,
            forecast_basis=forecast_basis,
            units_shown=_UNITS_SHOWN,
            slowest_of=SLOWEST_OF_RECORDS,
            **found,
        )


def _verbs_of(job: JobRow) -> tuple[str, ...]:
    """Return the actions that a job has buttons for."""
    if job.state in ENDINGS:
        return ()
    if job.state == "quarantined":
        return ("cancel",)
    return ("resume" if job.state == "paused" else "pause", "cancel")


def _is_stranded(client: Client, job: JobReport) -> bool:
    """Return whether the job waits on a queue that no worker takes from."""
    if job.state != "queued" or not job.queue:
        return False
    fleet = client.channel.fleet()
    return fleet is not None and not fleet.may_serve(job.queue)


def _recent_records(log: Log) -> Records:
    """Return the end of the log, skimmed, with the start of any run that it begins in."""
    reader = log.reader
    last = log.state.seq
    before = reader.skim(1, last, _MOST_RECORDS)[0] - 1
    records = [*reader.flat_records(before, last=last, skim=True)]
    with suppress(CorruptLog):
        if before and (then := reader.state_at(before)[0]).phase == "running":
            records.insert(0, reader.read(then.since).flat() | {"at": then.updated_at})
    return records


def _shards(view: JobView) -> tuple[list[tuple[str, Records]], int]:
    """Return the name and the records of each shard that is drawn, and how many are not."""
    sharded = [name for name, stage in view.log.state.stages.items() if stage.sharded]
    logs = [log for name in reversed(sharded) for log in view.activity.working_logs(name)]
    shards = []
    for log in logs[:_SHARDS_DRAWN]:
        assert log.state.parent and log.state.parent.shard is not None
        lane = f"shard {log.state.parent.shard + 1} of {log.state.parent.stage}"
        shards.append((lane, _recent_records(log)))
    return shards, len(logs) - len(shards)
