"""Jobs, logs and quarantine entries as a person reads them."""

from collections.abc import Iterable
from typing import Any

from lazaretto.cli.output import block, facts, say, table
from lazaretto.formatting import records as log_text
from lazaretto.formatting.changes import in_words
from lazaretto.formatting.text import as_text, when
from lazaretto.model.summary import Progress
from lazaretto.operations.reports import JobReport, request_line, reuse_line
from lazaretto.quarantine.advice import circumstances, pick
from lazaretto.quarantine.reports import EntryReport, diagnosis


def counts(progress: Progress) -> str:
    if progress.stage is None:
        return ""
    total = "?" if progress.total is None else progress.total
    unit = f" (this unit: {_of_unit(progress)})" if progress.unit_total else ""
    return f"{progress.stage} {progress.done}/{total}{unit}"


def _of_unit(progress: Progress) -> str:
    return f"{progress.unit_done:.10g} of {progress.unit_total:.10g}" if progress.unit_total else ""


def show_job(job: JobReport, command: str) -> None:
    facts(
        {
            "Job": job.id,
            "Task": job.task,
            "Goal": as_text(job.args) + (f" {as_text(job.kwargs)}" if job.kwargs else ""),
            "State": job.state,
            "Why": job.why,
            "Until": job.until and when(job.until),
            "Stage": job.current_stage,
            "This unit": _of_unit(job.progress),
            "Parent": job.parent,
            "Fork of": job.forked_from,
            "Redo of": job.redo_of,
            "Redone by": ", ".join(job.redone_by),
            "Created": when(job.created_at),
            "Worker": job.worker,
            "Units": f"{job.units_done} done" + (f", {job.skipped} skipped" if job.skipped else ""),
            "Spent": f"${job.usd:.4f}" if job.usd else None,
            "Saved": f"${job.usd_saved:.4f}" if job.usd_saved else None,
            "Last output": None
            if job.state == "succeeded" or job.last_output is None
            else as_text(job.last_output)[:2000],
            "Result": as_text(job.result)[:2000] if job.state == "succeeded" else None,
        }
    )
    if job.stages:
        say()
        rows = (
            (s.name, s.done, s.total, "yes" if s.finished else "no", ", ".join(s.skipped[:10]))
            for s in job.stages[-30:]
        )
        table(("STAGE", "DONE", "OF", "FINISHED", "SKIPPED"), rows)
    for stage in (stage for stage in job.stages[-30:] if stage.reused):
        say(reuse_line(stage))
    for stage in (stage for stage in job.stages if stage.children and not stage.finished):
        say(f'Stage "{stage.name}" waits for: {", ".join(stage.children[:10])}')
    for stage in (stage for stage in job.stages[-30:] if stage.notice):
        say(f'Stage "{stage.name}": {stage.notice}', fg="yellow")
    for request in job.requests[-20:]:
        say(request_line(request), fg="yellow")
    for entry in job.quarantine[:10]:
        say()
        say(diagnosis(entry), fg="yellow")
        say(f"  {command} quarantine show {pick(entry)}")


def show_log(log: Iterable[dict[str, Any]], *, fold: bool) -> None:
    lines = log_text.lines(log, fold=fold)
    table(("SEQ", "AT", "KIND", "WHAT"), ((s, when(at), kind, text) for s, at, kind, text in lines))


def show_entry(entry: EntryReport) -> None:
    say(entry.diagnosis, fg="yellow", bold=True)
    say()
    facts(
        {
            "Job": entry.job_id,
            "Task": entry.task,
            "Parked": when(entry.at),
            "Fingerprint": entry.fingerprint,
            "Input": as_text(entry.input) if entry.part == "unit" else None,
        }
    )
    if entry.changes:
        say()
        say("A patch has changed the input", bold=True)
        for line in in_words(entry.changes):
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
