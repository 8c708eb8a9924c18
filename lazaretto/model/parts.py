"""Defines the parts of a job's state: its stages, its failures, and its units' saved progress."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from pydantic import BaseModel, ConfigDict

from lazaretto.model import events as ev
from lazaretto.model.fitting import BY_POSITION, fit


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
    # Units that were left out and done after all, each with the record that has its output.
    late: dict[int, int] = {}
    # The keys of units past the cursor that are done, each with the record that has its output.
    early: dict[str, int] = {}
    # As `early`, for those whose outputs were dropped because the items had moved.
    displaced: dict[str, int] = {}
    # The record that handed it to child jobs, and their ids. Only shards' stay once it is finished.
    spawned: int = 0
    children: list[str] = []
    sharded: bool = False
    done_by_shards: int = 0
    # Of the children whose results it has taken: those that skipped units, each with how many.
    skipped_by_children: dict[str, int] = {}
    # The record with the output that was saved last.
    latest: int = 0
    total: int | None = None
    # The stage is finished.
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
        """Return which kind of stage this is. A review and a single delegation are steps too."""
        if self.cursor.source in ("step", "loop", "sleep", "wait"):
            return self.cursor.source
        return "map"


class Uncopied(Folded):
    """Rows in the user's database that may have finished units which the log lacks."""

    # The record that names them, and its number.
    opened: ev.Commits
    seq: int
    # The job has ended, and no run could read them.
    is_given_up: bool = False


class AskedReview(Folded):
    """A review that has been asked for, and whose answer is in no checkpoint yet."""

    stage: str
    asked: int
    # The record that has answered it, or that says that its time is up.
    answered: int = 0
    timed_out: bool = False


class PlaceFailures(Folded):
    """The failures at a place that the job has not got past, and what has been decided of it."""

    place: ev.Place
    attempts: int = 0
    put_off: int = 0
    put_off_seconds: float = 0
    failures: list[int] = []
    cause: ev.Cause = "exception"
    detail: str = ""
    fingerprint: str = ""
    # The `on_poison` that was applied once it was poisoned, until an operator releases it.
    fate: ev.OnPoison | None = None
    parked_at: datetime | None = None
    # For a unit that its stage has gone on without: the cursor from which to find it again.
    before: ev.Cursor | None = None
    # The mark of the item that failed; and how far off the next one that was done is, and its mark.
    mark: str | None = None
    landmark: tuple[int, str] | None = None
    # The mark of the item with which it was first poisoned.
    first_mark: str | None = None
    # An operator's action that a run has yet to carry out here, and the number of its record.
    order: ev.Action | None = None
    ordered: int = 0
    # The record that patched its input, which gives it a new idempotency key.
    patched: int = 0
    # When the wait after its last attempt is over, if that was recorded mid-run.
    due_at: datetime | None = None
    # It was left out during an outage, and has been given its one more attempt.
    second_try: bool = False

    @property
    def is_undecided(self) -> bool:
        """Return whether the place only awaits its next attempt.

        It is not poisoned, and no operator has acted on it.
        """
        return not (self.fate or self.order or self.before) and self.attempts == len(self.failures)


class FailedAlike(Folded):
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


# By `Place.id`, in the order in which they came.
Shelf = dict[str, PlaceFailures]


class FailureIndex:
    """Finds a job's failed places by kind, without going through thousands of them.

    It is worked out from `JobState.failed_places`, which keeps it up to date, and is never stored.

    Attributes:
        outside_units: the places that are not units.
        holding: those that have parked the job.
        unsettled: the units that are to be tried again.
        open: for each stage, the places that it has yet to get past.
        parked: for each stage, its units that are in quarantine.
        without_landmark: for each stage, the units that it has passed, and no done one since.
    """

    def __init__(self, failed_places: Iterable[PlaceFailures]) -> None:
        self.outside_units: Shelf = {}
        self.holding: Shelf = {}
        self.unsettled: Shelf = {}
        self.open: dict[str | None, Shelf] = defaultdict(dict)
        self.parked: dict[str | None, Shelf] = defaultdict(dict)
        self.without_landmark: dict[str | None, Shelf] = defaultdict(dict)
        for failed in failed_places:
            self.update(failed)

    def update(self, failed: PlaceFailures, *, gone: bool = False) -> None:
        """Call this after each change of `failed`."""
        place = failed.place
        is_unit = place.part == "unit"
        shelves = (
            (self.outside_units, not is_unit),
            (self.holding, failed.fate == "park"),
            (self.unsettled, is_unit and not failed.fate),
            (self.open[place.stage], failed.fate in (None, "park") and place.part != "code"),
            (self.parked[place.stage], is_unit and failed.parked_at),
            (self.without_landmark[place.stage], failed.before and not failed.landmark),
        )
        name = place.id
        for shelf, belongs in shelves:
            if belongs and not gone:
                shelf[name] = failed
            else:
                shelf.pop(name, None)


# Progress takes back so many of a unit's attempts, and no more, so that no loop is endless.
MOST_FORGIVEN = 30
_WITHIN = " > "


def step_name(outer: str | None, name: str) -> str:
    """Return the full name of a step, which begins with those of the steps around it."""
    name = name.replace(">", ">>")
    return f"{outer}{_WITHIN}{name}" if outer else name


def is_within(step: str | None, outer: str) -> bool:
    """Return whether `step` is the step `outer`, or is inside it."""
    return step is not None and (step == outer or step.startswith(outer + _WITHIN))


class SavedProgress(Folded):
    """The saves and inner steps that a unit has stored before it has an outcome.

    It belongs to a `JobState`. Steps go by their full names, and the unit itself by "".
    """

    place: ev.Place
    # The record of the last save of the unit, and of each step that saves.
    saves: dict[str, int] = {}
    # The record that has each finished step's output.
    steps: dict[str, int] = {}
    # Steps that are not idempotent, have been started, and have no output of their own.
    started: dict[str, ev.Intent] = {}
    # Whether any such step has finished, and their names, which a snapshot of format 1 lacks.
    has_effects: bool = False
    effects: list[str] = []
    # Such steps that ran for an item which has changed since. Each waits for a person.
    earlier_effects: list[str] = []
    # The unit has been poisoned, or a change of its source accepted, since it last stored anything.
    is_in_doubt: bool = False
    # See `InnerProgress.read`.
    read: list[str] = []
    # The step for which a suspect has written an intent, until that is finished.
    entered: str | None = None
    # Of the unit's attempts: those that progress has taken back, and those that it never will.
    forgiven: int = 0
    lost: int = 0
    # What its saves and steps have cost, and the last `progress()` that came with one.
    usd: float = 0
    told: tuple[float, float] | None = None

    @property
    def open_steps(self) -> list[ev.Intent]:
        """Return the steps that may or may not have had their effect."""
        return [intent for name, intent in [*self.started.items()] if name not in self.steps]

    @property
    def all_effects(self) -> list[str]:
        """Return the started steps that are not idempotent, for this item or any before."""
        finished = self.effects or ([*self.steps] if self.has_effects else [])
        return [*self.earlier_effects, *finished, *self.started]

    def is_of(self, place: ev.Place) -> bool:
        """Return whether this was made from the item that the unit at `place` has."""
        was = self.place
        if None not in (was.mark, place.mark) and was.mark != place.mark:
            return False
        if self.is_in_doubt and was.stamp and place.stamp and was.stamp != place.stamp:
            return False
        may_vary = was.keyed == place.keyed != BY_POSITION and not self.is_in_doubt
        return fit(was.digest, place.digest, may_vary=may_vary) != "other"

    def apply(self, event: ev.InnerEvent, seq: int, failed: PlaceFailures) -> None:
        self.place = event.place
        self.is_in_doubt = False
        name = event.place.step or ""
        if isinstance(event, ev.Intent):
            self.entered = name
            if event.once:
                self.started[name] = event
                self.earlier_effects = [each for each in self.earlier_effects if each != name]
            return
        if isinstance(event, ev.InnerProgress):
            self.usd += event.usd
            self.told = event.told or self.told
            self.read = event.read or self.read
        if isinstance(event, ev.Saved):
            self.saves[name] = seq
        else:
            self.entered = None
            was_once = self.started.pop(name, None) is not None
            if isinstance(event, ev.StepPutOff):
                return
            if was_once:
                self.has_effects = True
                self.effects.append(name)
            self.steps[name] = seq
            self.saves.pop(name, None)
        self._forgive(failed, name, finished=isinstance(event, ev.StepDone))

    def _forgive(self, failed: PlaceFailures, name: str, *, finished: bool) -> None:
        """Take back the attempts that this progress has got past.

        A step's attempts are its own: progress elsewhere in the unit does not take them back.
        """
        at = failed.place.step
        count = failed.attempts - self.lost
        if count <= 0 or failed.fate:
            return
        if at and finished and is_within(at, name):
            failed.attempts = self.lost
        elif (not at or is_within(name, at)) and self.forgiven + count <= MOST_FORGIVEN:
            self.forgiven += count
            failed.attempts = self.lost

    def release(self, step: str | None) -> None:
        """Allow fresh attempts, for an operator who has seen a failure at `step`."""
        self.forgiven = 0
        self.lost = 0
        if step and self.started.pop(step, None):
            self.steps.pop(step, None)  # an output that was given by hand, and did not fit

    def supply(self, step: str, seq: int) -> None:
        """Note that an operator's record has the output of a step that is not idempotent."""
        self.steps[step] = seq
