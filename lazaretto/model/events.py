"""Defines what can happen to a job. Each event is stored as one record of its log.

A field that holds its default is left out when stored, so defaults are part of the format.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

Cause = Literal[
    "exception",
    "signal",
    "exit",
    "out_of_memory",
    "timeout",
    "worker_lost",
    "rejected",
    "outcome_unknown",
    "source_changed",
    "corrupt_log",
]
# Only a plain task is `released`: Celery has it again, and how it goes on is not recorded.
Outcome = Literal["succeeded", "failed", "cancelled", "released"]
Part = Literal[
    "unit", "source", "keys", "function", "setup", "output", "code", "delivery", "log", "task"
]
# Whom Celery has told, at most, that it has given a plain task up. It still waits for one of which
# it has told "nobody". "all" includes the task's errbacks, chain and chord.
Told = Literal["nobody", "caller", "all"]
Verb = Literal[
    "retry",
    "skip",
    "patch",
    "supply",
    "accept",
    "restart",
    "dismiss",
    "pause",
    "resume",
    "cancel",
    "answer",
]
OnPoison = Literal["park", "defer", "skip", "raise"]
# A flag that format 1 has stored, and that nothing reads or writes.
OfFormat1 = Annotated[bool, Field(exclude=True)]


class Value(BaseModel):
    """A stored object. It never changes."""

    # A field that we do not know comes from a later release, and may change what the rest means.
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Place(Value):
    """What a failure is charged to. For `code`, `stage` is the one that had last returned."""

    part: Part
    stage: str | None = None
    unit: int | None = None
    key: str | None = None
    # Set where any unit from `unit` to this one may be meant, as in a batch.
    last: int | None = None
    # A checksum of the item that failed. It tells that from another that has come to have its key.
    mark: str | None = None
    # The digest of that item, or of the code of a `function`; and how the unit got its key.
    digest: str = ""
    keyed: str = ""
    # For an item that is a file: its size and time of change.
    stamp: str = ""
    # The inner step that the unit was in. It has no part in `id`.
    step: str | None = None

    @property
    def id(self) -> str:
        # Not the number: that shifts when a source changes.
        return json.dumps([self.part, self.stage, self.key])

    def __str__(self) -> str:
        return f'{self._without_step()}, step "{self.step}"' if self.step else self._without_step()

    @property
    def within_stage(self) -> str:
        """Return a unit in words, for a reader who knows its stage."""
        return str(self).removeprefix(f'stage "{self.stage}", ')

    def _without_step(self) -> str:
        stage = f'stage "{self.stage}"'
        match self.part:
            case "unit" if self.last and self.last != self.unit:
                return f"{stage}, units {self.unit} to {self.last}"
            case "unit" if self.key in (None, str(self.unit), self.stage):
                return f"{stage}, unit {self.unit}"
            case "unit":
                return f"{stage}, unit {self.unit} ({self.key})"
            case "source":
                return f"the source of {stage}, before unit {self.unit}"
            case "keys":
                return f"the keys of {stage}"
            case "function":
                return f"the function of {stage}"
            case "setup":
                return f"the set-up of {stage}"
            case "output":
                return f"a stored output of {stage}"
            case "code":
                return f"the job's own code after {stage}" if self.stage else "the job's own code"
            case "delivery":
                return "the delivery of the result"
            case "log":
                return "the job's log"
            case "task":
                return "the task"


class Policy(Value):
    """The options that a verdict needs. Stored, because the judge may not have the job's code."""

    max_attempts: int = 3
    backoff_seconds: float = 1
    retry_for: float = 3600
    escalate_to: str | None = None
    on_poison: OnPoison = "park"
    max_poisoned: int = 10


class Call(Value):
    """Everything needed to send the job's message again, in the JSON dialect of Celery."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    options: dict[str, Any] = {}
    # The arguments that this JSON would change, stored as outputs are, by position or keyword.
    exact: dict[str, Any] = {}


class Masking(Value):
    """What a reader must know to mask a job's data as its code does, without having that code."""

    # The field names in `redact=`, and the positions of the arguments that are secrets by name.
    fields: list[str] = []
    secret_args: list[int] = []
    # Where `redact=` is a function, which no reader can call: the arguments as that shows them.
    shown: tuple[Any, Any] | None = None


class Owner(Value):
    """The run that has claimed a job, and the lease of its worker."""

    lease: str
    run: str
    worker: str
    pid: int


class Wait(Value):
    """Ends after `seconds`, or when the job named by `job` has ended.

    One for the `children` of a stage ends when they all have, or when one shard has gone wrong.
    """

    why: str
    seconds: float | None = None
    job: str | None = None
    children: str | None = None
    # The stage whose answer ends it sooner.
    review: str | None = None
    # The limit that holds the job back. A change of that limit ends the wait.
    limit: str | None = None
    # The name of a value that ends it sooner, once that has been sent to the job.
    sent: str | None = None
    # For a plain task: whether its message is `awaited` from the broker, or being `sent` to it.
    message: Literal["awaited", "sent"] | None = None


class Parent(Value):
    """The job and the stage that a child works for. `shard` counts from 0."""

    id: str
    stage: str
    shard: int | None = None
    # A short delegation: its cheap steps share checkpoints.
    short: bool = False
    # What the parent's options ask of a delegation: no unit twice, and its share of a budget.
    once: bool = False
    max_cost_usd: float | None = None


class Fork(Value):
    """Where a job was forked from: that job as it was at record `seq`, whose hash is `hash`."""

    id: str
    seq: int
    hash: str
    stage: str
    unit: int


class Stored(Value):
    """A JSON value, in place or, if large, in an object named by its SHA-256."""

    value: Any = None
    blob: str | None = None
    # Of the object's JSON, in bytes.
    size: int = 0
    # The object is a list that many units share, and this one's value has this index.
    item: int | None = None
    marked: OfFormat1 = False


class TaskMessage(Value):
    """A plain task's message as a worker received it."""

    task_id: str
    # All of it, as text in the JSON dialect of Celery, with the body's bytes in base64. As data,
    # a record could not hold every header: a file's name may have a lone surrogate.
    whole: Stored
    # A masked preview.
    headers: Any = None
    # Whether a failure of the task fails a chord, and whether it calls errbacks.
    in_chord: bool = False
    has_errbacks: bool = False


class Redo(Value):
    """Which job a redo is of. `plan` is a `RedoPlan`."""

    id: str
    plan: Stored


class Reused(Value):
    """Outputs that were not paid for again: how many from each job, and what they had cost."""

    jobs: dict[str, int] = {}
    usd: float = 0
    ms: float = 0

    @property
    def units(self) -> int:
        return sum(self.jobs.values())

    def plus(self, other: "Reused") -> "Reused":
        jobs = self.jobs | {job: self.jobs.get(job, 0) + n for job, n in other.jobs.items()}
        return Reused(jobs=jobs, usd=self.usd + other.usd, ms=self.ms + other.ms)


class Inputs(Value):
    """Units that have run under `reuse=`: their inputs' hashes by their keys, and their cost."""

    name: str
    hashes: Stored
    usd: float = 0
    ms: float = 0


class MadeFrom(Value):
    """What a stage's outputs were made from, other than their items."""

    # The digests of its `key=` function, and of the data that is bound to its own function.
    key: str = ""
    bound: str = ""
    # If anything in it is not idempotent: that of the globals and class attributes which it names.
    named: str = ""
    # If the stage is not idempotent: its function's name, by which it is known after a renaming.
    function: str = ""
    # The earlier maps whose outputs its units have read, however they reached them.
    read_by_units: list[str] = []
    # Those that the job's own code has read by now, and that no stage before this one lists.
    read_by_job: list[str] = []

    def with_reads_of(self, others: Iterable["MadeFrom"]) -> "MadeFrom":
        every = [self, *others]
        by_units = sorted({name for each in every for name in each.read_by_units})
        by_job = sorted({name for each in every for name in each.read_by_job})
        read = {"read_by_units": by_units, "read_by_job": by_job}
        return self.model_copy(update={"named": max(each.named for each in every), **read})


class Settled(Stored):
    """A unit that has an outcome, with its output if it is done."""

    unit: int
    key: str
    outcome: Literal["done", "skipped", "deferred"] = "done"
    # A checksum of its item: for an early unit, and for the first after any that were left out.
    mark: str | None = None
    # The digest of its item, as that was before the call.
    digest: str = ""


class Span(Stored):
    """Many units, all done. The value has the columns `outputs`, `digests`, `units` and `keys`.

    `units` is left out if they follow one another, and `keys` if each is its unit's number.
    """

    first: int
    last: int
    count: int


class Cursor(Value):
    """Units up to `unit` are settled, and the source named `source` goes on from `position`."""

    unit: int = 0
    source: str = ""
    position: Any = None
    # In a fork: so many entries after `position` are settled too, and the last has this key.
    skip: int = 0
    key: str | None = None
    marked: OfFormat1 = False


class Tried(Value):
    """What one call of a pilot has taken, for `count` units from the one numbered `unit`."""

    unit: int
    count: int = 1
    ms: float = 0
    # The time that the rate of a `Limit` takes to allow it.
    limit_ms: float = 0
    usd: float = 0
    # Masked previews of the stage's first inputs, by their units' keys.
    inputs: dict[str, Any] = {}


class Pilot(Value):
    """A stage has stopped after its first `units`. The other fields are for its forecast."""

    stage: str
    units: int
    total: int | None = None
    is_estimate: bool = False
    # How many calls run at once: in one process, and in all its shards.
    at_once: int = 1
    most_at_once: int = 1
    batch_size: int = 1
    # Its `Cost(usd=)`, and the job's budget.
    price: float | None = None
    budget: float | None = None


class Decision(Value):
    """What a unit has said by `decided()`."""

    unit: int
    step: str
    decision: str
    inputs_sha256: str
    at: datetime


class Access(Value):
    """What a unit has said by `accessed()`."""

    unit: int
    source: str
    mode: Literal["read", "write"]
    ids: list[str]
    at: datetime


class Audit(Value):
    """What units have said of themselves, and under a governed job, on whose authority."""

    governance: dict[str, str] = {}
    decisions: list[Decision] = []
    accesses: list[Access] = []


class Question(Value):
    """What a review puts before a person."""

    payload: Stored
    # The JSON Schema of the answer, if it has a type.
    shape: Any = None
    # Why the last answer was not taken.
    refused: str = ""


class Spending(Value):
    """An event that accounts for calls of the job's functions, whether or not they went well."""

    usd: float = 0
    audit: Audit | None = None


class FailedCall(Spending):
    """A call that went wrong. Many alike, with no success between them, are an outage."""

    # Its fingerprint, if it was recorded mid-run and an outage could be its cause.
    like: str = ""
    # The unit had failed before, while others went well. So it is no sign of an outage.
    again: bool = False


class Evidence(Value):
    """What is kept of one failed attempt, with secrets masked and long values shortened.

    Attributes:
        detail: what went wrong, in words.
        error: the name of the exception's type, if one was raised.
        signal: the name of the signal that killed the process, if one did.
        exit_code: the code with which the process exited, or that of a `SystemExit`.
        stack: the traceback or, after a crash or a timeout, the stack at that moment.
        frames: the innermost frames of your code, as `file:function`. The fingerprint uses them.
        input: a preview of the unit's input.
        output: a preview of the output, if `verify=` rejected it.
        seconds: how long the attempt ran.
        peak_memory: the most resident memory that was seen in use, in bytes.
        worker: the name of the worker that ran it.
        version: the version of the job's code there.
        logs: the run's last log lines, up to 20. Only the prefork pool keeps them.
    """

    detail: str
    error: str | None = None
    signal: str | None = None
    exit_code: int | None = None
    stack: str = ""
    frames: list[str] = []
    input: Any = None
    output: Any = None
    seconds: float | None = None
    peak_memory: int | None = None
    worker: str | None = None
    version: str | None = None
    logs: list[str] = []


class Created(Value):
    """A job's first record: all that is needed to send its message again."""

    kind: Literal["created"] = "created"
    id: str
    task: str
    call: Call = Call()
    queue: str | None = None
    groups: list[str] = []
    expires: datetime | None = None
    why: str = ""
    wait: Wait | None = None
    parent: Parent | None = None
    fork: Fork | None = None
    redo: Redo | None = None
    # For a fork or a redo of a job that was begun in an earlier format: that format.
    begun_in: int | None = None
    masking: Masking | None = None
    # The job pauses after so many units of its first map that has more.
    pilot: int | None = None
    # The log of a plain task begins only when that has failed. Its `call` is just a preview.
    message: TaskMessage | None = None
    failure: "Failure | None" = None


class Claimed(Value):
    """A run has become the owner. From here on, the one before it can add nothing."""

    kind: Literal["claimed"] = "claimed"
    owner: Owner
    policy: Policy = Policy()
    governed: bool = False
    # Said only if it differs from what the log has, as after a deploy.
    masking: Masking | None = None


class Intent(Value):
    """The owner is about to enter `place`: if its worker vanishes now, we know where."""

    kind: Literal["intent"] = "intent"
    place: Place
    policy: Policy = Policy()
    input: Any = None
    # The unit is not idempotent: from here on, only a person may have it run again.
    once: bool = False


class Spawned(Value):
    """A stage is handed to child jobs. Their logs are created after this record."""

    kind: Literal["spawned"] = "spawned"
    stage: str
    after: str | None = None
    children: list[str]
    total: int | None = None
    sharded: bool = False
    # The checksums of the first keys, which are dealt to the shards in turn.
    dealt: list[int] = []
    # An item's place is all that tells it from another, so every shard must see the same source.
    positional: bool = False
    # For a delegation: the first record of each child.
    calls: Stored | None = None
    # In a redo: the units that need no child, by their numbers, each as an `OldChild`.
    copies: Stored | None = None
    made_from: MadeFrom | None = None


class Commits(Value):
    """The owner is about to commit a stage's units in the user's database, ahead of the log.

    `name` is that of its rows there. With none, the log has all that was committed.
    """

    kind: Literal["commits"] = "commits"
    stage: str
    name: str = ""
    made_from: MadeFrom | None = None


class Failure(FailedCall):
    """One charged attempt together with its verdict, so that no crash can part the two."""

    kind: Literal["failure"] = "failure"
    place: Place
    cause: Cause
    evidence: Evidence
    fingerprint: str
    verdict: Literal["retry"] | OnPoison
    # The run never came to the stage in which the one before it had failed.
    strayed: bool = False
    wait: Wait | None = None
    queue: str | None = None
    # Other units that are not idempotent, and that the same death has cut short.
    beside: list["Failure"] = []
    # For a plain task: the run that failed, which must not be counted twice, and who knows of it.
    run: str = ""
    told: Told = "nobody"
    # How often Celery had retried it, if it has given it up.
    retries: int = 0

    @property
    def fails_verify(self) -> bool:
        """Return whether the unit's own output was turned down."""
        return self.evidence.error == "Unverified" and not self.place.step


class Requeued(Spending):
    """The job left its owner and nothing was charged. A `suspect` goes on carefully.

    One of the units of `split` may be why. They are to run apart, with nothing unsaved.
    """

    kind: Literal["released"] = "released"
    why: str
    suspect: bool = False
    # Its process or its worker died, and what was unsaved is lost.
    died: bool = False
    # Its worker fell silent, and may yet be running.
    lost: bool = False
    # One more lost worker would poison the place that it has come to, so it needs one to itself.
    alone: bool = False
    split: Place | None = None
    # The stage that has unwound the job, so that a unit of it gets a fresh start.
    stage: str | None = None


class Parked(Value):
    """A stage is through its source, and cannot finish until the units left out are seen to."""

    kind: Literal["parked"] = "parked"
    why: str


class Waiting(FailedCall):
    """The job frees its worker or, mid-run, a unit is put off.

    `lost` seconds count against the `retry_for` of `place`.
    """

    kind: Literal["waiting"] = "waiting"
    wait: Wait
    place: Place | None = None
    lost: float = 0
    question: Question | None = None
    # The stage in which nothing can run for now, where no single place is why.
    stage: str | None = None


class Halved(FailedCall):
    """A batch has raised, and is tried again in two halves. No attempt is used."""

    kind: Literal["halved"] = "halved"
    place: Place
    why: str


class SecondTry(Value):
    """A unit that was left out during an outage is released for one more attempt."""

    kind: Literal["second_try"] = "second_try"
    place: Place


def _with_kind(event: Any) -> dict[str, Any]:
    return {"kind": event.kind, **event.model_dump(exclude_defaults=True)}


# What an owner records of a unit without giving the job up.
MidRunEvent = Annotated[
    Failure | Waiting | Halved | SecondTry | Intent,
    Field(discriminator="kind"),
    PlainSerializer(_with_kind),
]


class InnerProgress(Spending):
    """Something that a running unit has stored, with what it had last said by `progress()`."""

    place: Place
    data: Stored
    told: tuple[float, float] | None = None
    # See `MadeFrom.read_by_units`. A later attempt does not read them again.
    read: list[str] = []


class Saved(InnerProgress):
    """A unit, or one of its inner steps, has saved how far it has come."""

    kind: Literal["saved"] = "saved"


class StepDone(InnerProgress):
    """An inner step has its output."""

    kind: Literal["step"] = "step"


class StepPutOff(Value):
    """An inner step that is not idempotent has raised `RetryLater`, and so may run again."""

    kind: Literal["step_put_off"] = "step_put_off"
    place: Place


InnerEvent = Annotated[
    Saved | StepDone | StepPutOff | Intent,
    Field(discriminator="kind"),
    PlainSerializer(_with_kind),
]


class Inner(Value):
    """What has happened inside units that are still running. The owner stays the owner."""

    kind: Literal["inner"] = "inner"
    events: list[InnerEvent]


class Checkpoint(Spending):
    """Outcomes of units of one stage, and the cursor from which the stage goes on."""

    kind: Literal["checkpoint"] = "checkpoint"
    stage: str
    # In a stage's first record: the stage before it in the job's code, or "" for none.
    after: str | None = None
    # The units that the cursor has now passed, in one form or the other.
    units: list[Settled] = []
    span: Span | None = None
    # Units that are done before their turn. They are listed again when the cursor passes them.
    early: list[Settled] = []
    cursor: Cursor
    total: int | None = None
    # The stage is finished.
    sealed: bool = False
    # How many records straight before this one are plain checkpoints of the same stage.
    streak: int = 0
    # How long these units took, the write before this one, and a set-up that ran before them.
    ms: float = 0
    write_ms: float = 0
    setup_ms: float = 0
    # Checkpoints that come before this one and share its record: of steps, turns or this stage.
    steps: list["Checkpoint"] = []
    # Units that failed beside the one that is about to be charged, and are to run alone.
    split: Place | None = None
    # A suspect is not yet past all the units that may have been running when its worker was lost.
    wary: bool = False
    # The work was done by another job, a shard or the one that this is a fork of.
    copied: bool = False
    # Said once in a stage: what operators should know of it, such as why nothing is reused.
    notice: str = ""
    # What happened to units of this stage before these outcomes. The owner stays the owner.
    in_place: list[MidRunEvent] = []
    # Those of its units that have another job's output, and those whose own is for others to take.
    reused: Reused = Reused()
    inputs: Inputs | None = None
    # Said whenever it has changed.
    made_from: MadeFrom | None = None
    # The idempotency keys that a redo could not work out, by their units' keys. And in a redo,
    # the keys of the units whose output was not copied from the original's unit with that key.
    idempotency_keys: Stored | None = None
    ran: Stored | None = None
    runs_whole: OfFormat1 = False
    # The keys of the units whose inline child has gone on without a unit of its own.
    incomplete: list[str] = []
    # For a delegation: the child jobs behind these units that skipped units, each with how many.
    skipped_by_children: dict[str, int] = {}
    # In a pilot: the calls behind these outcomes.
    tried: list[Tried] = []

    @property
    def parts(self) -> list["Checkpoint"]:
        return [*self.steps, self]

    @property
    def is_only_mid_run(self) -> bool:
        """Return whether this holds only mid-run events and settles nothing, so is no progress."""
        settles = self.units or self.span or self.early or self.sealed
        return bool(self.in_place) and not settles


class Woken(Value):
    """A wait is over, and the job is queued."""

    kind: Literal["woken"] = "woken"
    # How many units its shards have done, for the progress shown until their outputs are merged.
    done: int = 0
    # The review whose time is up.
    review: str | None = None


class Action(Value):
    """What an operator did."""

    kind: Literal["action"] = "action"
    action: Verb
    who: str
    why: str = ""
    place: Place | None = None
    data: Stored | None = None
    # The item in the inbox that asked for this, which must not be carried out twice.
    request: str | None = None
    queue: str | None = None
    wait: Wait | None = None
    # A pause for `max_cost_usd`. Resuming allows as much again.
    over_budget: bool = False
    # For a resume: the dollars that the job may spend from here on, in place of that.
    budget: float | None = None
    # A pause after a pilot. And for the resume of one: how many units a further pilot has.
    pilot: Pilot | None = None
    more_units: int | None = None
    # A patch whose data has new values for some fields of the input, by their paths.
    partial: bool = False
    # More places that the same was done to.
    more: list[Place] = []
    # For the patch of a plain task: its message with the new arguments.
    message: TaskMessage | None = None

    @property
    def places(self) -> list[Place]:
        return [self.place, *self.more] if self.place else []


class Refusal(Value):
    """An operator's request was accepted while the job ran, and could not be carried out."""

    kind: Literal["refused"] = "refused"
    request: str
    action: Verb
    who: str
    why: str = ""
    place: Place | None = None
    detail: str


class Ended(Spending):
    """The job has its result or has failed. `Delivered` follows."""

    kind: Literal["ended"] = "ended"
    outcome: Outcome
    result: Stored = Stored()
    why: str = ""
    unit_failed: bool = False
    # The one in which `Fail` was raised.
    stage: str | None = None


class Delivered(Value):
    """Celery has the ending: the result is stored and the callbacks are sent."""

    kind: Literal["delivered"] = "delivered"


class Damaged(Value):
    """Parks the job as it was after record `sound`. Records between that and this are void."""

    kind: Literal["damaged"] = "damaged"
    sound: int
    detail: str


Event = Annotated[
    Created
    | Claimed
    | Intent
    | Inner
    | Checkpoint
    | Spawned
    | Commits
    | Failure
    | Requeued
    | Parked
    | Waiting
    | Woken
    | Action
    | Refusal
    | Ended
    | Delivered
    | Damaged,
    Field(discriminator="kind"),
]


def stage_of(event: Spending) -> str | None:
    """Return the stage whose calls an event accounts for, if it names one."""
    place = getattr(event, "place", None) or getattr(event, "split", None)
    return place.stage if place else getattr(event, "stage", None)


def spendings(event: Event) -> Sequence[Spending]:
    """Return all that one record holds which accounts for calls, in order."""
    if isinstance(event, Checkpoint):
        found = (each for part in event.parts for each in (*part.in_place, part))
        return [each for each in found if isinstance(each, Spending)]
    held = event.events if isinstance(event, Inner) else [event]
    return [each for each in held if isinstance(each, Spending)]


def within(event: Event) -> Sequence[Event | MidRunEvent | InnerEvent]:
    """Return all that one record tells of, in order: the events that it holds, and itself."""
    if isinstance(event, Failure):
        return [event, *event.beside]
    if isinstance(event, Created) and event.failure:
        return [event, event.failure]
    if isinstance(event, Inner):
        return event.events
    if not isinstance(event, Checkpoint):
        return [event]
    held = [each for part in event.parts for each in part.in_place]
    return held if all(part.is_only_mid_run for part in event.parts) else [*held, event]


def failures_in(event: Event) -> list[Failure]:
    return [each for each in within(event) if isinstance(each, Failure)]


def raised_in(event: Event) -> Failure:
    """Return a copy of the record's failure that the job's code is to meet as an exception."""
    failure = next(each for each in failures_in(event) if each.verdict == "raise")
    return failure.model_copy(update={"beside": []})


def fingerprint(task: str, place: Place, cause: Cause, evidence: Evidence) -> str:
    """Return a hash that is the same for two failures that come from the same bug.

    It leaves out messages and line numbers, which hold ids and change with every edit.
    """
    kind = evidence.error or evidence.signal
    parts = [task, place.part, place.stage, cause, kind, evidence.frames[:3]]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
