"""Prints jobs, logs and quarantine entries as a person reads them at a terminal."""

import shlex
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from lazaretto.cli.output import block, facts, say, short_ids, table
from lazaretto.formatting import progress as words
from lazaretto.formatting import records as log_text
from lazaretto.formatting.changes import change_lines
from lazaretto.formatting.text import as_text, duration, when
from lazaretto.model.search import arguments_text
from lazaretto.model.summary import Progress
from lazaretto.operations.reports.job import JobView
from lazaretto.operations.reports.models import LONGEST_SHOWN, JobRow, request_line, reuse_line
from lazaretto.operations.reports.pilot import (
    PilotReport,
    forecast_basis,
    forecast_rows,
    forecast_title,
)
from lazaretto.quarantine.reports import EntryReport, circumstances, diagnosis, pick, standing

_MOST_ROWS = 30
_MOST_LINES = 10
_MOST_UNITS = 5
_BARS = 40
_LONGEST_ARGUMENTS = 60


def counts(progress: Progress) -> str:
    if progress.stage is None:
        return ""
    total = "?" if progress.total is None else progress.total
    unit = f" (this unit: {_of_unit(progress)})" if progress.unit_total else ""
    return f"{progress.stage} {progress.done}/{total}{unit}"


def _of_unit(progress: Progress) -> str:
    return f"{progress.unit_done:.10g} of {progress.unit_total:.10g}" if progress.unit_total else ""


def show_jobs(jobs: list[JobRow]) -> None:
    ids = short_ids(job.id for job in jobs)
    rows = (
        (
            ids[job.id],
            job.task,
            job.state,
            counts(job.progress),
            job.skipped or "",
            when(job.created_at),
            _shortened(arguments_text(job.args, job.kwargs)),
        )
        for job in jobs
    )
    table(("ID", "TASK", "STATE", "PROGRESS", "SKIPPED", "CREATED", "ARGUMENTS"), rows)


def _shortened(arguments: str) -> str:
    is_long = len(arguments) > _LONGEST_ARGUMENTS and sys.stdout.isatty()
    return f"{arguments[: _LONGEST_ARGUMENTS - 3]}..." if is_long else arguments


def show_job(view: JobView, command: str) -> None:
    job = view.report
    as_json = f"{command} show {shlex.quote(job.id)} --json"
    _show_facts(view, command, as_json)
    _show_stages(view, as_json)
    _show_speed(view)
    _show_children(view, as_json)
    if view.pilot:
        _show_pilot(view.pilot)
    for request in job.requests[-20:]:
        say(request_line(request), fg="yellow")
    if view.log.state.open_review:
        say()
        say(f"To see the review: {command} review list", fg="yellow")
    for entry in job.quarantine[:_MOST_LINES]:
        say()
        say(diagnosis(entry), fg="yellow")
        say(f"  {command} quarantine show {pick(entry)}")
    if (more := len(job.quarantine) - _MOST_LINES) > 0:
        say()
        say(f"{more} more are in quarantine: {command} failures {shlex.quote(job.id)}")
    if view.pilot:
        say()
        say(
            f"To go on: {command} resume {shlex.quote(job.id)} [--budget USD] [--pilot N]",
            bold=True,
        )


def _show_pilot(pilot: PilotReport) -> None:
    say()
    say("First outputs", bold=True)
    table(("UNIT", "INPUT", "OUTPUT"), pilot.outputs)
    say()
    say(forecast_title(pilot.forecast), bold=True)
    table(("", "EXPECTED", "95% RANGE"), forecast_rows(pilot.forecast))
    say(forecast_basis(pilot.forecast))
    if pilot.forecast.warning:
        say(pilot.forecast.warning, fg="yellow")


def _show_facts(view: JobView, command: str, as_json: str) -> None:
    job = view.report
    has_output = job.state != "succeeded" and job.last_output is not None
    facts(
        {
            "Job": job.id,
            "Task": job.task,
            "Arguments": as_text(job.args) + (f" {as_text(job.kwargs)}" if job.kwargs else ""),
            "State": job.state,
            "Why": job.why,
            "Until": job.until and when(job.until),
            "Change with": job.limit_command and f"{command} {job.limit_command}",
            "Stage": job.current_stage,
            "This unit": _of_unit(job.progress),
            "Rate": job.units_per_second and words.rate(job.units_per_second),
            "Time left": None if job.seconds_left is None else words.time_left(job.seconds_left),
            "Stage ends": when(job.ends_at),
            "Parent": job.parent,
            "Fork of": job.forked_from,
            "Redo of": job.redo_of,
            "Redone by": ", ".join(job.redone_by),
            "Created": when(job.created_at),
            "Worker": job.worker,
            "Units": f"{job.units_done} done" + (f", {job.skipped} skipped" if job.skipped else ""),
            "Spent": words.dollars(job.usd),
            "Saved": words.dollars(job.usd_saved),
            "Last output": _beginning(job.last_output, as_json) if has_output else None,
            "Result": _beginning(job.result, as_json) if job.state == "succeeded" else None,
        }
    )


def _beginning(value: Any, as_json: str) -> str:
    if len(text := as_text(value)) <= LONGEST_SHOWN:
        return text
    return f"{text[:LONGEST_SHOWN]}... ({len(text):,} characters; for all: {as_json})"


def _show_stages(view: JobView, as_json: str) -> None:
    if not (every := view.stages):
        return
    stages = every[-_MOST_ROWS:]
    rows = (
        (
            stage.name,
            stage.done,
            stage.total,
            "yes" if stage.finished else "no",
            _first(stage.skipped, _MOST_LINES),
            "" if stage.seconds is None else duration(stage.seconds),
            words.dollars(stage.usd),
        )
        for stage in stages
    )
    say()
    table(("STAGE", "DONE", "OF", "FINISHED", "SKIPPED KEYS", "TIME", "COST"), rows)
    if len(every) > len(stages):
        say(f"These are the last {len(stages)} of {len(every)} stages. For all: {as_json}")
    for stage in (stage for stage in stages if stage.reused):
        say(reuse_line(stage))
    for stage in (stage for stage in stages if stage.skipped_by_children):
        count = stage.skipped_by_children
        say(f'Stage "{stage.name}": its shards or children skipped {count} of their units.')
    for stage in (stage for stage in stages if stage.notice):
        say(f'Stage "{stage.name}": {stage.notice}', fg="yellow")


def _show_speed(view: JobView) -> None:
    now = datetime.now(UTC)
    running = [
        each.what
        + (f" for {duration(max(0, (now - each.since).total_seconds()))}" if each.since else "")
        for each in view.report.running
    ]
    found = {"Running": _first(running, _MOST_UNITS, "; ")}
    if stage := view.busiest_stage:
        slowest = (
            f"{what}: {duration(took)}" for what, took in view.activity.slowest(stage, _MOST_UNITS)
        )
        found["Slowest"] = "; ".join(slowest)
        if any(rates := [bar.units for bar in view.activity.throughput(stage, _BARS)]):
            found["Throughput"] = f"{words.sparkline(rates)} up to {words.rate(max(rates))}"
    if any(found.values()):
        say()
        say(f'Stage "{stage}"' if stage else "Between stages", bold=True)
        facts({**found})


def _show_children(view: JobView, as_json: str) -> None:
    if not (children := view.children(0, _MOST_ROWS)):
        return
    rows = (
        (job_id, stage, *((job.state, counts(job.progress)) if job else ("not stored", "")))
        for stage, _, job_id, job in children
    )
    say()
    table(("CHILD", "OF STAGE", "STATE", "PROGRESS"), rows)
    if (count := view.count_children()) > len(children):
        say(f"These are {len(children)} of {count} children. For all their ids: {as_json}")


def _first(texts: list[str], most: int, between: str = ", ") -> str:
    more = [f"and {len(texts) - most} more"] if len(texts) > most else []
    return between.join([*texts[:most], *more])


def show_log(log: Iterable[dict[str, Any]], *, fold: bool) -> None:
    lines = log_text.lines(log, fold=fold)
    table(("SEQ", "AT", "KIND", "WHAT"), ((s, when(at), kind, text) for s, at, kind, text in lines))


def show_entry(entry: EntryReport) -> None:
    say(entry.diagnosis, fg="yellow", bold=True)
    say()
    facts(
        {
            "Id" if entry.task_log else "Job": entry.job_id,
            "Task": entry.task,
            entry.status.title(): when(entry.at),
            "Fingerprint": entry.fingerprint,
            "Input": as_text(entry.input) if entry.part in ("unit", "task") else None,
            "State": standing(entry) or None,
        }
    )
    if entry.changes:
        say()
        say("A patch has changed the input", bold=True)
        for line in change_lines(entry.changes):
            say(f"    {line}")
    for note in entry.notes:
        say()
        say(f"Note by {note.who}, {when(note.at)}", fg="cyan", bold=True)
        block(note.text)
    shown = ""
    for number, attempt in enumerate(entry.failures, 1):
        say()
        say(f"Attempt {number}: {circumstances(attempt)}", bold=True)
        if attempt.stack == shown and shown:
            block("The same stack.")
        else:
            block(attempt.stack or attempt.detail)
        if attempt.output is not None:
            block(f"Its output: {as_text(attempt.output)}")
        shown = attempt.stack
    if entry.failures and entry.failures[-1].logs:
        say()
        say("Last log lines", bold=True)
        block("\n".join(entry.failures[-1].logs))
