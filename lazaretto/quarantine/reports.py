"""What operators are told about parked work: the same in Python, the CLI's JSON and Flower's."""

from datetime import datetime
from typing import Any

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.changes import FieldChange
from lazaretto.model.events import Cause, Evidence
from lazaretto.model.state import State
from lazaretto.model.summary import Derived, QuarantineEntry


class Attempt(Evidence):
    """One failed attempt's evidence, and the record that has it."""

    seq: int
    cause: Cause
    at: datetime


class Note(Derived):
    """A post-mortem, kept with a fingerprint."""

    fingerprint: str
    job_id: str
    who: str
    at: datetime
    text: str


class EntryReport(QuarantineEntry):
    """What `Quarantine.show` returns."""

    diagnosis: str
    input: Any
    failures: list[Attempt]
    notes: list[Note]
    # If the unit was patched: how `input` differs from the source's item.
    changes: list[FieldChange] = []


class Group(QuarantineEntry):
    """The oldest of `count` entries with one fingerprint."""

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


class Released(Derived):
    """What became of one entry or job that an action was meant for."""

    job_id: str
    stage: str | None = None
    unit: int | None = None
    key: str | None = None
    action: str
    dry_run: bool
    state: State | None = None
    refused: str | None = None
    # Seconds until it is sent to a worker.
    delay: float = 0
    # For a patch or an output: whether it was checked here. A worker checks it in any case.
    checked: bool = False
    # For a retry of a whole job: its other entries, and why any were left for a person.
    others: list["Released"] = []
    left: list[str] = []
    # Says so if nobody takes from the queue that the job was sent to.
    warning: str = ""
    # For a patch: how it changes the input that failed last.
    changes: list[FieldChange] = []


def released_meanwhile(job_id: str, action: str, dry_run: bool) -> Released:
    why = f"Job {job_id} was released meanwhile."
    return Released(job_id=job_id, action=action, dry_run=dry_run, refused=why)


def diagnosis(entry: QuarantineEntry) -> str:
    place = Masker().text(str(entry.place))
    times = "once" if entry.attempts == 1 else f"{entry.attempts} times"
    detail = " ".join(entry.detail.split())
    return f"{place[0].upper()}{place[1:]} failed {times} ({entry.cause}): {detail}"
