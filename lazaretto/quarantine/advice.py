"""The words about an entry that the terminal, Flower and an export share."""

import shlex

from lazaretto.model.summary import Entry
from lazaretto.quarantine.reports import Attempt
from lazaretto.quarantine.text import size, when


def pick(entry: Entry, *, several: bool = False) -> str:
    """The words that choose `entry` on the command line. They come last."""
    unit = f"--unit {entry.unit} " if several else ""
    return f"{unit}{'-- ' if entry.job_id.startswith('-') else ''}{shlex.quote(entry.job_id)}"


def next_commands(entry: Entry, command: str = "lazaretto") -> list[str]:
    verbs = ["retry"] if entry.part == "log" else ["replay", "export", "retry"]
    if entry.part == "unit":
        verbs += ["skip", "patch --input JSON", "supply --output JSON"]
    lines = [f"{command} quarantine {verb} {pick(entry)}" for verb in verbs]
    return [
        *lines,
        f"{command} quarantine retry --fingerprint {entry.fingerprint}",
        f"{command} cancel {pick(entry)}",
    ]


def circumstances(attempt: Attempt) -> str:
    parts = [
        attempt.signal or attempt.cause,
        when(attempt.at),
        attempt.worker and f"on {attempt.worker}",
        attempt.seconds is not None and f"after {attempt.seconds:g} s",
        attempt.peak_memory and f"peak memory {size(attempt.peak_memory)}",
        attempt.version and f"code {attempt.version}",
    ]
    return ", ".join(str(part) for part in parts if part)


def group_verbs(entry: Entry) -> list[str]:
    """The actions that need nothing more than a click."""
    return ["retry", "skip", "cancel"] if entry.part == "unit" else ["retry", "cancel"]
