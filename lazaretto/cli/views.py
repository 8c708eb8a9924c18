"""Logs and quarantine entries as a person reads them."""

from collections.abc import Iterable
from typing import Any

from lazaretto.cli.output import block, facts, say, table
from lazaretto.formatting import records as log_text
from lazaretto.formatting.changes import in_words
from lazaretto.formatting.text import as_text, when
from lazaretto.quarantine.advice import circumstances
from lazaretto.quarantine.reports import EntryReport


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
            entry.status.title(): when(entry.at),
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
