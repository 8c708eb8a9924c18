"""What operators are told about jobs: the same in Python, the CLI's JSON and Flower's."""

from datetime import datetime
from typing import Any, Literal

from lazaretto.evidence.masking import Masker
from lazaretto.model.events import Cause, Evidence
from lazaretto.model.state import State
from lazaretto.model.summary import Derived, Progress, QuarantineEntry


class JobRow(Derived):
    id: str
    task: str
    state: State
    units_done: int
    result: Any = None
    skipped: int
    progress: Progress
    created_at: datetime | None
    updated_at: datetime | None


class StageReport(Derived):
    name: str
    done: int
    total: int | None
    finished: bool
    skipped: list[str]
    # Its shards, or the jobs that it waits for.
    children: list[str]
    # What to know of its source, such as an encoding that was guessed.
    notice: str = ""


class Request(Derived):
    """An action that was accepted while the job ran. One that is done is only in the log."""

    status: Literal["pending", "refused"]
    action: str
    who: str
    why: str
    stage: str | None
    unit: int | None
    # Why it was refused.
    detail: str = ""


class JobReport(JobRow):
    # Masked and shortened, like all evidence.
    args: Any
    kwargs: Any
    # Why it waits, failed or was cancelled.
    why: str
    worker: str | None
    queue: str | None
    # The last record that this takes in.
    seq: int
    stages: list[StageReport]
    finished_stages: list[str]
    current_stage: str | None
    last_output: Any
    forked_from: str | None
    quarantine: list[QuarantineEntry]
    usd: float
    parent: str | None
    # Whether it or the jobs that it waits for can go no further without triage.
    stuck: bool
    # All that are pending, and the last few that were refused.
    requests: list[Request] = []


class Attempt(Evidence):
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
    diagnosis: str
    input: Any
    failures: list[Attempt]
    notes: list[Note]


class Group(QuarantineEntry):
    """The oldest of `count` entries with one fingerprint."""

    count: int
    newest_at: datetime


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


def released_meanwhile(job_id: str, action: str, dry_run: bool) -> Released:
    why = f"Job {job_id} was released meanwhile."
    return Released(job_id=job_id, action=action, dry_run=dry_run, refused=why)


def diagnosis(entry: QuarantineEntry) -> str:
    place, times = (
        Masker().text(str(entry.place)),
        "once" if entry.attempts == 1 else f"{entry.attempts} times",
    )
    detail = " ".join(entry.detail.split())
    return f"{place[0].upper()}{place[1:]} failed {times} ({entry.cause}): {detail}"
