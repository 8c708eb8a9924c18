"""The little that lists and progress bars need to know of a job."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_serializer

from lazaretto.model.events import Cause, Outcome, Parent, Part, Place
from lazaretto.model.parts import PlaceFailures, Stage
from lazaretto.model.state import JobState, Phase, State


class Derived(BaseModel):
    """Can be worked out again from the logs, so a field from a later release is safe to drop."""

    model_config = ConfigDict(frozen=True)


def _token(entry: dict[str, Any]) -> str:
    parts = [entry.get(name) for name in ("job_id", "shard", "part", "stage", "key")]
    text = json.dumps([*parts, entry["at"].timestamp() if "at" in entry else 0])
    return hashlib.sha256(text.encode()).hexdigest()[:10]


class QuarantineEntry(Derived):
    """One entry in quarantine: a parked job, a skipped or deferred unit, or a plain task.

    Attributes:
        job_id: the Celery task id of the job, or of the plain task.
        task: its task name.
        part: what failed: a `"unit"`, a stage's `"source"`, `"keys"` or `"setup"`, its
            `"function"` under `reuse=`, a stored `"output"`, the job's own `"code"`, the
            `"delivery"` of its result, its `"log"`, or a plain `"task"`.
        stage: the stage's name. For `"code"`, it is the last stage before the failure, if any.
        unit: the unit's number in its stage, from 1. For `"source"`, the unit that was to be read.
        key: the unit's key.
        cause: how the last attempt failed, such as `"exception"`, `"signal"` or `"timeout"`.
        attempts: how many attempts were used.
        fingerprint: the same for all failures that look like the same bug.
        detail: the last failure's message, with secrets masked.
        at: when it entered quarantine.
        status: `"parked"` has stopped the job. `"deferred"` stops it once the stage's other units
            are done. `"skipped"` does not stop it.
        shard: the id of the shard that ran the unit, if the stage has shards.
        step: the inner step that the unit was in, if any.
        task_log: for a plain task, the id of the log that has its message.
        dead_letter: whether it is a plain task that Celery has given up, and not one that is held.
        token: identifies this stay in quarantine. Pass it to an action, and that is refused if
            someone else has released the entry meanwhile.
    """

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
    status: Literal["parked", "deferred", "skipped"] = "parked"
    shard: str | None = None
    step: str | None = None
    task_log: str | None = None
    dead_letter: bool = False
    # Worked out anew when an entry is read, so Redis holds the same for every release.
    token: str = Field(default_factory=_token, exclude=True)

    @property
    def log_id(self) -> str:
        """The id of the log that holds the failure: as a rule, the job's own."""
        return self.shard or self.task_log or self.job_id

    @property
    def place(self) -> Place:
        """What failed. As text it reads like `stage "resize", unit 40`."""
        return Place(part=self.part, stage=self.stage, unit=self.unit, key=self.key, step=self.step)


class WaitingJob(Derived):
    """A job that stays as it is until a person acts, and has no new entry to say so."""

    job_id: str
    # That of the shard, if it is one that waits.
    log_id: str
    task: str
    status: Literal["over_budget", "pilot", "review", "parked"]
    stage: str | None
    detail: str
    # The record with which the wait began, and its time.
    seq: int
    at: datetime

    @property
    def sentence(self) -> str:
        if self.status == "review":
            return f"Job {self.job_id} waits for a person: {self.detail}."
        state = "parked" if self.status == "parked" else "paused"
        return f"Job {self.job_id} is {state}: {self.detail}."


# What people are told of.
News = QuarantineEntry | WaitingJob
NEWS: TypeAdapter[News] = TypeAdapter(News)


class Progress(Derived):
    """How far a job has come.

    Attributes:
        units_done: how many units have an output, in all stages.
        stage: the current stage. None before the first, and between two.
        done: how many of that stage's units are done or skipped.
        total: how many units that stage has, if that is known.
        unit_done: how far the running unit is, as it last told `current_unit().progress()`.
        unit_total: the total that it gave. Both are None, and left out of JSON, unless it has.
    """

    units_done: int = 0
    stage: str | None = None
    done: int = 0
    total: int | None = None
    unit_done: float | None = None
    unit_total: float | None = None

    @model_serializer
    def _as_dict(self) -> dict[str, Any]:
        fields = dict(vars(self))
        if self.unit_total is None:
            del fields["unit_done"], fields["unit_total"]
        return fields

    @property
    def with_fraction(self) -> float:
        """`done`, plus the finished fraction of the running unit."""
        return self.done + ((self.unit_done or 0) / self.unit_total if self.unit_total else 0)

    def between_stages(self) -> "Progress":
        """A copy with no stage, since a finished one would look as if the job were done."""
        return Progress(units_done=self.units_done)


class Running(Derived):
    """What a job is doing now: a unit, or anything else that takes a while.

    Attributes:
        what: in words, such as `unit 40` or `the set-up of stage "resize"`.
        unit: the unit's number, if it is a unit.
        since: when it began. None for a unit that shares its checkpoint and runs on its own.
    """

    what: str
    unit: int | None
    since: datetime | None


class Summary(Derived):
    """A job in a few fields. Each row in Redis holds one."""

    id: str
    task: str
    state: State
    phase: Phase
    seq: int
    # Of that record. It is empty for damage that no worker has recorded yet.
    hash: str = ""
    since: int
    created_at: datetime | None
    updated_at: datetime | None
    lease: str | None
    groups: list[str]
    progress: Progress
    skipped: int
    entries: list[QuarantineEntry]
    claimed: bool = False
    in_review: bool = False
    waits_for_person: WaitingJob | None = None
    waits_for_limit: str | None = None
    # Lists read thousands of summaries, and a factory is quicker than a default that is copied.
    failures: dict[str, int] = Field(default_factory=dict)
    queue: str | None = None
    parent: Parent | None = None
    # The jobs that have a say in this summary, which `with_children` gives them.
    children: list[str] = Field(default_factory=list)
    # For each unfinished stage that has shards or children: how many of their skips `skipped` has.
    skips_taken_over: dict[str, int] = Field(default_factory=dict)
    # Whether it will stay as it is until a person sees to the quarantine.
    stuck: bool = False
    # Whether it is paused after a pilot: its own, or that of its shards or children.
    is_after_pilot: bool = False
    usd: float = 0
    # Set for the log of a plain task.
    task_id: str = ""

    @property
    def is_shard(self) -> bool:
        return self.parent is not None and self.parent.shard is not None

    @property
    def is_listed(self) -> bool:
        return not (self.is_shard or self.task_id)


ENDINGS = get_args(Outcome)
STATUS_OF_VERDICT: dict[object, str] = {"park": "parked", "defer": "deferred", "skip": "skipped"}


def by_creation(job: Summary) -> tuple[datetime, str]:
    """Return the key for sorting jobs, oldest first. One with no first record has no date."""
    return job.created_at or datetime.min.replace(tzinfo=UTC), job.id


def entry_of(state: JobState, failed: PlaceFailures) -> QuarantineEntry:
    fields: dict[str, Any] = failed.model_dump(
        include={"cause", "attempts", "fingerprint", "detail"}
    )
    fields |= failed.place.model_dump(exclude={"last", "mark"}) | {
        "at": failed.parked_at,
        "status": STATUS_OF_VERDICT[failed.fate],
    }
    return QuarantineEntry(**whose_entry(state), **fields)


def whose_entry(state: JobState) -> dict[str, Any]:
    """Return the fields that say of which job, shard or plain task an entry is."""
    return {
        "job_id": state.public_id,
        "task": state.task,
        "shard": state.id if state.is_shard else None,
        "task_log": state.id if state.task_id else None,
        "dead_letter": state.told != "nobody",
    }


def entries(state: JobState) -> list[QuarantineEntry]:
    """Return a job's own entries. The one that holds the job up comes first."""
    parked = sorted(state.parked, key=lambda failed: failed.fate != "park")
    # Under `transaction=`, a run has yet to look whether the unit had committed after all.
    is_sure = state.phase == "quarantined"
    return [entry_of(state, failed) for failed in parked if is_sure or failed.fate != "park"]


def progress(state: JobState, name: str | None = None, total: int | None = None) -> Progress:
    name = name or state.stage
    stage = state.stages.get(name or "")
    if total is None and stage:
        total = stage.total
    done = 0
    unmerged = 0
    if stage and state.is_shard:  # its cursor passes the other shards' units too
        done = stage.done + len(stage.skipped) + len(stage.early)
    elif stage:
        unmerged = 0 if stage.sealed else max(0, stage.done_by_shards - stage.cursor.unit)
        # The cursor has passed deferred units too, which are still to be done.
        passed = stage.cursor.unit
        settled = passed if stage.sealed else min(passed, stage.done + len(stage.skipped))
        done = settled + len(stage.early) + unmerged
    total = total and max(total, done)  # The source may have grown since it was counted.
    return Progress(units_done=state.units_done + unmerged, stage=name, done=done, total=total)


def of_own_units(state: JobState, found: Progress) -> Progress:
    """Give a shard its own total, known only at its end, in place of the whole source's."""
    if not state.is_shard:
        return found
    stage = state.stages.get(found.stage or "")
    return found.model_copy(update={"total": found.done if stage and stage.sealed else None})


def _with_unit_progress(state: JobState) -> Progress:
    """Return the progress, with that of the first unit which has told of its own."""
    open_units = (each for each in state.inside.values() if not state.failures_at(each.place).fate)
    if not (saved := next((each for each in open_units if each.told), None)) or not saved.told:
        found = progress(state, state.ending.stage if state.ending else state.current_stage)
        is_past = found.stage in state.stages and state.stages[found.stage].sealed
        return (
            found.between_stages()
            if is_past and state.name == "running" and not state.is_shard
            else found
        )
    told = {"unit_done": saved.told[0], "unit_total": saved.told[1]}
    return progress(state, saved.place.stage).model_copy(update=told)


def _waiting_job(state: JobState) -> WaitingJob | None:
    status: Any
    if state.phase == "paused" and state.pause and state.pause.over_budget:
        status, detail, seq = "over_budget", state.pause.why, state.since
    elif state.finished_pilot and state.pause:
        status, detail, seq = "pilot", state.pause.why, state.since
    elif state.phase == "waiting" and state.wait and (review := state.open_review):
        status, detail, seq = "review", state.wait.why, review.asked
    elif state.phase == "quarantined" and not any(each.fate == "park" for each in state.parked):
        status, detail, seq = "parked", state.why_parked or "it has deferred units", state.since
    else:
        return None
    assert state.since_at
    return WaitingJob(
        job_id=state.public_id,
        log_id=state.id,
        task=state.task,
        status=status,
        stage=state.current_stage,
        detail=detail,
        seq=seq,
        at=state.since_at,
    )


def _children_that_show(stage: Stage) -> list[str]:
    """Return a stage's shards or children: all until it ends, and then if they skipped units."""
    if not stage.sealed or (stage.sharded and stage.skipped):
        return stage.children
    return [*stage.skipped_by_children]


def summarize(state: JobState, *, with_entries: bool = True) -> Summary:
    """Return the summary of a job by its own log. `with_children` adds what their logs say."""
    stages = state.stages.values()
    return Summary(
        id=state.id,
        task=state.task,
        state=state.name,
        phase=state.phase,
        seq=state.seq,
        hash=state.hash,
        since=state.since,
        created_at=state.created_at,
        updated_at=state.updated_at,
        lease=state.owner.lease if state.owner and state.phase == "running" else None,
        groups=state.groups,
        progress=of_own_units(state, _with_unit_progress(state)),
        skipped=sum(len(each.skipped) + sum(each.skipped_by_children.values()) for each in stages),
        entries=entries(state) if with_entries else [],
        failures=dict(state.failures),
        queue=state.queue,
        in_review=state.open_review is not None,
        waits_for_person=_waiting_job(state),
        waits_for_limit=state.wait.limit if state.wait else None,
        claimed=state.owner is not None,
        parent=state.parent,
        children=[child for stage in stages for child in _children_that_show(stage)],
        skips_taken_over={
            name: len(stage.skipped) if stage.sharded else sum(stage.skipped_by_children.values())
            for name, stage in state.stages.items()
            if stage.children and not stage.sealed
        },
        stuck=state.phase == "quarantined",
        is_after_pilot=state.finished_pilot is not None,
        usd=state.usd,
        task_id=state.task_id,
    )


def with_children(job: Summary, children: Sequence[Summary]) -> Summary:
    """Return a job as operators see it, with what its shards and children parked, skipped and did.

    `children` are the summaries of `job.children`, each with its own children added already.
    """
    by_stage = defaultdict[str | None, list[Summary]](list)
    found = [*job.entries]
    for child in children:
        # A redo also names the children whose results it has copied, which stay the original's.
        if child.parent and child.parent.id == job.id:
            by_stage[child.parent.stage].append(child)
            found += child.entries
    skips = {
        name: max(taken, sum(child.skipped for child in by_stage[name]))
        for name, taken in job.skips_taken_over.items()
    }
    changes: dict[str, Any] = {
        "entries": sorted(found, key=lambda entry: entry.status != "parked"),
        "skipped": job.skipped + sum(skips.values()) - sum(job.skips_taken_over.values()),
        "skips_taken_over": skips,
    }
    now = by_stage[job.progress.stage]
    done = sum(c.progress.done if c.is_shard else c.state == "succeeded" for c in now)
    if (more := done - job.progress.done) > 0:
        counts = {"done": done, "units_done": job.progress.units_done + more}
        changes["progress"] = job.progress.model_copy(update=counts)
    if job.state == "waiting" and (unfinished := [c for c in now if c.state not in ENDINGS]):
        changes["stuck"] = all(child.stuck for child in unfinished)
        changes["state"] = _state_of_parent(unfinished)
        is_held = all(child.is_after_pilot or child.stuck for child in unfinished)
        changes["is_after_pilot"] = is_held and changes["state"] == "paused"
    return job.model_copy(update=changes)


def _state_of_parent(unfinished: list[Summary]) -> State:
    """Return the state to show for a job that waits for these shards or children.

    It is paused if only a resume can move any of them. Shards are parts of the job, so it also runs
    and is quarantined with them. A child is a job of its own, which its parent is waiting for.
    """
    states = {child.state for child in unfinished}
    if "paused" in states and all(child.stuck or child.state == "paused" for child in unfinished):
        return "paused"
    if not unfinished[0].is_shard:
        return "waiting"
    if states == {"quarantined"}:
        return "quarantined"
    return "running" if "running" in states else "waiting"
