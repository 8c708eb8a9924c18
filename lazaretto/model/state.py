"""A job's state: the fold of its records."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, Self, get_args

from pydantic import Field

from lazaretto.model import events as ev
from lazaretto.model.events import fingerprint
from lazaretto.model.parts import (
    AskedReview,
    Ending,
    FailedAlike,
    FailureIndex,
    Folded,
    PlaceFailures,
    SavedProgress,
    Stage,
    Uncopied,
)
from lazaretto.model.records import Record
from lazaretto.model.totals import Totals

Phase = Literal["queued", "running", "waiting", "paused", "quarantined", "finished"]
State = Literal["queued", "running", "waiting", "paused", "quarantined", ev.Outcome]
JOB_STATES = tuple(state for state in get_args(State) if state != "released")


# A skipped unit stays listed, and what was raised in a job is raised in its forks too.
_OUTLIVE_THE_JOB = ("skip", "raise")
# A wait may be of any length, and a date cannot.
_AGES = 1e10


def _after(start: datetime, seconds: float) -> datetime:
    return start + timedelta(seconds=min(seconds, _AGES))


class JobState(Folded):
    """All that is known of a job: what `apply` makes of its log's records, taken in order.

    Each `Log` has its own, in whichever process reads that log. Only `apply` changes it. A snapshot
    is this object as JSON, so the fields' names and defaults are part of the stored format. A
    "record" in a comment below is a record's number, and 0 means none.
    """

    # ---- Which job this is.
    # The Celery task id, and the task's name.
    id: str
    task: str = ""
    # The last record that was applied, and its hash, which the next record must name.
    seq: int = 0
    hash: str = ""
    # The times of the first record and of the last.
    created_at: datetime | None = None
    updated_at: datetime | None = None
    # The format that its work was begun in. A job keeps that format's conversion of values and its
    # checksums of items to its end, and so do its forks and redos, which take over its outputs.
    begun_in: int = 1
    # Celery's `expires`. It applies only until the job has started.
    expires: datetime | None = None
    # The Celery groups and chords that wait for it, whose results must be kept from expiring.
    groups: list[str] = []
    # Set for a shard or a delegated child, and for a fork.
    parent: ev.Parent | None = None
    fork: ev.Fork | None = None
    # Set for a redo.
    redo: ev.Redo | None = None
    runs_whole: ev.OfFormat1 = False
    # Set if the usual rules would not mask all that its code asks for.
    masking: ev.Masking | None = None
    # Set for the log of a plain task, whose `id` is that of the log alone: the task's own id, and
    # whom Celery has told that it has failed.
    task_id: str = ""
    told: ev.Told = "nobody"

    # ---- Where it stands. docs/architecture.md has the diagram of phases.
    phase: Phase = "queued"
    # The record that began this phase, and its time. In `queued` it is the dispatch number, which
    # a message must carry to claim the job.
    since: int = 0
    since_at: datetime | None = None
    # The Celery queue that its next message goes to.
    queue: str | None = None
    # What it waits for, or what it will go back to waiting for after a pause.
    wait: ev.Wait | None = None
    # The latest owner, who holds the job only while it is `running`, and that owner's options.
    owner: ev.Owner | None = None
    policy: ev.Policy = ev.Policy()
    # False while it has done nothing but wait for its turn.
    started: bool = False

    # ---- What keeps it from looping for ever.
    # Its worker was lost while it ran, and it may be why. It now writes an intent before each unit.
    suspect: bool = False
    # As a suspect, it has come to a place that one more lost worker would poison.
    alone: bool = False
    # How many units it has got past since it became a suspect.
    cleared: int = 0
    # How often it has left an owner without using an attempt, since the last checkpoint.
    releases: int = 0
    # The stage of the last failure, and how many runs in a row have failed without coming to the
    # stage in which the run before them had.
    failed_in: str | None = None
    strays: int = 0
    # The stage at which the last run waited or was cut short. Runs that stop at a new stage without
    # getting past that one go nowhere: how many there were in a row, and how long they waited.
    stopped_in: str | None = None
    detours: int = 0
    detour_seconds: float = 0
    # The owner's last intent, whose place it has not yet got past.
    intent: ev.Intent | None = None
    # Units that are not idempotent, run side by side and have no outcome yet, by `Place.id`.
    intents: dict[str, ev.Intent] = {}

    # ---- Its work.
    # Every stage that has a record, by name, in the order of the job's code.
    stages: dict[str, Stage] = {}
    # For a stage, the record that restarted it, which gives its units new idempotency keys.
    restarts: dict[str, int] = {}
    # For a stage whose function is not that of its `reuse=` name: what an operator has said to do,
    # and the digest of the code that this was said of.
    reuse_choices: dict[str, tuple[ev.Verb, str]] = {}
    # The saves and inner steps of units that are not done, by `Place.id`.
    inside: dict[str, SavedProgress] = {}
    # For each stage with `transaction=` whose database may be ahead of the log: its rows there.
    uncopied: dict[str, Uncopied] = {}
    has_inner_records: ev.OfFormat1 = False
    # Units of which one may have caused a crash. They are run apart, to find it.
    split: ev.Place | None = None
    # They crashed only their own process, so a batch of them is halved.
    halves: bool = False
    # The stage of the latest checkpoint.
    stage: str | None = None
    # The units that have an output, in all stages, and the dollars that all attempts have cost.
    units_done: int = 0
    usd: float = 0
    # What each stage has taken. Read them with `LogReader.totals`.
    totals: Totals = Field(default_factory=Totals)
    # What had been spent when an operator last let it go on past its `max_cost_usd`.
    usd_allowed_from: float = 0
    # What that operator allowed, if not as much again.
    budget: float | None = None

    # ---- What people have to do with it.
    # Why it was last parked at the end of a stage, with no new failure.
    why_parked: str = ""
    # The pause that is in force.
    pause: ev.Action | None = None
    # See `Created.pilot`. And for each stage that was resumed after its pilot: the unit after which
    # it pauses again, or 0.
    pilot: int | None = None
    pilots: dict[str, int] = {}
    # The review that it has asked for, until the answer is in a checkpoint.
    review: AskedReview | None = None
    # Reviews that were answered, when a deploy put another review before them.
    reviews_passed: dict[str, AskedReview] = {}
    # For each review that it has ever asked for, the record with the latest question.
    questions: dict[str, int] = {}
    # It has run with `governance=`, so retention keeps its log.
    governed: bool = False
    # Retention has deleted it, and this state stands for its tombstone.
    deleted: bool = False

    # ---- What has gone wrong, and how it has ended.
    # How many attempts have failed, by cause.
    failures: dict[str, int] = {}
    # When it last lost its owner, until it has another.
    interrupted_at: datetime | None = None
    # The record of the last checkpoint, even one that settled nothing, or of the ending.
    progressed: int = 0
    # The places that it has not got past, by `Place.id`.
    failed_places: dict[str, PlaceFailures] = Field(default={}, alias="troubles")
    # The units that have failed mid-run since the last success, by their failures' fingerprints.
    streaks: dict[str, FailedAlike] = {}
    # Known once the job function is through. The job is `finished` when Celery has been told.
    ending: Ending | None = None
    # The last few requests that were carried out or refused, so that none is taken twice.
    requests: list[str] = []
    # The last few that were refused, for `show`.
    refusals: list[ev.Refusal] = []
    # What an operator did last, and who, for telling another who comes too late.
    last_action: str = ""
    # The record of the last failure that the job's code is to meet as `UnitFailed`.
    last_raised: int = 0
    # The fingerprint of its last stay in quarantine, for a note that is written afterwards.
    last_fingerprint: str = ""
    # Ranges of records, both ends excluded, that damage has made void.
    voids: list[tuple[int, int]] = []

    @classmethod
    def tombstone(cls, job_id: str, seq: int) -> Self:
        ending = Ending(outcome="cancelled", why="It has been deleted.")
        return cls(id=job_id, seq=seq, since=seq, phase="finished", ending=ending, deleted=True)

    @property
    def name(self) -> State:
        """The state as users know it: an ending shows from the moment that it is recorded."""
        if self.phase == "finished" or (self.ending and self.phase != "quarantined"):
            assert self.ending
            return self.ending.outcome
        return self.phase

    @property
    def is_shard(self) -> bool:
        return self.parent is not None and self.parent.shard is not None

    @property
    def public_id(self) -> str:
        """To its code and to operators, a shard is the job that it works for."""
        return self.parent.id if self.parent and self.is_shard else self.task_id or self.id

    @property
    def is_listed(self) -> bool:
        """Whether it is among the jobs that are listed. Shards and plain tasks are not."""
        return not (self.is_shard or self.task_id)

    @property
    def is_held(self) -> bool:
        """Whether it is a plain task in quarantine for which Celery still waits."""
        return bool(self.task_id) and self.phase == "quarantined" and self.told == "nobody"

    @property
    def finished_pilot(self) -> ev.Pilot | None:
        """The pilot after which it is paused."""
        return self.pause.pilot if self.pause and self.phase == "paused" else None

    @property
    def must_catch_up(self) -> bool:
        """Whether a run has to copy commits to the log, before the job's ending is delivered."""
        is_cut_short = self.ending is not None and self.ending.outcome != "succeeded"
        return is_cut_short and not all(each.is_given_up for each in self.uncopied.values())

    @property
    def who_acted_last(self) -> str:
        """A sentence to add for an operator who has come too late, or "" if nobody has acted."""
        return f" The last action on it: {self.last_action}." if self.last_action else ""

    @property
    def current_stage(self) -> str | None:
        """As far as the log tells: a first unit that is under way leaves no trace there."""
        if self.ending:
            return None
        stages = (
            self.review and self.review.stage,
            self.finished_pilot and self.finished_pilot.stage,
            self.wait and self.wait.sent,
            self.intent and self.intent.place.stage,
            *self._stages_with_open_places(),
            *(saved.place.stage for saved in self.inside.values()),
            *self.uncopied,
            self.stage,
        )
        named = (name for name in stages if isinstance(name, str))
        return next((n for n in named if n not in self.stages or not self.stages[n].sealed), None)

    def _stages_with_open_places(self) -> list[str | None]:
        """In the order in which those failed. As a rule there is one, which takes no search."""
        shelves = self.failure_index.open if self.failed_places else {}
        if len(stages := [stage for stage, shelf in shelves.items() if shelf]) < 2:
            return stages
        places = (failed.place for failed in self.failed_places.values())
        return [place.stage for place in places if place.id in shelves[place.stage]]

    def review_of(self, stage: str) -> AskedReview | None:
        return (
            self.review
            if self.review and self.review.stage == stage
            else self.reviews_passed.get(stage)
        )

    @property
    def waits_until(self) -> datetime | None:
        if not (self.wait and self.wait.seconds and self.since_at) or self.ending:
            return None
        return _after(self.since_at, self.wait.seconds)

    @property
    def open_review(self) -> AskedReview | None:
        return self.review if self.review and not self.review.answered else None

    @property
    def open_children(self) -> list[str]:
        """Those whose results it has not taken in."""
        return [i for stage in self.stages.values() if not stage.sealed for i in stage.children]

    @property
    def open_shards(self) -> list[str]:
        stages = (stage for stage in self.stages.values() if stage.sharded and not stage.sealed)
        return [shard for stage in stages for shard in stage.children]

    @property
    def parked(self) -> list[PlaceFailures]:
        return [failed for failed in self.failed_places.values() if failed.parked_at]

    @cached_property
    def failure_index(self) -> FailureIndex:
        return FailureIndex(self.failed_places.values())

    @property
    def open_intents(self) -> list[ev.Intent]:
        """Of the units that must not run twice, and have been started and have no outcome."""
        alone = [self.intent] if self.intent and self.intent.once else []
        return [*alone, *self.intents.values()]

    @property
    def open_steps(self) -> list[ev.Intent]:
        """As `open_intents`, of inner steps: the first of each unit that is not poisoned."""
        units = (e for e in [*self.inside.values()] if not self.failures_at(e.place).fate)
        return [intent for saved in units for intent in saved.open_steps[:1]]

    def saved_progress_of(self, place: ev.Place) -> SavedProgress | None:
        saved = self.inside.get(place.id) if self.inside else None
        return saved if saved and saved.is_of(place) else None

    def has_had_effect_on_other_item(self, place: ev.Place) -> bool:
        """Whether the inner step at `place` has run once, for an item that has changed since."""
        if not (saved := self.inside.get(place.id)):
            return False
        return place.step in (saved.earlier_effects if saved.is_of(place) else saved.all_effects)

    def supplies_step(self, place: ev.Place) -> bool:
        """Whether an output for `place` is that of an inner step which is not idempotent."""
        saved = self.saved_progress_of(place)
        return saved is not None and self.failures_at(place).place.step in saved.started

    def failed_units(self, stage: str) -> list[PlaceFailures]:
        """Those of its units, in order."""
        found = (
            failed
            for failed in self.failed_places.values()
            if (failed.place.part, failed.place.stage) == ("unit", stage)
        )
        return sorted(found, key=lambda failed: failed.place.unit or 0)

    def failures_at(self, place: ev.Place) -> PlaceFailures:
        found = self.failed_places.get(place.id) if self.failed_places else None
        return found or PlaceFailures(place=place)

    def units_to_run_alone(self, stage: str | None) -> range:
        split = self.split
        if not split or split.stage != stage:
            return range(0)
        return range(split.unit or 0, (split.last or split.unit or 0) + 1)

    def must_run_alone(self, place: ev.Place) -> bool:
        return bool(place.unit) and place.unit in self.units_to_run_alone(place.stage)

    def held_by(self, run: str) -> bool:
        return self.phase == "running" and self.owner is not None and self.owner.run == run

    def apply(self, record: Record, digest: str, size: int = 0) -> None:
        """Fold one more record in. `digest` and `size` are those of its stored bytes."""
        self.totals.apply(record, size)
        self.seq = record.seq
        self.hash = digest
        self.updated_at = record.at
        event = record.event
        for part in ev.spendings(event):
            self.usd += part.usd
        if isinstance(event, ev.Failure | ev.Requeued | ev.Action | ev.Claimed):
            lost = isinstance(event, ev.Failure | ev.Requeued)
            self.interrupted_at = record.at if lost else None
        match event:
            case ev.Created():
                self.task = event.task
                self.created_at = record.at
                self.begun_in = event.begun_in or record.format
                self.queue = event.queue
                self.expires = event.expires
                self.groups = event.groups
                self.parent = event.parent
                self.fork = event.fork
                self.redo = event.redo
                self.masking = event.masking
                self.pilot = event.pilot
                self._requeue(event.wait)
                if event.message and event.failure:
                    self.task_id = event.message.task_id
                    self._task_failure(event.failure)
            case ev.Failure() if self.task_id:
                self._task_failure(event)
            case ev.Action() if self.task_id and event.action in ("dismiss", "cancel"):
                self._give_task_up(event)
            case ev.Ended() if self.task_id:
                self._close_task(Ending(outcome=event.outcome, why=event.why))
            case ev.Claimed():
                self.owner = event.owner
                self.policy = event.policy
                self.masking = event.masking or self.masking
                self.started = True
                self.governed = self.governed or event.governed
                self._enter("running")
            case ev.Intent():
                self.intent = event
            case ev.Inner():
                for inner in event.events:
                    self._inner(inner)
            case ev.Checkpoint():
                for part in event.parts:
                    for each in part.in_place:
                        self._apply_mid_run(each)
                    if not part.is_only_mid_run:
                        self._checkpoint(part)
                if self.suspect and not all(part.is_only_mid_run for part in event.parts):
                    wary = event.wary or self._is_inserted_step(event.stage)
                    self.suspect = wary or self.split is not None
                if event.split:
                    self.split, self.halves = event.split, False
            case ev.Spawned():
                stage = self._stage(event.stage, event.after)
                stage.spawned = self.seq
                stage.children = event.children
                stage.total = event.total
                stage.sharded = event.sharded
                stage.made_from = event.made_from or stage.made_from
                self.stage = event.stage
                self.suspect = False
            case ev.Commits() if event.name:
                self.uncopied[event.stage] = Uncopied(opened=event, seq=self.seq)
            case ev.Commits():
                self.uncopied.pop(event.stage, None)
            case ev.Failure():
                self._failure(event)
            case ev.Requeued():
                self.suspect = self.suspect or event.suspect
                self.alone = self.alone or event.alone
                self.releases += 1
                if event.split:
                    self.split, self.halves = event.split, event.died and not event.lost
                self.cleared = 0 if event.suspect else self.cleared
                if event.split or event.stage:
                    self._stop_in(event.split.stage if event.split else event.stage)
                elif self.stage and not self.stages[self.stage].sealed:
                    self._stop_in(self.stage)
                self._requeue()
            case ev.Parked():
                self.why_parked = event.why
                self._enter("quarantined")
            case ev.Waiting():
                self.started = bool(self.stages or not event.wait.job)
                stopped_in = event.place.stage if event.place else event.wait.children
                self._stop_in(stopped_in or event.wait.review or event.stage, event.lost)
                if event.question and event.wait.review:
                    if self.review and self.review.answered:
                        self.reviews_passed[self.review.stage] = self.review
                    self.reviews_passed.pop(event.wait.review, None)
                    self.review = AskedReview(stage=event.wait.review, asked=self.seq)
                    self.questions[event.wait.review] = self.seq
                if event.place:
                    self._put_off(event.place, event.lost)
                self._requeue(event.wait)
            case ev.Woken():
                if self.review and not self.review.answered and event.review:
                    self.review.answered = self.seq
                    self.review.timed_out = True
                if event.done and self.wait and self.wait.children:
                    self.stages[self.wait.children].done_by_shards = event.done
                self._count_wait_as_over(record.at)
                self._requeue()
            case ev.Action():
                self._action(event)
            case ev.Refusal():
                self.requests = [*self.requests[-20:], event.request]
                self.refusals = [*self.refusals[-4:], event]
            case ev.Ended():
                self._end(Ending(**{name: getattr(event, name) for name in Ending.model_fields}))
            case ev.Delivered():
                self._forget(lambda failed: failed.fate not in _OUTLIVE_THE_JOB)
                self._enter("finished")
            case ev.Damaged():
                self._damaged(event)
        self.alone = self.alone and self.suspect

    def _enter(self, phase: Phase, wait: ev.Wait | None = None) -> None:
        self.phase = phase
        self.since = self.seq
        self.since_at = self.updated_at
        self.wait = wait
        self.intent = None

    def _requeue(self, wait: ev.Wait | None = None) -> None:
        self._enter("waiting" if wait else "queued", wait)

    def goes_nowhere_at(self, name: str | None) -> bool:
        """Whether a run that stops at this stage has failed to get past where the last one did."""
        before = self.stopped_in
        stage = self.stages.get(name or "")
        if not (name and before) or name == before or (stage and stage.first < self.since):
            return False
        if any(each.fate == "raise" for each in self.failed_units(before)):
            return False
        if before not in self.stages or not self.stages[before].sealed:
            return True
        return stage is not None and before not in self._stages_up_to(name)

    def _stop_in(self, name: str | None, put_off_seconds: float = 0) -> None:
        if not self.goes_nowhere_at(name):
            self.detours = 0
            self.detour_seconds = 0
        elif put_off_seconds:
            self.detour_seconds += put_off_seconds
        else:
            self.detours += 1
        self.stopped_in = name

    def _stages_up_to(self, name: str) -> list[str]:
        names = [*self.stages]
        return names[: names.index(name) + 1]

    def _is_inserted(self, name: str) -> bool:
        """Whether later stages have run before it: a deploy has added it, or its name changes."""
        return name != next(reversed(self.stages))

    def _is_inserted_step(self, name: str) -> bool:
        stage = self.stages.get(name)
        return stage is not None and self._is_inserted(name) and stage.kind == "step"

    def _keep(self, place: ev.Place) -> PlaceFailures:
        failed = self.failed_places.setdefault(place.id, PlaceFailures(place=place))
        # An operator's action names a place without saying what its item was.
        kept = {"digest": failed.place.digest, "keyed": failed.place.keyed}
        failed.place = place if place.digest else place.model_copy(update=kept)
        self.failure_index.update(failed)
        return failed

    def _stage(self, name: str, after: str | None) -> Stage:
        """Stages are kept in the order of the job's code, to which a deploy may add anywhere."""
        if name not in self.stages:
            last = next(reversed(self.stages), "")
            self.stages[name] = Stage(first=self.seq, last=self.seq)
            if after != last and (after == "" or after in self.stages):
                names = [*self.stages][:-1]
                names.insert(names.index(after) + 1 if after else 0, name)
                self.stages = {each: self.stages[each] for each in names}
        return self.stages[name]

    def _inner(self, event: ev.InnerEvent) -> None:
        failed = self.failures_at(event.place)
        if not (saved := self.saved_progress_of(event.place)):
            lost = failed.attempts if failed.cause == "worker_lost" else 0
            stale = self.inside.get(event.place.id)
            saved = self.inside[event.place.id] = SavedProgress(place=event.place, lost=lost)
            saved.earlier_effects = stale.all_effects if stale else []
        saved.apply(event, self.seq, failed)
        if isinstance(event, ev.InnerProgress):
            self.releases = 0

    def _leave_units(self, event: ev.Checkpoint) -> None:
        """One that is left out keeps its saves and steps, since it may be retried or replayed."""
        for unit in (each for each in (*event.units, *event.early) if each.outcome == "done"):
            self.inside.pop(ev.Place(part="unit", stage=event.stage, key=unit.key).id, None)
        if event.sealed:
            self._forget_saved_progress(
                lambda at: at.stage == event.stage and not self._is_skipped(at)
            )
        elif span := event.span:
            units = range(span.first, span.last + 1)
            self._forget_saved_progress(
                lambda at: at.stage == event.stage and (at.unit or 0) in units
            )

    def _is_skipped(self, place: ev.Place) -> bool:
        return self.failures_at(place).fate == "skip"

    def _forget_saved_progress(self, which: Callable[[ev.Place], bool]) -> None:
        for name in [name for name, saved in self.inside.items() if which(saved.place)]:
            del self.inside[name]

    def _checkpoint(self, event: ev.Checkpoint) -> None:
        stage = self._stage(event.stage, event.after)
        before = stage.done + len(stage.early)
        for unit in event.units:
            self._settle(event.stage, stage, unit)
        if event.span:
            stage.done += event.span.count
            stage.latest = self.seq
            self._forget_within(event.stage, event.span)
        stage.early.update((unit.key, self.seq) for unit in event.early)
        for unit in event.early if self.uncopied else ():
            place = ev.Place(part="unit", stage=event.stage, key=unit.key)
            if (failed := self.failures_at(place)).fate:  # It crashed after its commit.
                self._drop(failed)
        for unit in (*event.units, *event.early) if self.intents else ():
            self.intents.pop(ev.Place(part="unit", stage=event.stage, key=unit.key).id, None)
        if self.inside:
            self._leave_units(event)
        if event.sealed:
            stage.early = {}
            stage.displaced = {}
            stage.children = stage.children if stage.sharded else []
        self.units_done += (fresh := stage.done + len(stage.early) - before)
        if event.reused.jobs:  # They say nothing of an outage, nor of what has killed a worker.
            fresh -= event.reused.units
        if self.streaks and (fresh > 0 or event.sealed):
            self.streaks = {}
        if self.suspect:
            self.cleared += max(0, fresh) + sum(unit.outcome != "done" for unit in event.units)
        self.reviews_passed.pop(event.stage, None)
        if self.review and self.review.stage == event.stage:
            self.review = None
        stage.misaligned = stage.misaligned and event.cursor == stage.cursor
        if event.reused.jobs:
            stage.reused = stage.reused.plus(event.reused)
        if event.inputs and event.inputs.name not in stage.shared_as:
            stage.shared_as.append(event.inputs.name)
        stage.incomplete += event.incomplete
        stage.skipped_by_children |= event.skipped_by_children
        stage.notice = event.notice or stage.notice
        stage.made_from = event.made_from or stage.made_from
        self.reuse_choices.pop(event.stage, None)
        stage.last = self.seq
        stage.cursor = event.cursor
        stage.total = event.total
        stage.sealed = event.sealed
        self.stage = event.stage
        self.progressed = self.seq
        self.intent = None
        if not self._is_inserted_step(event.stage):
            self.releases = 0
        split = self.split
        if split and split.stage == event.stage:
            self.split = None if event.sealed or event.cursor.unit >= (split.last or 0) else split
        # Places that are not units are passed again on every resume. If merely passing one
        # cleared its count, two of them could take turns at failing for ever.
        others = self.failure_index.outside_units.values() if self.failed_places else ()
        if others and self._is_inserted(event.stage):
            # Nor does a checkpoint clear a place that lies after it. A stage whose name is new on
            # every run would do that for ever.
            passed = {None, *self._stages_up_to(event.stage)}
            self._forget(lambda each: each.place.stage in passed, others)
        elif others:
            self._forget(lambda each: True, others)
        if event.sealed:  # what is left but a skipped unit has gone from the source
            self._forget(lambda each: each.place.stage == event.stage and each.fate != "skip")

    def _forget_within(self, name: str, span: ev.Span) -> None:
        def is_done(failed: PlaceFailures) -> bool:
            return (
                failed.place.stage == name and span.first <= (failed.place.unit or 0) <= span.last
            )

        if self.failed_places:
            self._forget(is_done, self.failure_index.unsettled.values())

    def _settle(self, name: str, stage: Stage, unit: ev.Settled) -> None:
        stage.early.pop(unit.key, None)
        if unit.outcome == "done":
            stage.done += 1
            stage.latest = self.seq
            if unit.unit <= stage.cursor.unit:
                stage.late[unit.unit] = self.seq
                stage.skipped.pop(unit.key, None)
        elif unit.outcome == "skipped":
            stage.skipped[unit.key] = unit.unit
        if not self.failed_places:
            return
        index = self.failure_index
        if unit.mark:
            for hole in [*index.without_landmark[name].values()]:
                hole.landmark = unit.unit - (hole.place.unit or 0), unit.mark
                index.update(hole)
        place = ev.Place(part="unit", stage=name, key=unit.key)
        if failed := self.failed_places.get(place.id):
            if failed.fate and unit.outcome != "done":
                failed.before = failed.before or stage.cursor
                # Rows that came or went since it failed have given it another number.
                failed.place = failed.place.model_copy(update={"unit": unit.unit})
                index.update(failed)
            else:
                self._drop(failed)

    def _forget(
        self, which: Callable[[PlaceFailures], bool], among: Iterable[PlaceFailures] | None = None
    ) -> None:
        for failed in [*filter(which, self.failed_places.values() if among is None else among)]:
            self._drop(failed)

    def _drop(self, failed: PlaceFailures) -> None:
        self.failure_index.update(failed, gone=True)
        del self.failed_places[failed.place.id]

    def _apply_mid_run(self, event: ev.MidRunEvent) -> None:
        """Only what concerns the unit itself: the job is no further, and has the same owner."""
        self.progressed = self.seq
        self.intent = None
        assert event.place and self.updated_at
        name = event.place.id
        if isinstance(event, ev.Intent):
            self.intents[name] = event
            return
        if isinstance(event, ev.SecondTry):
            self._release(failed := self.failed_places[name])
            failed.second_try = True
            return
        if isinstance(event, ev.Failure):
            self._charge_for(event)
        elif isinstance(event, ev.Waiting):
            self._put_off(event.place, event.lost)
        if not isinstance(event, ev.Halved) and event.wait and event.wait.seconds:
            self.failed_places[name].due_at = _after(self.updated_at, event.wait.seconds)
        if (
            event.like
            and name not in (alike := self.streaks.setdefault(event.like, FailedAlike())).units
        ):
            alike.units[name] = not event.again
            alike.signs += not event.again

    def _put_off(self, place: ev.Place, lost: float) -> None:
        failed = self._keep(place)
        failed.put_off += 1
        failed.put_off_seconds += lost
        failed.due_at = None
        self.intents.pop(place.id, None)

    def _count_wait_as_over(self, now: datetime) -> None:
        """The units' own waits lose all of the job's, even if this record's clock is behind."""
        if not (self.wait and self.wait.seconds and self.since_at) or self.wait.limit:
            return
        early = _after(self.since_at, self.wait.seconds) - now
        for failed in self.failure_index.unsettled.values():
            if failed.due_at and early > timedelta():
                failed.due_at -= early

    def _charge(self, place: ev.Place, cause: ev.Cause, detail: str, found: str) -> PlaceFailures:
        """Count a failed attempt, whose fingerprint is `found`."""
        failed = self._keep(place)
        failed.attempts += 1
        self.failures[cause] = self.failures.get(cause, 0) + 1
        failed.failures.append(self.seq)
        failed.cause = cause
        failed.detail = detail
        failed.fingerprint = found
        failed.due_at = None
        self.intents.pop(place.id, None)
        return failed

    def _failure(self, event: ev.Failure) -> None:
        for each in (*event.beside, event):
            self._charge_for(each)
        self.queue = event.queue or self.queue
        self.failed_in = event.place.stage
        self.strays = self.strays + 1 if event.strayed else 0
        if self.failure_index.holding and self.must_catch_up:
            self._forget(lambda failed: failed.fate == "park")
            for each_stage in self.uncopied.values():
                each_stage.is_given_up = True
        # The unit may have crashed after its commit, so one more run has to look.
        has_committed = any(each.seq > self.since for each in self.uncopied.values())
        if self.failure_index.holding and not has_committed:
            self._enter("quarantined")
        else:
            self._requeue(event.wait)

    def _task_failure(self, event: ev.Failure) -> None:
        """A plain task's message may fail again at any time, even after its log has finished."""
        self.requests = [*self.requests[-20:], event.run]
        was_awaited = self.wait and self.wait.message == "awaited"
        self.told = "all" if was_awaited and self.told == "all" else event.told
        self.ending = None
        self._failure(event)
        self.failed_places[event.place.id].attempts += event.retries

    def _give_task_up(self, event: ev.Action) -> None:
        self.last_action = f"{event.action}, by {event.who}"
        is_cancel = event.action == "cancel"
        why = f"{'Cancelled' if is_cancel else 'Dismissed'} by {event.who}"
        why += f": {event.why}" if event.why else ""
        self._close_task(Ending(outcome="cancelled" if is_cancel else "failed", why=why))
        if self.told == "nobody":  # Its caller has yet to hear of that.
            self._requeue()

    def _close_task(self, ending: Ending) -> None:
        self.ending = ending
        self.failures = {}
        for failed in self.failed_places.values():
            failed.attempts = 0
            failed.order = None
            self._release(failed)
        self._enter("finished")

    def _charge_for(self, event: ev.Failure) -> None:
        failed = self._charge(event.place, event.cause, event.evidence.detail, event.fingerprint)
        failed.mark = event.place.mark or failed.mark
        if saved := self.saved_progress_of(event.place):
            saved.lost += event.cause == "worker_lost"
            if event.fails_verify:  # The same saves and steps would only give the same output.
                del self.inside[event.place.id]
        if event.verdict == "raise":  # its stage will never get past the units of a split
            self.last_raised = self.seq
            self.split = None
        if event.cause == "source_changed":
            failed.order = None
            stage = self.stages.get(event.place.stage or "")
            if stage and failed.place.key in stage.early:
                # Whatever was done ahead was done for items that are no longer at those places.
                self.units_done -= len(stage.early)
                stage.displaced = stage.early | stage.displaced
                stage.early = {}
        if event.verdict != "retry":
            self._poison(failed, event.verdict)

    def _damaged(self, event: ev.Damaged) -> None:
        self.voids.append((event.sound, self.seq))
        for failed in [*self.failure_index.holding.values()]:
            self._release(failed)
        place = ev.Place(part="log")
        found = fingerprint(self.task, place, "corrupt_log", ev.Evidence(detail=event.detail))
        self._poison(self._charge(place, "corrupt_log", event.detail, found), "park")
        self._enter("quarantined")

    def _poison(self, failed: PlaceFailures, on_poison: ev.OnPoison) -> None:
        failed.fate = on_poison
        failed.first_mark = failed.first_mark or failed.mark
        if saved := self.inside.get(failed.place.id):
            saved.is_in_doubt = True
        if on_poison != "raise":
            failed.parked_at = self.updated_at
            self.last_fingerprint = failed.fingerprint
        self.failure_index.update(failed)

    def _release(self, failed: PlaceFailures) -> None:
        failed.fate = None
        failed.parked_at = None
        self.failure_index.update(failed)

    def _action(self, event: ev.Action) -> None:
        self.last_action = f"{event.action}, by {event.who}"
        if event.request:
            self.requests = [*self.requests[-20:], event.request]
        if event.wait and event.wait.review and not self.open_review:  # answered just before
            event = event.model_copy(update={"wait": None})
        if event.action == "pause":
            self.pause = event
            self._enter("paused", event.wait)
        elif event.action == "resume":
            if event.budget or (self.pause and self.pause.over_budget):
                self.usd_allowed_from = self.usd
                self.budget = event.budget or self.budget
            if pilot := self.finished_pilot:
                self.pilots[pilot.stage] = pilot.units + event.more_units if event.more_units else 0
            self.pause = None
            self.queue = event.queue or self.queue
            self._requeue(event.wait)
        elif event.action == "answer" and self.review:
            self.review.answered = self.seq
            if self.phase == "waiting":
                self._requeue()
            elif self.phase == "paused":
                self.wait = None
        elif event.action == "cancel" and self.ending and self.ending.outcome != "succeeded":
            # It is the errbacks that keep crashing, and cancelling would only send them again.
            self._forget(lambda failed: failed.fate not in _OUTLIVE_THE_JOB)
            self._enter("finished")
        elif event.action == "cancel":
            why = f"Cancelled by {event.who}" + (f": {event.why}" if event.why else "")
            self._end(Ending(outcome="cancelled", why=why), by_owner=False)
        elif event.place:
            if event.place.part == "function" and event.action in ("accept", "restart"):
                code = self.failures_at(event.place).place.digest
                self.reuse_choices[event.place.stage or ""] = event.action, code
            if event.action == "restart" and event.place.stage:
                self._restart(event.place.stage)
            else:
                for place in event.places:
                    self._apply_action(self._keep(place), event)
            self.queue = event.queue or self.queue
            free = self.phase == "quarantined" and not self.failure_index.holding
            if free or (self.wait and self.wait.children and self.wait.children not in self.stages):
                self._requeue(event.wait)

    def _apply_action(self, failed: PlaceFailures, event: ev.Action) -> None:
        failed.attempts = 0
        failed.put_off = 0
        self.detours = 0
        self.detour_seconds = 0
        failed.put_off_seconds = 0
        failed.second_try = False
        self._release(failed)
        if saved := self.saved_progress_of(failed.place):
            if event.action == "supply" and failed.place.step in saved.started:
                saved.supply(failed.place.step, self.seq)
                return
            saved.release(failed.place.step)
            if event.action != "retry":
                del self.inside[failed.place.id]
        if event.action == "dismiss" and failed.before:
            self._drop(failed)
        elif event.action == "accept" and failed.place.part == "source":
            for saved in self.inside.values():
                saved.is_in_doubt |= saved.place.stage == failed.place.stage
            stage = self.stages[failed.place.stage or ""]
            stage.accepted = True
            stage.misaligned = True
        elif event.action not in ("retry", "accept"):
            failed.order = event.model_copy(update={"place": failed.place, "more": []})
            failed.ordered = self.seq
        elif failed.order and failed.order.action != "patch":
            failed.order = None
        if event.action == "patch":
            failed.patched = self.seq

    def _restart(self, name: str) -> None:
        if stage := self.stages.pop(name, None):
            self.units_done -= stage.done + len(stage.early)
        self.restarts[name] = self.seq
        self.pilots.pop(name, None)
        self.stage = next(reversed(self.stages), None)
        self.split = None
        self.streaks = {}
        self.intents = {}
        self._forget_saved_progress(lambda place: place.stage == name)
        self._forget(lambda failed: failed.place.stage == name)

    def _end(self, ending: Ending, by_owner: bool = True) -> None:
        ending.stage = ending.stage or self.current_stage
        self.ending = ending
        self.suspect = False
        self.intent = None
        self.intents = {}
        self.streaks = {}
        self.review = None
        kept = ("raise",) if ending.outcome == "cancelled" else _OUTLIVE_THE_JOB
        self._forget(lambda failed: failed.fate not in kept)
        self._forget_saved_progress(lambda place: not self._is_skipped(place))
        self.progressed = self.seq
        if not by_owner:
            # Only an owner delivers an ending, so the job goes to a worker once more.
            self._requeue()
