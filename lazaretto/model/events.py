"""What can happen to a job. Each event is stored as one record of its log.

A field that holds its default is left out when stored, so defaults are part of the format.
"""

import json
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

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
Outcome = Literal["succeeded", "failed", "cancelled"]
Part = Literal["unit", "source", "setup", "output", "code", "delivery", "log"]
Verb = Literal[
    "retry", "skip", "patch", "supply", "accept", "restart", "dismiss", "pause", "resume", "cancel"
]
OnPoison = Literal["park", "defer", "skip", "raise"]


class Value(BaseModel):
    # A field that we do not know comes from a later release, and may change what the rest means.
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Place(Value):
    """What a failure is charged to. For `code`, `stage` is the one that had last returned."""

    part: Part
    stage: str | None = None
    unit: int | None = None
    key: str | None = None
    # Set for a batch, which runs from `unit` to this one.
    last: int | None = None
    # Tells the item that failed from another that has since come to have its key.
    mark: str | None = None

    @property
    def id(self) -> str:
        # Not the number: that shifts when a source changes.
        return json.dumps([self.part, self.stage, self.key])

    def __str__(self) -> str:
        stage = f'stage "{self.stage}"'
        match self.part:
            case "unit" if self.last:
                return f"{stage}, units {self.unit} to {self.last}"
            case "unit" if self.key in (str(self.unit), self.stage):
                return f"{stage}, unit {self.unit}"
            case "unit":
                return f"{stage}, unit {self.unit} ({self.key})"
            case "source":
                return f"the source of {stage}, before unit {self.unit}"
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


class Owner(Value):
    lease: str
    run: str
    worker: str
    pid: int


class Wait(Value):
    """Ends after `seconds`, or when the job named by `job` has ended."""

    why: str
    seconds: float | None = None
    job: str | None = None


class Stored(Value):
    """A JSON value, in place or, if large, in an object named by its SHA-256."""

    value: Any = None
    blob: str | None = None


class Settled(Stored):
    unit: int
    key: str
    outcome: Literal["done", "skipped", "deferred"] = "done"
    # Only for the first unit after any that were set aside, as a landmark to find them by.
    mark: str | None = None


class Cursor(Value):
    """Units up to `unit` are settled, and the source named `source` goes on from `position`."""

    unit: int = 0
    source: str = ""
    position: Any = None


class Evidence(Value):
    detail: str
    error: str | None = None
    signal: str | None = None
    exit_code: int | None = None
    stack: str = ""
    frames: list[str] = []
    input: Any = None
    # What `verify` turned down.
    output: Any = None
    seconds: float | None = None
    peak_memory: int | None = None
    worker: str | None = None
    version: str | None = None
    logs: list[str] = []


class Created(Value):
    kind: Literal["created"] = "created"
    id: str
    task: str
    call: Call = Call()
    queue: str | None = None
    groups: list[str] = []
    expires: datetime | None = None
    why: str = ""
    wait: Wait | None = None


class Claimed(Value):
    kind: Literal["claimed"] = "claimed"
    owner: Owner
    policy: Policy = Policy()


class Intent(Value):
    """The owner is about to enter `place`: if its worker vanishes now, we know where."""

    kind: Literal["intent"] = "intent"
    place: Place
    policy: Policy = Policy()
    input: Any = None


class Checkpoint(Value):
    kind: Literal["checkpoint"] = "checkpoint"
    stage: str
    units: list[Settled] = []
    cursor: Cursor
    total: int | None = None
    sealed: bool = False
    # How many records straight before this one are plain checkpoints of the same stage.
    streak: int = 0


class Failure(Value):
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


class Released(Value):
    """The job left its owner and nothing was charged. A `suspect` goes on carefully.

    The units of `split`, a batch, are to run one at a time.
    """

    kind: Literal["released"] = "released"
    why: str
    suspect: bool = False
    split: Place | None = None


class Parked(Value):
    """A stage is through its source, and cannot be sealed until units set aside are seen to."""

    kind: Literal["parked"] = "parked"
    why: str


class Waiting(Value):
    """The job frees its worker. `lost` seconds count against the `retry_for` of `place`."""

    kind: Literal["waiting"] = "waiting"
    wait: Wait
    place: Place | None = None
    lost: float = 0


class Woken(Value):
    kind: Literal["woken"] = "woken"


class Action(Value):
    """What an operator did."""

    kind: Literal["action"] = "action"
    action: Verb
    who: str
    why: str = ""
    place: Place | None = None
    data: Stored | None = None
    # The note in the inbox that asked for this, which must not be carried out twice.
    request: str | None = None
    queue: str | None = None
    wait: Wait | None = None


class Ended(Value):
    kind: Literal["ended"] = "ended"
    outcome: Outcome
    result: Stored = Stored()
    why: str = ""
    unit_failed: bool = False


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
    | Checkpoint
    | Failure
    | Released
    | Parked
    | Waiting
    | Woken
    | Action
    | Ended
    | Delivered
    | Damaged,
    Field(discriminator="kind"),
]
