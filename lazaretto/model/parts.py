"""The parts of a job's state."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from lazaretto.model import events as ev


class Folded(BaseModel):
    """A part of the state. Only `JobState.apply` changes it, and snapshots store it."""

    model_config = ConfigDict(extra="forbid", serialize_by_alias=True)
    # Pydantic's checks nothing here, and would be a tenth of what a checkpoint costs.
    __setattr__ = object.__setattr__


class Stage(Folded):
    """How far one stage has come. Its outputs stay in the log."""

    # Its checkpoints lie between these two records.
    first: int
    last: int
    cursor: ev.Cursor = ev.Cursor()
    done: int = 0
    skipped: dict[str, int] = {}
    incomplete: list[str] = []
    # Units that were set aside and done after all, each with the record that has its output.
    late: dict[int, int] = {}
    # The keys of units past the cursor that are done, each with the record that has its output.
    early: dict[str, int] = {}
    # As `early`, for those whose outputs were dropped because the items had moved.
    displaced: dict[str, int] = {}
    # The record that handed it to child jobs, and their ids. Only shards' stay once it is sealed.
    spawned: int = 0
    children: list[str] = []
    sharded: bool = False
    done_by_shards: int = 0
    # Of the children whose results it has taken: those that skipped units, each with how many.
    skipped_by_children: dict[str, int] = {}
    # The record with the output that was saved last.
    latest: int = 0
    total: int | None = None
    sealed: bool = False
    # Whether an operator has accepted a change of the source, and the cursor is from before it.
    accepted: bool = False
    misaligned: bool = False
    marked: ev.OfFormat1 = False
    notice: str = ""
    made_from: ev.MadeFrom = ev.MadeFrom()
    # The outputs that came from other jobs; and the names under which it has shared its own.
    reused: ev.Reused = ev.Reused()
    shared_as: list[str] = []

    @property
    def kind(self) -> str:
        """A review and a single delegation are steps too."""
        if self.cursor.source in ("step", "loop", "sleep", "wait"):
            return self.cursor.source
        return "map"


class Review(Folded):
    """One that has been asked for, and whose answer is in no checkpoint yet."""

    stage: str
    asked: int
    # The record that has answered it, or that says that its time is up.
    answered: int = 0
    timed_out: bool = False


class PlaceFailures(Folded):
    """A place that the job has not got past."""

    place: ev.Place
    attempts: int = 0
    put_off: int = 0
    put_off_seconds: float = 0
    failures: list[int] = []
    cause: ev.Cause = "exception"
    detail: str = ""
    fingerprint: str = ""
    # What became of it once it was poisoned, until an operator releases it.
    fate: ev.OnPoison | None = None
    parked_at: datetime | None = None
    # For a unit that its stage has gone on without: the cursor from which to find it again.
    before: ev.Cursor | None = None
    # The mark of the item that failed; and how far off the next one that was done is, and its mark.
    mark: str | None = None
    landmark: tuple[int, str] | None = None
    # The mark of the item with which it was first poisoned.
    first_mark: str | None = None
    # What an operator said to do in place of running the unit on its own input.
    order: ev.Action | None = None
    ordered: int = 0
    # The record that patched its input, which gives it a new idempotency key.
    patched: int = 0
    # When the wait after its last attempt is over, if that was recorded in place.
    due_at: datetime | None = None
    # It was set aside during an outage, and has been given its one more attempt.
    second_try: bool = False

    @property
    def is_undecided(self) -> bool:
        """It only awaits its next attempt: it is not poisoned, and no operator has acted on it."""
        return not (self.fate or self.order or self.before) and self.attempts == len(self.failures)


class Streak(Folded):
    """Units that have failed alike since the job's last success."""

    # By `Place.id`, each with whether it is a sign of an outage; and how many of them are.
    units: dict[str, bool] = {}
    signs: int = 0


class Ending(Folded):
    """How a job has ended: the fields of `Ended` that are needed later."""

    outcome: ev.Outcome
    result: ev.Stored = ev.Stored()
    why: str = ""
    unit_failed: bool = False
    stage: str | None = None
