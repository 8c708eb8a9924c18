"""The words about an entry that the terminal, Flower and an export share."""

import shlex

from lazaretto.formatting.text import plain, size, when
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.reports import Attempt


def pick(entry: QuarantineEntry, *, bound: bool = False) -> str:
    """The words that choose `entry` on the command line. They come last.

    If `bound`, the command is refused once the entry has changed.
    """
    options = ["--token", entry.token] if bound else []
    if not bound and entry.stage and plain(entry.stage) == entry.stage:
        options += ["--stage", entry.stage]
    if not bound and entry.unit:
        options += ["--unit", str(entry.unit)]
    return _with_id(entry.job_id, options)


def _with_id(job_id: str, options: list[str]) -> str:
    words = [*options, "--", job_id] if job_id.startswith("-") else [job_id, *options]
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """A character that cannot be shown is spelt out, in the way that bash and zsh read."""
    if plain(word) == word:
        return shlex.quote(word)
    data = word.encode(errors="backslashreplace")
    spelt = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(spelt)}'"


def verbs(entry: QuarantineEntry) -> list[str]:
    """The actions that suit `entry` and need nothing more than a click, the likeliest first."""
    if entry.status == "skipped":
        return ["dismiss"]
    if entry.cause == "source_changed" and entry.part == "source":
        return ["retry", "accept", "restart", "cancel"]
    if entry.part == "function":
        return ["accept", "restart", "retry", "cancel"]
    if entry.part == "keys":
        return ["retry", "restart", "cancel"]
    return ["retry", "skip", "cancel"] if entry.part == "unit" else ["retry", "cancel"]


def next_commands(entry: QuarantineEntry, command: str = "lazaretto") -> list[str]:
    words = [] if entry.part in ("log", "delivery") else ["replay", "export"]
    words += [verb for verb in verbs(entry) if verb != "cancel"]
    if "skip" in words:
        words += ["patch --set FIELD=VALUE", "patch --input JSON", "supply --output JSON"]
    chosen = pick(entry, bound=True)
    lines = [f"{command} quarantine {verb} {chosen}" for verb in words]
    lines.append(f"{command} quarantine {verbs(entry)[0]} --fingerprint {entry.fingerprint}")
    if entry.status == "skipped":
        lines.insert(0, f"{command} redo {_with_id(entry.job_id, [])}")
    if "cancel" in verbs(entry):
        lines.append(f"{command} cancel {_with_id(entry.job_id, [])}")
    return lines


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
