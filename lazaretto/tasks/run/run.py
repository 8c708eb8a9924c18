"""One run of a job function, from a claim to the moment that it gives the job up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NoReturn

from celery.exceptions import WorkerShutdown, WorkerTerminate

from lazaretto import django_db, errors
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.model.summary import progress
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import JobOptions, Shared, StageOptions
from lazaretto.tasks.run.checkpoint_policy import CAREFUL_UNITS, CheckpointPolicy
from lazaretto.tasks.run.failures import Judge
from lazaretto.tasks.run.hooks import Hooks, Position

NO_INPUT = object()
_ASSUMED_UNITS = 1000
# These keep a record that steps share small.
_MOST_STEPS, _LARGE_STEP = 250, 4096

_NOT_OURS_TO_CATCH = (KeyboardInterrupt, WorkerShutdown, WorkerTerminate)


class Suspended(BaseException):
    """Unwinds the job function. Not an `Exception`, so that the job cannot catch it by accident."""


class Run:
    def __init__(
        self, log: Log, options: JobOptions, backoff: float, hooks: Hooks, masker: Masker
    ) -> None:
        options = _as_child(options, log.state.parent) if log.state.parent else options
        self.log, self.options, self.hooks = log, options, hooks
        self._backoff, self.masker = backoff, masker
        self._claim, self._thread = log.state.since, threading.get_ident()
        self.show_progress()
        self._stray = self.state.failed_in is not None
        self.suspended = False
        # Written only once the job function has unwound, so that its `finally` blocks
        # never overlap the next run.
        self.last_word: ev.Event | errors.CorruptLog | None = None
        self.error: BaseException | None = None
        self.position = Position(place=ev.Place(part="code"), policy=options.policy(backoff))
        self._policy, self._policy_for = self.position.policy, tuple[Shared, int]((options, 0))
        self.poisoned_elsewhere, self.setup_seconds = 0, 0.0
        # The last stage that the job's code has come through.
        self.previous: str | None = None
        self.cadence = CheckpointPolicy(log.write_seconds, log.state.cleared)
        # Cheap steps that wait for a checkpoint to share.
        self.unsaved: list[ev.Checkpoint] = []
        self.last_saved: ev.Checkpoint | None = None
        self._wind_up: Callable[[], object] = self.save
        # Whether the scene is one that counts units, and is up to date.
        self.counting = False
        self.careful = log.state.suspect or hooks.watches_each_unit
        # Stands for this run where something must outlive it.
        self.identity = object()
        self.judge = Judge(log, options, hooks, masker)

    @property
    def state(self) -> JobState:
        return self.log.state

    @cached_property
    def origin(self) -> Log:
        """The log that answers for the stages before a shard's own. Any other job's is its own."""
        if not self.state.is_shard:
            return self.log
        return Log(self.log.reader.store, self.state.public_id, self.log.by).view()

    @property
    def owns(self) -> bool:
        return self.state.phase == "running" and self.state.since == self._claim

    def append(self, event: ev.Event) -> None:
        """Add to the log, or unwind if the job is no longer ours."""
        self.go_on()
        if not self.log.update(lambda _: event if self.owns else None):
            self.suspend(None)

    def save(self, checkpoint: ev.Checkpoint | None = None) -> None:
        """Write the steps that are unsaved, and `checkpoint`, as one record."""
        if not (parts := [*self.unsaved, checkpoint] if checkpoint else self.unsaved):
            return
        took = float(f"{self.log.write_seconds * 1000:.2g}")
        shared = {
            "steps": parts[:-1],
            "write_ms": took,
            "setup_ms": round(self.setup_seconds * 1000),
        }
        self.append(parts[-1].model_copy(update=shared))
        self.setup_seconds = 0
        self.unsaved, self.last_saved, self.counting = [], parts[-1], False
        self.careful = self.state.suspect or self.hooks.watches_each_unit
        self.cadence.saved(self.log.write_seconds)
        self.hooks.progressed()

    def save_in_time(self, step: ev.Checkpoint, options: Shared, *, now: bool = False) -> None:
        self.unsaved.append(step)
        large = (
            len(self.unsaved) >= _MOST_STEPS
            or any(unit.blob for unit in step.units)
            or len(step.model_dump_json()) > _LARGE_STEP
        )
        now = now or (self.state.split is not None and self.state.split.stage == step.stage)
        if now or large or self.careful or self.cadence.due(options):
            self.save()

    @contextmanager
    def winding_up_by(self, wind_up: Callable[[], object]) -> Iterator[None]:
        self._wind_up = wind_up
        try:
            yield
        finally:
            self._wind_up = self.save

    def wind_up(self) -> None:
        """Let all work that is under way end, and save it."""
        if not self.suspended and self._thread == threading.get_ident():
            wind_up, self._wind_up = self._wind_up, lambda: None
            try:
                wind_up()
            finally:
                self._wind_up = wind_up

    def suspend(self, last_word: ev.Event | errors.CorruptLog | None) -> NoReturn:
        if last_word is not None and not isinstance(last_word, errors.CorruptLog):
            self.wind_up()
        if not self.suspended:
            self.suspended, self.last_word = True, last_word
        raise Suspended

    def go_on(self) -> None:
        """Unwind again if the job's code has swallowed a suspension."""
        if self.suspended:
            raise Suspended

    def show_progress(self, stage: str | None = None, total: int | None = None) -> None:
        """Count what the log holds; `stage` may be one that has no checkpoint yet."""
        self._progress = progress(self.state, stage, total)

    def before_unit(self, place: ev.Place) -> None:
        self.go_on()
        if why := self.hooks.interruption(place):
            self.suspend(ev.Requeued(why=why))
        django_db.drop_dead_connections()
        if (cap := self.options.max_cost_usd) and not self.hooks.watches_each_unit:
            self._keep_within(cap)

    def _keep_within(self, cap: float) -> None:
        state = self.state
        spent = state.usd + self.cadence.usd - state.usd_allowed_from
        if state.parent and state.is_shard:  # each has an equal share of what was left
            job = self.origin.state
            spent *= len(job.stages[state.parent.stage].children)
            spent += 0 if state.usd_allowed_from else job.usd - job.usd_allowed_from
        if spent + 1e-9 >= cap:
            why = f"it has spent its max_cost_usd of ${cap:g}; `resume` allows as much again"
            self.suspend(ev.Action(action="pause", who=self.log.by, why=why, over_budget=True))

    def must_announce(self, options: StageOptions) -> bool:
        """For a run that is `careful`: whether the next unit needs a scene and an intent."""
        return self.hooks.watches_each_unit or not self.cadence.announced_enough(options)

    def count_from(self, stage: str, number: int, total: int | None, options: Shared) -> None:
        """Enter a scene that stands for the units from `number` on."""
        known = self._progress.total if self._progress.stage == stage else None
        self.show_progress(stage, total or known)
        place = ev.Place(part="unit", stage=stage, unit=number, last=number + CAREFUL_UNITS - 1)
        self.move(place, options, counting=True)

    @property
    def units_expected(self) -> int:
        # Until a source's size is known, its first few rows would make any share look large.
        return self._progress.total or max(self._progress.done, _ASSUMED_UNITS)

    def move(
        self,
        place: ev.Place,
        options: Shared,
        item: object = NO_INPUT,
        *,
        once: bool = False,
        counting: bool = False,
    ) -> None:
        """Say where the run is, before it does anything there."""
        self.go_on()
        units = self.units_expected
        if self._policy_for[0] is not options or self._policy_for[1] != units:
            self._policy_for, self._policy = (
                (options, units),
                options.policy(self._backoff, units, self.poisoned_elsewhere),
            )
        policy = self._policy
        self._stray = self._stray and place.stage != self.state.failed_in
        in_unit, state = place.part == "unit", self.state
        shown = None if item is NO_INPUT else self.masker.preview(item)
        # A source is announced only until the first checkpoint: after that, one more death is free.
        fresh = place.part == "source" and state.progressed < self._claim
        if once or (state.suspect and (fresh or place.part in ("unit", "setup"))):
            self.append(ev.Intent(place=place, policy=policy, input=shown, once=once))
        self.position = Position(
            place=place,
            policy=policy,
            seq=state.seq,
            input=shown,
            strayed=bool(place.stage) and self._stray,
            timeout=options.unit_timeout if in_unit else None,
            memory=options.unit_memory if in_unit else None,
            progress=self._progress,
            shard_of=state.public_id if state.is_shard else None,
            shared=counting or bool(self.unsaved),
            counting=counting,
        )
        self.counting = counting
        self.hooks.enter(self.position)

    @contextmanager
    def at(
        self, place: ev.Place, options: Shared, item: object = NO_INPUT, *, once: bool = False
    ) -> Iterator[None]:
        """Charge whatever goes wrong in the block to `place`."""
        self.move(place, options, item, once=once)
        with self.charging(options):
            yield

    @contextmanager
    def charging(self, options: Shared) -> Iterator[None]:
        """Charge whatever goes wrong in the block to where the run then is."""
        try:
            yield
        except (Suspended, *_NOT_OURS_TO_CATCH):
            raise
        except BaseException as error:
            self.go_on()
            self.error, position = error, self.position
            if not isinstance(error, errors.CorruptLog):
                self.wind_up()  # first, since a verdict rests on what the log holds
            self.suspend(self.judge.verdict(error, position, options))

    def give_up(self, place: ev.Place, error: Exception) -> NoReturn:
        """Charge `error` to `place`, past any `except` in the job's code or in a unit."""
        self.wind_up()
        with self.at(place, self.options):
            raise error

    def found_damage(self, log: Log, damage: errors.CorruptLog) -> NoReturn:
        if log is self.log:
            self.suspend(damage)
        problem = f"The log of job {log.state.id}, which this one reads, is damaged. {damage}"
        self.give_up(
            ev.Place(part="output", stage=self.position.place.stage), errors.Rejected(problem)
        )

    def attempt(self, work: Callable[[], ev.Event]) -> None:
        """Do `work` as the job's own code. Afterwards `last_word` says how the run ended."""
        place = ev.Place(part="delivery" if self.state.ending else "code")
        with suppress(Suspended), self.at(place, self.options):
            self.suspend(work())

    def conclude(self) -> None:
        """Write the last word, unless the job is no longer ours."""
        word = self.last_word
        if isinstance(word, errors.CorruptLog):
            self.log.park_damaged(word)
        else:
            self.log.update(lambda _: word if self.owns else None)


def _as_child(options: JobOptions, parent: ev.Parent) -> JobOptions:
    caps = filter(None, (options.max_cost_usd, parent.max_cost_usd))
    changes = {
        "checkpoint": "auto" if parent.short else options.checkpoint,
        "idempotent": options.idempotent and not parent.once,
        "max_cost_usd": min(caps, default=None),
    }
    return options.model_copy(update=changes)
