"""The little that lists and progress bars need to know of a job."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from lazaretto.model.events import Cause, Part, Place
from lazaretto.model.state import JobState, Phase, State, Trouble


class Derived(BaseModel):
    """Can be worked out again from the logs, so a field from a later release is safe to drop."""

    model_config = ConfigDict(frozen=True)


class Entry(Derived):
    """One row of the quarantine queue."""

    job_id: str
    task: str
    part: Part
    stage: str | None
    unit: int | None
    key: str | None
    cause: Cause
    attempts: int
    fingerprint: str
    detail: str
    at: datetime
    # Only a `parked` one holds its job up where it stands.
    status: Literal["parked", "deferred", "skipped"] = "parked"

    @property
    def place(self) -> Place:
        return Place(part=self.part, stage=self.stage, unit=self.unit, key=self.key)


class Progress(Derived):
    """`done` and `total` count the units of `stage`; `units_done` those of the whole job."""

    units_done: int = 0
    stage: str | None = None
    done: int = 0
    total: int | None = None


class Summary(Derived):
    id: str
    task: str
    state: State
    phase: Phase
    seq: int
    since: int
    created_at: datetime | None
    updated_at: datetime | None
    lease: str | None
    groups: list[str]
    progress: Progress
    skipped: int
    entries: list[Entry]


_STATUS: dict[object, str] = {"park": "parked", "defer": "deferred", "skip": "skipped"}


def _entry(state: JobState, trouble: Trouble) -> Entry:
    fields: dict[str, Any] = trouble.model_dump(
        include={"cause", "attempts", "fingerprint", "detail"}
    )
    fields |= trouble.place.model_dump(exclude={"last", "mark"}) | {
        "at": trouble.parked_at,
        "status": _STATUS[trouble.fate],
    }
    return Entry(job_id=state.id, task=state.task, **fields)


def entries(state: JobState) -> list[Entry]:
    """The one that holds the job up comes first."""
    parked = sorted(state.parked, key=lambda trouble: trouble.fate != "park")
    return [_entry(state, trouble) for trouble in parked]


def progress(state: JobState, name: str | None = None, total: int | None = None) -> Progress:
    name = name or state.stage
    stage = state.stages.get(name or "")
    if total is None and stage:
        total = stage.total
    done = stage.cursor.unit if stage else 0
    return Progress(units_done=state.units_done, stage=name, done=done, total=total)


def summarize(state: JobState) -> Summary:
    return Summary(
        id=state.id,
        task=state.task,
        state=state.name,
        phase=state.phase,
        seq=state.seq,
        since=state.since,
        created_at=state.created_at,
        updated_at=state.updated_at,
        lease=state.owner.lease if state.owner and state.phase == "running" else None,
        groups=state.groups,
        progress=progress(state),
        skipped=sum(len(stage.skipped) for stage in state.stages.values()),
        entries=entries(state),
    )
