"""Puts the parts of one run together, and ends the run in each of the ways that it can end.

For an exception, it gathers the evidence and asks the rules what that means.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from time import monotonic
from typing import NamedTuple, NoReturn

from celery.exceptions import WorkerShutdown, WorkerTerminate

from lazaretto import django_db, errors
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.events import fingerprint
from lazaretto.model.limits import Delay
from lazaretto.model.position import InStep, Position
from lazaretto.model.state import JobState
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import JobOptions, Shared
from lazaretto.tasks.run.checkpoints import CheckpointWriter
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import WENT_BACK, OwnedLog, Suspended
from lazaretto.tasks.run.tracker import PositionTracker
from lazaretto.tasks.unit import Declaration, audit_of, running, usd_in


class CallFacts(NamedTuple):
    """What the unit loop knows of a call that has failed, beyond its exception."""

    # What it, and any that failed beside it, have spent, decided and accessed.
    declarations: Sequence[Declaration] = ()
    # How long it took, where it had no position of its own by which to measure that.
    seconds: float | None = None
    # It was given a `setup=` value that had not been made just for it.
    on_old_setup: bool = False
    # The inner step that its error came from.
    step: InStep | None = None


def _described(error: BaseException) -> str:
    name = type(error).__name__
    message = _message(error)
    if isinstance(error, errors.LazarettoError | errors.TimedOut | errors.OutcomeUnknown):
        return message
    return f"{name}: {message}" if message else name


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"


_NOT_FAILURES = (Suspended, KeyboardInterrupt, WorkerShutdown, WorkerTerminate)
_NO_CALL = CallFacts()
# How often a run that waits looks for a reason to stop.
_LOOK_EVERY = 0.1


class App(NamedTuple):
    """What a run needs to know of the app that its job belongs to."""

    job_function: Callable[..., object]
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
        only_catches_up: the job has ended, and this run is only to copy its last commits.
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
        self.only_catches_up = log.state.must_catch_up and hooks.commits
        self._connections_checked_at = 0.0
        self._thread = threading.get_ident()
        self._finish_and_save: Callable[[], object] = self.checkpoints.save

    @property
    def state(self) -> JobState:
        return self.log.state

    @cached_property
    def job_log(self) -> Log:
        """Return the log that answers for finished stages: a shard's parent's, or the run's own."""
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
        """Note that this map's outputs are being read, other than as the items of another."""
        is_by_unit = (
            running.get(None)
            or self._thread != threading.get_ident()
            or self.tracker.position.place.part == "setup"
        )
        (self.checkpoints.read_by_units if is_by_unit else self.checkpoints.read_by_job).add(stage)

    def before_unit(self, place: ev.Place, *, in_transaction: bool = False) -> None:
        """End the run here if it was asked to, or has spent its budget."""
        self.owned.unwind_if_suspended()
        if why := self._interruption(place):
            self.suspend(ev.Requeued(why=why))
        # The check takes a round trip, and a transaction that is cut off uses no attempt anyway.
        if not in_transaction or monotonic() - self._connections_checked_at > _LOOK_EVERY:
            django_db.drop_dead_connections()
            self._connections_checked_at = monotonic()
        if pause := self._pause_for_budget():
            self.suspend(pause)

    def reason_to_stop(self, place: ev.Place) -> str | None:
        """Return why `before_unit` would end the run, if it would. Any thread may ask."""
        if why := self._interruption(place):
            return why
        return "the job has spent its budget" if self._pause_for_budget() else None

    def _interruption(self, place: ev.Place) -> str | None:
        # The log is whole again. A new run sees to all else that was lost, such as the job's turn.
        return WENT_BACK if self.log.own_writes.has_mended else self.hooks.interruption(place)

    @property
    def budget(self) -> float | None:
        """Return the dollars that the job may spend, since its start or its last allowance."""
        return self.state.budget or self.job_log.state.budget or self.options.max_cost_usd

    def _pause_for_budget(self) -> ev.Action | None:
        if not (cap := self.budget) or self.hooks.watches_each_unit:
            return None
        unsaved = self.checkpoints.policy.usd
        return rules.over_budget(self.state, self.job_log.state, unsaved, cap, self.log.by)

    def wait(self, place: ev.Place, options: Shared, delay: Delay) -> None:
        """Sleep or free the worker, while nothing runs and the unit at `place` cannot start."""
        self.before_unit(place)
        if delay.seconds > rules.LONGEST_IDLE and not self.hooks.inline:
            self.suspend(rules.free_worker(place, delay))
        self.tracker.move_to_wait(place, options)
        with self.hooks.waiting():
            self.hooks.clock.sleep(min(delay.ask_in, _LOOK_EVERY))

    @contextmanager
    def finishing_calls_by(self, finish_and_save: Callable[[], object]) -> Iterator[None]:
        """Have the run use this way to finish a stage's calls under way, and save its outcomes."""
        self._finish_and_save = finish_and_save
        try:
            yield
        finally:
            self._finish_and_save = self.checkpoints.save

    def finish_and_save(self) -> None:
        """Let all work that is under way end, and save it."""
        if self.owned.suspended or self._thread != threading.get_ident():
            return
        finish_and_save = self._finish_and_save
        self._finish_and_save = lambda: None  # it may meet a failure, which comes here again
        try:
            finish_and_save()
        finally:
            self._finish_and_save = finish_and_save

    def suspend(self, final_record: ev.Event | errors.CorruptLog) -> NoReturn:
        """Save what can be saved, and end the run with `final_record`."""
        if not isinstance(final_record, errors.CorruptLog):
            self.finish_and_save()
        self.owned.suspend(final_record)

    def fail(self, error: BaseException, options: Shared, call: CallFacts = _NO_CALL) -> NoReturn:
        """End the run for `error`, which counts against the current position."""
        if isinstance(error, _NOT_FAILURES):
            raise error
        self.owned.unwind_if_suspended()
        self.error = error
        position = self.tracker.position
        if not isinstance(error, errors.CorruptLog):
            self.finish_and_save()  # first, since a verdict rests on what the log holds
        self.suspend(self._record_for(error, position, options, call)[0])

    def judge(
        self, error: BaseException, position: Position, options: Shared, call: CallFacts
    ) -> tuple[ev.Event | None, str]:
        """Return the record that `error` would end the run with, and its fingerprint.

        Nothing is written. There is no record for what is not a failure of the job's.
        """
        if isinstance(error, _NOT_FAILURES):
            return None, ""
        record, fingerprint = self._record_for(error, position, options, call)
        return None if isinstance(record, errors.CorruptLog) else record, fingerprint

    def _record_for(
        self, error: BaseException, position: Position, options: Shared, call: CallFacts
    ) -> tuple[ev.Event | errors.CorruptLog, str]:
        """Return an error's record and its fingerprint, which it has even if it uses no attempt."""
        state = self.state
        position = position.in_step(call.step)
        # The stage's `transient=` does not apply to an inner step that is not idempotent.
        transient = () if call.step and call.step.once else options.transient
        deciding = rules.deciding_member(state, error, transient)
        if isinstance(deciding, errors.CorruptLog):
            return deciding, ""
        evidence = self._evidence(error, deciding, position)
        if call.seconds is not None:
            evidence = evidence.model_copy(update={"seconds": round(call.seconds, 3)})
        raised = rules.Raised(
            error=error,
            deciding=deciding,
            message=self.masker.text(_message(deciding), 2000),
            evidence=evidence,
            position=position,
            transient=transient,
            at_shutdown=self.hooks.stopping(),
            on_old_setup=call.on_old_setup,
        )
        event = rules.exception_raised(state, raised, random.random())
        if call.declarations:
            audit = audit_of(call.declarations, self.options.governance)
            event = event.model_copy(update={"usd": usd_in(call.declarations) or 0, "audit": audit})
        return event, fingerprint(state.task, position.place, "exception", evidence)

    def _evidence(
        self, error: BaseException, deciding: BaseException, position: Position
    ) -> ev.Evidence:
        if isinstance(deciding, errors.UnknownEncoding):
            self.masker.preview(deciding.line)
        stack = stacks.of_exception(error, deciding)
        others = [_described(each) for each in rules.members_of(error) if each is not deciding]
        message = _described(deciding)
        if others:
            message += f" (with {len(others)} more in its group: {'; '.join(others[:10])})"
        code = deciding.code if isinstance(deciding, SystemExit) else None
        unverified = deciding if isinstance(deciding, errors.Unverified) else None
        evidence = ev.Evidence(
            detail=self.masker.text(message, 1000),
            error=type(deciding).__name__,
            exit_code=code if isinstance(code, int) else None,
            stack=self.masker.text(stack.text, 10_000) if stack.frames else "",
            frames=[*map(storable, stack.frames)],
            input=position.input,
            output=self.masker.preview(unverified.output) if unverified else None,
        )
        return self.hooks.complete(evidence)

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
        self.finish_and_save()
        self.tracker.move(place, self.options)
        self.fail(error, self.options)

    def found_damage(self, log: Log, damage: errors.CorruptLog) -> NoReturn:
        """End the run for damage in `log`, which may be that of a shard's parent."""
        if log is self.log:
            self.suspend(damage)
        problem = f"The log of job {log.state.id}, which this one reads, is damaged. {damage}"
        place = ev.Place(part="output", stage=self.tracker.position.place.stage)
        self.fail_at(place, errors.Rejected(problem))
