"""A job's state: the fold of its records."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from lazaretto.model import events as ev
from lazaretto.model.fingerprint import fingerprint
from lazaretto.model.records import Record

Phase = Literal["queued", "running", "waiting", "paused", "quarantined", "finished"]
State = Literal[
    "queued", "running", "waiting", "paused", "quarantined", "succeeded", "failed", "cancelled"
]


class Folded(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Stage(Folded):
    # Its checkpoints lie between these two records.
    first: int
    last: int
    cursor: ev.Cursor = ev.Cursor()
    done: int = 0
    skipped: dict[str, int] = {}
    total: int | None = None
    sealed: bool = False


class Trouble(Folded):
    """A place that the job has not got past."""

    place: ev.Place
    attempts: int = 0
    put_off: int = 0
    put_off_seconds: float = 0
    failures: list[int] = []
    cause: ev.Cause = "exception"
    detail: str = ""
    fingerprint: str = ""
    parked_at: datetime | None = None
    # What an operator said to do in place of running the unit on its own input.
    order: ev.Action | None = None
    ordered: int = 0
    # The record that patched its input, which gives it a new idempotency key.
    patched: int = 0


class Ending(Folded):
    outcome: ev.Outcome
    result: ev.Stored = ev.Stored()
    why: str = ""


class JobState(Folded):
    id: str
    task: str = ""
    seq: int = 0
    hash: str = ""
    created_at: datetime | None = None
    updated_at: datetime | None = None
    expires: datetime | None = None
    groups: list[str] = []

    phase: Phase = "queued"
    # The record that began this phase. In `queued` it is the dispatch number, which a message
    # must carry to claim the job.
    since: int = 0
    since_at: datetime | None = None
    queue: str | None = None
    wait: ev.Wait | None = None
    # The latest owner, who holds the job only while it is `running`.
    owner: ev.Owner | None = None
    policy: ev.Policy = ev.Policy()
    suspect: bool = False
    intent: ev.Intent | None = None

    stages: dict[str, Stage] = {}
    stage: str | None = None
    units_done: int = 0
    progressed: int = 0
    troubles: dict[str, Trouble] = {}
    ending: Ending | None = None
    requests: list[str] = []
    last_action: str = ""
    last_fingerprint: str = ""
    # Ranges of records, both ends excluded, that damage has made void.
    voids: list[tuple[int, int]] = []

    @property
    def name(self) -> State:
        """The state as users know it: an ending shows from the moment that it is recorded."""
        if self.phase == "finished" or (self.ending and self.phase != "quarantined"):
            assert self.ending
            return self.ending.outcome
        return self.phase

    @property
    def parked(self) -> list[Trouble]:
        return [trouble for trouble in self.troubles.values() if trouble.parked_at]

    def trouble(self, place: ev.Place) -> Trouble:
        return (self.troubles and self.troubles.get(place.id)) or Trouble(place=place)

    def held_by(self, run: str) -> bool:
        return self.phase == "running" and self.owner is not None and self.owner.run == run

    def apply(self, record: Record, digest: str) -> None:
        """Fold one more record in."""
        self.seq, self.hash, self.updated_at = record.seq, digest, record.at
        match event := record.event:
            case ev.Created():
                self.task, self.created_at, self.queue = event.task, record.at, event.queue
                self.expires, self.groups = event.expires, event.groups
                self._requeue(event.wait)
            case ev.Claimed():
                self.owner, self.policy = event.owner, event.policy
                self._enter("running")
            case ev.Intent():
                self.intent = event
            case ev.Checkpoint():
                self._checkpoint(event)
            case ev.Failure():
                self._failure(event)
            case ev.Released():
                self.suspect = self.suspect or event.suspect
                self._requeue()
            case ev.Waiting():
                if event.place:
                    trouble = self._keep(event.place)
                    trouble.put_off += 1
                    trouble.put_off_seconds += event.lost
                self._requeue(event.wait)
            case ev.Woken():
                self._requeue()
            case ev.Action():
                self._action(event)
            case ev.Ended():
                self._end(Ending(outcome=event.outcome, result=event.result, why=event.why))
            case ev.Delivered():
                self.troubles = {}
                self._enter("finished")
            case ev.Damaged():
                self._damaged(event)

    def _enter(self, phase: Phase, wait: ev.Wait | None = None) -> None:
        self.phase, self.since, self.since_at = phase, self.seq, self.updated_at
        self.wait, self.intent = wait, None

    def _requeue(self, wait: ev.Wait | None = None) -> None:
        self._enter("waiting" if wait else "queued", wait)

    def _keep(self, place: ev.Place) -> Trouble:
        trouble = self.troubles.setdefault(place.id, Trouble(place=place))
        trouble.place = place
        return trouble

    def _checkpoint(self, event: ev.Checkpoint) -> None:
        stage = self.stages.get(event.stage)
        if stage is None:
            stage = self.stages[event.stage] = Stage(first=self.seq, last=self.seq)
        stage.last, stage.cursor = self.seq, event.cursor
        stage.total, stage.sealed = event.total, event.sealed
        for unit in event.units:
            if unit.outcome == "done":
                stage.done += 1
                self.units_done += 1
            else:
                stage.skipped[unit.key] = unit.unit
        self.stage, self.progressed = event.stage, self.seq
        self.suspect, self.intent = False, None
        if self.troubles:
            # Places that are not units are passed again on every resume. If merely passing one
            # cleared its count, two of them could take turns at failing for ever.
            settled = {(event.stage, unit.key) for unit in event.units}
            self.troubles = {
                name: trouble
                for name, trouble in self.troubles.items()
                if trouble.place.part == "unit"
                and (trouble.place.stage, trouble.place.key) not in settled
            }

    def _charge(self, place: ev.Place, cause: ev.Cause, detail: str, mark: str) -> Trouble:
        trouble = self._keep(place)
        trouble.attempts += 1
        trouble.failures.append(self.seq)
        trouble.cause, trouble.detail, trouble.fingerprint = cause, detail, mark
        return trouble

    def _failure(self, event: ev.Failure) -> None:
        trouble = self._charge(event.place, event.cause, event.evidence.detail, event.fingerprint)
        self.queue = event.queue or self.queue
        if event.verdict == "retry":
            self._requeue(event.wait)
        else:
            self._park(trouble)

    def _damaged(self, event: ev.Damaged) -> None:
        self.voids.append((event.sound, self.seq))
        for trouble in self.parked:
            trouble.parked_at = None
        place = ev.Place(part="log")
        mark = fingerprint(self.task, place, "corrupt_log", ev.Evidence(detail=event.detail))
        self._park(self._charge(place, "corrupt_log", event.detail, mark))

    def _park(self, trouble: Trouble) -> None:
        trouble.parked_at, self.last_fingerprint = self.updated_at, trouble.fingerprint
        self._enter("quarantined")

    def _action(self, event: ev.Action) -> None:
        self.last_action = f"{event.action}, by {event.who}"
        if event.request:
            self.requests = [*self.requests[-20:], event.request]
        if event.action == "pause":
            self._enter("paused", self.wait)
        elif event.action == "resume":
            self._requeue(event.wait)
        elif event.action == "cancel":
            why = f"Cancelled by {event.who}" + (f": {event.why}" if event.why else "")
            self._end(Ending(outcome="cancelled", why=why), by_owner=False)
        elif event.place:
            self._order(self._keep(event.place), event)
            self.queue = event.queue or self.queue
            self._requeue(event.wait)

    def _order(self, trouble: Trouble, event: ev.Action) -> None:
        trouble.attempts = trouble.put_off = 0
        trouble.put_off_seconds, trouble.parked_at = 0, None
        if event.action != "retry":
            trouble.order, trouble.ordered = event, self.seq
        elif trouble.order and trouble.order.action != "patch":
            trouble.order = None
        if event.action == "patch":
            trouble.patched = self.seq

    def _end(self, ending: Ending, by_owner: bool = True) -> None:
        self.ending, self.troubles, self.suspect, self.intent = ending, {}, False, None
        self.progressed = self.seq
        if not by_owner:
            # Only an owner delivers an ending, so the job goes to a worker once more.
            self._requeue()
