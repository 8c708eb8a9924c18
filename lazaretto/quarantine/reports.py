"""What operators are told about parked work: the same in Python, the CLI's JSON and Flower's."""

import shlex
from datetime import datetime
from typing import Any

from pydantic import Field

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.changes import FieldChange
from lazaretto.formatting.text import plain, size, when
from lazaretto.model.events import Cause, Evidence
from lazaretto.model.state import State
from lazaretto.model.summary import Derived, QuarantineEntry


class Attempt(Evidence):
    """The evidence of one failed attempt. Long values are shortened, and secrets are masked.

    Attributes:
        seq: the number of its record in the job's log.
        cause: how it failed, such as `"exception"`, `"signal"` or `"timeout"`.
        at: when the failure was recorded.
        detail: the error's message, or a sentence on how the process ended.
        error: the name of the exception's type.
        signal: the name of the signal that killed the process.
        exit_code: the code that the process exited with.
        stack: the traceback, as text.
        frames: the innermost frames of your code. The first three go into the fingerprint.
        input: the unit's input.
        output: the output that `verify=` turned down.
        seconds: how long the attempt ran.
        peak_memory: the most memory that its process used, in bytes.
        worker: the worker that ran it.
        version: the version of the job's code.
        logs: the last lines that were logged before the failure.
    """

    seq: int
    cause: Cause
    at: datetime


class Note(Derived):
    """An operator's note on a failure, shown with every entry of the same fingerprint.

    Attributes:
        fingerprint: the failure's fingerprint.
        job_id: the id of the job that it was written for.
        who: who wrote it.
        at: when it was written.
        text: what it says.
    """

    fingerprint: str
    job_id: str
    who: str
    at: datetime
    text: str


class EntryReport(QuarantineEntry):
    """An entry with its evidence, as `Quarantine.show` returns it.

    It has all the fields of `QuarantineEntry` too.

    Attributes:
        diagnosis: what failed, how often and why, in one sentence.
        input: the input of the last attempt, shortened and with secrets masked.
        failures: the last 50 failed attempts, oldest first. Those before a retry are included.
        notes: the notes on this fingerprint, oldest first.
        changes: how a patch has changed the input, if there is one.
    """

    diagnosis: str
    input: Any
    failures: list[Attempt]
    notes: list[Note]
    changes: list[FieldChange] = []


class Group(QuarantineEntry):
    """The entries that have one fingerprint.

    Its other fields are those of the oldest, which is a `QuarantineEntry`.

    Attributes:
        count: how many entries there are.
        newest_at: when the newest went into quarantine.
    """

    count: int
    newest_at: datetime


class ErrorCount(Derived):
    """How many entries of a group have one error, and which is the oldest of them."""

    detail: str
    count: int
    job_id: str
    token: str


class GroupReport(Group):
    """A group with what was found in `examined` of its entries: all, or its oldest and newest."""

    examined: int
    # The commonest first.
    errors: list[ErrorCount]
    # For each action, how many it suits.
    actions: dict[str, int]


def _message(result: dict[str, Any]) -> str:
    unit = f', unit {result["unit"]} of stage "{result["stage"]}"' if result["unit"] else ""
    noun = "task" if result["task_log"] else "job"
    what = f"{result['action']} {noun} {result['job_id']}{unit}"
    if result["refused"]:
        return f"Refused: {result['refused']}"
    if result["dry_run"]:
        return f"Would {what}."
    if result["state"] == "running":
        return f"Requested: {what}. Its worker will carry it out."
    later = f" It goes on in {result['delay']:.1f} s." if result["delay"] else ""
    if result["action"] in ("patch", "supply", "answer") and not result["checked"]:
        later += " It could not be checked from here, so its worker will check it."
    return f"Recorded: {what}.{later}"


class Released(Derived):
    """The result of an action on one entry, job or review.

    Attributes:
        job_id: the job's id.
        stage: the entry's stage, or the review's name.
        unit: the number of the entry's unit.
        key: that unit's key.
        task_log: for a plain task, the id of the log that has its message.
        action: the action's name, such as `"retry"`.
        dry_run: if true, nothing was changed.
        state: the job's state after the call. `"running"` means that the action is stored as a
            request, which the job's worker has yet to carry out.
        refused: why the action was refused, or None if it was not.
        delay: the seconds until the job is sent to a worker.
        checked: whether a patched input, a supplied output or an answer was checked in this call.
            A worker checks it in any case.
        others: after a retry of a whole job, the results for its other entries.
        left: after a retry of a whole job, a sentence for each entry that was not retried.
        warning: likely mistakes, such as a `queue` that no worker takes from, or fields that a
            patch drops.
        changes: how a patch changes the input of the last attempt.
        message: what has become of the action, in a sentence.
    """

    job_id: str
    stage: str | None = None
    unit: int | None = None
    key: str | None = None
    task_log: str | None = None
    action: str
    dry_run: bool
    state: State | None = None
    refused: str | None = None
    delay: float = 0
    checked: bool = False
    others: list["Released"] = []
    left: list[str] = []
    warning: str = ""
    changes: list[FieldChange] = []
    message: str = Field(default_factory=_message)


def diagnosis(entry: QuarantineEntry) -> str:
    place = Masker().text(str(entry.place))
    times = "once" if entry.attempts == 1 else f"{entry.attempts} times"
    detail = " ".join(entry.detail.split())
    return f"{place[0].upper()}{place[1:]} failed {times} ({entry.cause}): {detail}"


def standing(entry: QuarantineEntry) -> str:
    """Say what Celery makes of a plain task that is in quarantine, or "" for a job."""
    if entry.dead_letter:
        return "Celery has given it up as failed. Its message is kept, to be sent again."
    held = "Its caller, chain and chord are waiting, and go on once it is retried."
    return held if entry.task_log else ""


def pick(entry: QuarantineEntry, *, bound: bool = False) -> str:
    """Return the words that choose `entry` on the command line. They come last.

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
    """Quote a word for bash and zsh, spelling out any character that cannot be shown."""
    if plain(word) == word:
        return shlex.quote(word)
    data = word.encode(errors="backslashreplace")
    spelt = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data)
    return f"$'{''.join(spelt)}'"


def verbs(entry: QuarantineEntry) -> list[str]:
    """Return the actions that suit `entry` and need only a click, the likeliest first."""
    if entry.task_log:
        return ["retry", "dismiss"]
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
    if entry.task_log:
        words += ["patch --set args.0=VALUE", "patch --set kwargs.NAME=VALUE"]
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
