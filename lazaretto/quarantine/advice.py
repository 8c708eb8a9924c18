"""The words about an entry that the terminal, Flower and an export share."""

import shlex

from lazaretto.model.summary import Entry
from lazaretto.quarantine.reports import Attempt
from lazaretto.quarantine.text import size, when


def pick(entry: Entry, *, several: bool = False) -> str:
    """The words that choose `entry` on the command line. They come last."""
    unit = f"--unit {entry.unit} " if several else ""
    return f"{unit}{'-- ' if entry.job_id.startswith('-') else ''}{shlex.quote(entry.job_id)}"


def verbs(entry: Entry) -> list[str]:
    """The actions that suit `entry` and need nothing more than a click, the likeliest first."""
    if entry.status == "skipped":
        return ["dismiss"]
    if entry.cause == "source_changed" and entry.part == "source":
        return ["retry", "accept", "restart", "cancel"]
    return ["retry", "skip", "cancel"] if entry.part == "unit" else ["retry", "cancel"]


def next_commands(entry: Entry, command: str = "lazaretto") -> list[str]:
    words = [] if entry.part in ("log", "delivery") else ["replay", "export"]
    words += [verb for verb in verbs(entry) if verb != "cancel"]
    if "skip" in words:
        words += ["patch --input JSON", "supply --output JSON"]
    chosen = pick(entry, several=entry.status != "parked")
    lines = [f"{command} quarantine {verb} {chosen}" for verb in words]
    lines.append(f"{command} quarantine {verbs(entry)[0]} --fingerprint {entry.fingerprint}")
    return lines + [f"{command} cancel {pick(entry)}"] * ("cancel" in verbs(entry))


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
