"""The parts of one run put together, and the ways in which a run ends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple, NoReturn

from celery.exceptions import WorkerShutdown, WorkerTerminate

from lazaretto import django_db, errors
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.limits import Delay
from lazaretto.model.position import Position
from lazaretto.model.state import JobState
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import JobOptions, Shared
from lazaretto.tasks.run.checkpoints import CheckpointWriter
from lazaretto.tasks.run.failures import CallFacts, FailureReporter
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import WENT_BACK, OwnedLog, Suspended
from lazaretto.tasks.run.tracker import PositionTracker
from lazaretto.tasks.unit import running

_NOT_FAILURES = (Suspended, KeyboardInterrupt, WorkerShutdown, WorkerTerminate)
_NO_CALL = CallFacts()
# How often a run that waits looks for a reason to stop.
_LOOK_EVERY = 0.1


class App(NamedTuple):
    """What a run needs to know of the app that its job belongs to."""

    # The top package of the job function, whose code is the app's wherever it is installed.
    package: str
    # Returns the setting `retention`, which may be set only after the job has been defined.
    retention: Callable[[], float | None]


class Run:
    """One run of a job function, on the thread that has taken the job.

    Its parts do the everyday work, and each changes only its own fields. `Run` itself ends the
    run, which needs them all: work that is under way is saved before the final record is chosen.

    Attributes:
        owned: owns the log, and holds the final record.
        checkpoints: writes checkpoints.
        tracker: publishes where the run is.
        masker: learns the secrets in each unit's input. Whoever keeps log lines must use this one.
        error: the exception that has ended the run, if one has.
        identity: stands for this run in whatever outlives it.
    """

    def __init__(
        self, log: Log, options: JobOptions, hooks: Hooks, backoff: float, masker: Masker, app: App
    ) -> None:
        self.log = log
        self.app = app
        self.options = options.for_child(log.state.parent) if log.state.parent else options
        self.hooks = hooks
        self.masker = masker
        self.owned = OwnedLog(log)
        self.checkpoints = CheckpointWriter(self.owned, hooks)
        self.tracker = PositionTracker(
            self.owned, self.checkpoints, hooks, self.masker, self.options.policy(backoff)
        )
        self.error: BaseException | None = None
        self.identity = object()
        self._failures = FailureReporter(log, hooks, self.masker, options.governance)
        self._thread = threading.get_ident()
        self._wind_up: Callable[[], object] = self.checkpoints.save

    @property
    def state(self) -> JobState:
        return self.log.state

    @cached_property
    def job_log(self) -> Log:
        """The log that answers for finished stages: a shard's parent's, and else the run's own."""
        if not self.state.is_shard:
            return self.log
        return Log(self.log.reader.store, self.state.public_id, self.log.by).view()

    def execute(self, work: Callable[["Run"], ev.Event]) -> None:
        """Do `work` as the job's own code, and write the record that it returns or that ends it."""
        self.hooks.started(self.owned)
        place = ev.Place(part="delivery" if self.state.ending else "code")
        with suppress(Suspended), self.at(place, self.options):
            self.suspend(work(self))
        self.hooks.unwound(self.owned.final_record)
        final_record = self.owned.final_record
        if self.owned.give_up() and isinstance(final_record, ev.Failure):
            self.hooks.charged(self.log, final_record, self.error)

    def note_read(self, stage: str) -> None:
        """The outputs of this map are being read, other than as the items of another."""
        is_by_unit = (
            running.get(None)
            or self._thread != threading.get_ident()
            or self.tracker.position.place.part == "setup"
        )
        (self.checkpoints.read_by_units if is_by_unit else self.checkpoints.read_by_job).add(stage)

    def before_unit(self, place: ev.Place) -> None:
        """End the run here if it was asked to, or has spent its budget."""
        self.owned.unwind_if_suspended()
        if why := self._interruption(place):
            self.suspend(ev.Requeued(why=why))
        django_db.drop_dead_connections()
        if pause := self._pause_for_budget():
            self.suspend(pause)

    def reason_to_stop(self, place: ev.Place) -> str | None:
        """Why `before_unit` would end the run, if it would. Any thread may ask."""
        if why := self._interruption(place):
            return why
        return "the job has spent its budget" if self._pause_for_budget() else None

    def _interruption(self, place: ev.Place) -> str | None:
        # The log is whole again. A new run sees to all else that was lost, such as the job's turn.
        return WENT_BACK if self.log.own_writes.has_mended else self.hooks.interruption(place)

    @property
    def budget(self) -> float | None:
        """The dollars that it may spend, from its start or from when it was last allowed more."""
        return self.state.budget or self.job_log.state.budget or self.options.max_cost_usd

    def _pause_for_budget(self) -> ev.Action | None:
        if not (cap := self.budget) or self.hooks.watches_each_unit:
            return None
        unsaved = self.checkpoints.policy.usd
        return rules.over_budget(self.state, self.job_log.state, unsaved, cap, self.log.by)

    def wait(self, place: ev.Place, options: Shared, delay: Delay) -> None:
        """Nothing is running, and the unit at `place` cannot start: sleep, or free the worker."""
        self.before_unit(place)
        if delay.seconds > rules.LONGEST_IDLE and not self.hooks.inline:
            self.suspend(rules.free_worker(place, delay))
        self.tracker.move_to_wait(place, options)
        with self.hooks.waiting():
            self.hooks.clock.sleep(min(delay.ask_in, _LOOK_EVERY))

    @contextmanager
    def winding_up_by(self, wind_up: Callable[[], object]) -> Iterator[None]:
        """For a stage that may have calls under way, or outcomes unsaved."""
        self._wind_up = wind_up
        try:
            yield
        finally:
            self._wind_up = self.checkpoints.save

    def wind_up(self) -> None:
        """Let all work that is under way end, and save it."""
        if self.owned.suspended or self._thread != threading.get_ident():
            return
        wind_up = self._wind_up
        self._wind_up = lambda: None  # winding up may meet a failure, which comes here again
        try:
            wind_up()
        finally:
            self._wind_up = wind_up

    def suspend(self, final_record: ev.Event | errors.CorruptLog) -> NoReturn:
        """Save what can be saved, and end the run with `final_record`."""
        if not isinstance(final_record, errors.CorruptLog):
            self.wind_up()
        self.owned.suspend(final_record)

    def fail(self, error: BaseException, options: Shared, call: CallFacts = _NO_CALL) -> NoReturn:
        """End the run for `error`, which counts against the current position."""
        if isinstance(error, _NOT_FAILURES):
            raise error
        self.owned.unwind_if_suspended()
        self.error = error
        position = self.tracker.position
        if not isinstance(error, errors.CorruptLog):
            self.wind_up()  # first, since a verdict rests on what the log holds
        self.suspend(self._failures.record_for(error, position, options, call)[0])

    def judge(
        self, error: BaseException, position: Position, options: Shared, call: CallFacts
    ) -> tuple[ev.Event | None, str]:
        """The record that `error` would end the run with, and its fingerprint. Nothing is written.

        There is no record for what is not a failure of the job's.
        """
        if isinstance(error, _NOT_FAILURES):
            return None, ""
        record, fingerprint = self._failures.record_for(error, position, options, call)
        return None if isinstance(record, errors.CorruptLog) else record, fingerprint

    @contextmanager
    def charging(self, options: Shared) -> Iterator[None]:
        """Count any error in the block against the position that the run then has."""
        try:
            yield
        except BaseException as error:
            self.fail(error, options)

    @contextmanager
    def at(self, place: ev.Place, options: Shared) -> Iterator[None]:
        """Count any error in the block against `place`."""
        self.tracker.move(place, options)
        with self.charging(options):
            yield

    def fail_at(self, place: ev.Place, error: Exception) -> NoReturn:
        """End the run for `error` at `place`. No `except` in the job or a unit can catch it."""
        self.wind_up()
        self.tracker.move(place, self.options)
        self.fail(error, self.options)

    def found_damage(self, log: Log, damage: errors.CorruptLog) -> NoReturn:
        """End the run for damage in `log`, which may be that of a shard's parent."""
        if log is self.log:
            self.suspend(damage)
        problem = f"The log of job {log.state.id}, which this one reads, is damaged. {damage}"
        place = ev.Place(part="output", stage=self.tracker.position.place.stage)
        self.fail_at(place, errors.Rejected(problem))
