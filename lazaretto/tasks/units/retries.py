"""Decides what follows when a call has raised: a wait, two halves, poison, or the run's end.

`Backlog` holds the calls that are still to be made, which are ready now or wait until a time.
"""

from bisect import insort
from collections.abc import Callable, Sequence
from copy import deepcopy
from operator import attrgetter

from lazaretto import errors, shared_clock
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer, Outcomes
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.operator_actions import leave_out
from lazaretto.tasks.units.pending import Pending, UnitCall
from lazaretto.values.copies import NO_COPY


class Backlog:
    """The calls that a `Scheduler` has yet to start.

    Attributes:
        ready: the lowest unit first. So a retry goes before new units, and a batch is halved depth
            first.
        waiting: the first to be due first.
    """

    def __init__(self) -> None:
        self.ready: list[UnitCall] = []
        self.waiting: list[UnitCall] = []

    def __bool__(self) -> bool:
        return bool(self.ready or self.waiting)

    def add(self, call: UnitCall) -> None:
        if call.due:
            insort(self.waiting, call, key=attrgetter("due"))
        else:
            insort(self.ready, call, key=attrgetter("unit.number"))

    def wake(self, now: float) -> None:
        """Make the calls ready whose wait is over."""
        while self.waiting and self.waiting[0].due <= now:
            call = self.waiting.pop(0)
            call.due = 0
            self.add(call)

    def lowest(self, waits_for: Callable[[UnitCall], bool]) -> UnitCall | None:
        """Return the call with the lowest unit, of those that are ready or worth waiting for."""
        calls = [*self.ready[:1], *filter(waits_for, self.waiting)]
        return min(calls, key=attrgetter("unit.number"), default=None)

    @property
    def has_halves(self) -> bool:
        """Return whether a batch is being halved, which a new run would begin again."""
        return any(call.is_half for call in self.ready)


# The items of units that an outage may have poisoned are kept, up to so many.
_MOST_KEPT = 10_000


class Retries:
    """Deals with the failed calls of a `Scheduler`, without ending the run where it can.

    It adds to the buffer, which is saved before any unit starts again.

    Attributes:
        ends_run: whether something has happened after which no more calls may start.
        outages: the series of failures with the same error, which may not be their units' fault.
    """

    def __init__(
        self,
        run: Run,
        caller: Caller,
        buffer: CheckpointBuffer,
        options: StageOptions,
        backlog: Backlog,
        outcomes: Outcomes,
    ) -> None:
        self.ends_run = False
        self.outages = rules.outages(run.state, options.concurrency)
        self._run = run
        self._caller = caller
        self._buffer = buffer
        self._options = options
        self._backlog = backlog
        self._outcomes = outcomes
        # The failed calls that must end the run, and any other reason to end it.
        self._fatal: list[UnitCall] = []
        self._why_unwind = ""
        # The fingerprints that have poisoned a unit even just after the job function ran again.
        parked = run.state.failure_index.parked[caller.stage].values()
        self._proven = {failed.fingerprint for failed in parked}
        self._newly_poisoned = 0
        # Units that were poisoned since the last success, by `Place.id`.
        self._poisoned: dict[str, Pending] = {}

    def recall(self, call: UnitCall) -> None:
        """Prepare this run's first call of a unit that has failed before, by what the log says."""
        first = call.batch[0]
        failed = self._run.state.failures_at(first.place)
        if failed.fate:
            self._keep_item(first)
        elif failed.due_at and (left := (failed.due_at - shared_clock.now()).total_seconds()) > 0:
            call.due = self._run.hooks.clock.now() + left
            call.waits_for = "its next attempt"
        if not failed.fate and self._needs_new_setup(first):
            first.alone = True

    def handle(self, call: UnitCall) -> bool:
        """Record a failed call. True if its unit is now skipped or deferred, and so has outputs."""
        assert call.error is not None
        if not (event := self._judge(call)):
            self._fatal.append(call)
            self.ends_run = True
            return False
        self._record(event, call)
        call.batch[0].has_history = True
        if isinstance(event, ev.Halved):
            middle = (len(call.batch) + 1) // 2
            for half in (call.batch[:middle], call.batch[middle:]):
                self._again(half).is_half = True
        elif isinstance(event, ev.Waiting) or event.verdict == "retry":
            self._again(call.batch, event)
        else:
            self._leave_out(call, event)
        return bool(call.outputs)

    def _record(self, event: ev.Failure | ev.Waiting | ev.Halved, call: UnitCall) -> None:
        self._buffer.add_mid_run(event)
        if isinstance(event, ev.Failure):
            self._run.checkpoints.tell_once_saved(event, call.error)

    def _judge(self, call: UnitCall) -> ev.Failure | ev.Waiting | ev.Halved | None:
        """Return what to record mid-run of a failed call, or None if it has to end the run."""
        error = call.error
        options = self._options
        if not (isinstance(error, Exception) and self._run.hooks.retries_mid_run):
            return None
        if isinstance(error, errors.LookBeforeRetry):
            return None
        verdict = self._caller.judge(call, also_poisoned=self._newly_poisoned)
        has_copy = self._caller.can_repeat(call)
        is_batch = len(call.batch) > 1
        event = verdict and rules.mid_run_event(verdict, has_copy=has_copy, is_batch=is_batch)
        if not event:
            return None
        deciding = rules.deciding_member(self._run.state, error, options.transient)
        may_be_outage = rules.may_be_outage(deciding)
        if options.concurrency == 1 and not isinstance(event, ev.Halved):
            if event.wait and (event.wait.seconds or 0) > rules.LONGEST_IDLE:
                return None
            # The next unit has no attempt to spare for finding what this one has left broken.
            if isinstance(event, ev.Failure) and may_be_outage and not options.idempotent:
                return None
        failed = self._run.state.failures_at(call.batch[0].place)
        if not may_be_outage or failed.second_try:
            return event
        in_order = options.concurrency == 1 or call.batch[0].alone
        again = bool(failed.failures or failed.put_off or call.is_half) and not in_order
        return event.model_copy(update={"like": call.fingerprint, "again": again})

    def one_by_one(self, calls: list[UnitCall]) -> None:
        """Have these calls' units made again, each by itself. No attempt is used."""
        for call in calls:
            for pending in call.batch:
                self._again([pending])

    def _again(
        self, batch: Sequence[Pending], after: ev.Failure | ev.Waiting | None = None
    ) -> UnitCall:
        for pending in () if self._caller.is_step else batch:
            pending.entry.item = deepcopy(pending.pristine)
        call = self._caller.prepare([*batch])
        if after:
            call.has_failed_here = True
            call.unit.attempt += isinstance(after, ev.Failure)
            call.was_put_off = isinstance(after, ev.Waiting)
        if after and after.wait and after.wait.seconds:
            call.due = self._run.hooks.clock.now() + after.wait.seconds
            call.waits_for = after.wait.why
        self._backlog.add(call)
        return call

    def _leave_out(self, call: UnitCall, failure: ev.Failure) -> None:
        leave_out(call, failure.verdict)
        self._newly_poisoned += 1
        if failure.like:
            self._keep_item(call.batch[0])
        # With one attempt, the job function did not run again before it. An outage calls for that.
        if self._options.max_attempts > 1 and self._options.idempotent:
            self._proven.add(failure.fingerprint)
        elif failure.like in self.outages and failure.like not in self._proven:
            self._unwind("many units failed with the same error, so the job function runs again")

    def _keep_item(self, pending: Pending) -> None:
        if pending.pristine is not NO_COPY and len(self._poisoned) < _MOST_KEPT:
            self._poisoned[pending.place.id] = pending

    def succeeded(self) -> bool:
        """Note that a unit is done.

        Returns whether that has ended an outage, which must be saved at once.
        """
        poisoned = self._poisoned
        if poisoned:
            self._poisoned = {}
        if not self.outages:
            return False
        if self._options.idempotent:
            for event in rules.second_tries(self._run.state, self._options.concurrency):
                self._try_once_more(event, poisoned.get(event.place.id))
        return True

    def _try_once_more(self, event: ev.SecondTry, pending: Pending | None) -> None:
        self._buffer.add_mid_run(event)
        if pending:
            self._outcomes.take_back(pending)
            self._again([pending])
        elif self._run.state.failures_at(event.place).before:
            self._unwind("an outage is over, so the units that failed during it are tried again")

    def saved(self) -> None:
        """Note that the log now has all that was added here."""
        self._newly_poisoned = 0
        self.outages = rules.outages(self._run.state, self._options.concurrency)

    def is_in_outage(self, call: UnitCall) -> bool:
        name = call.batch[0].place.id
        return any(name in alike.units for alike in self.outages.values())

    def may_park(self, call: UnitCall) -> bool:
        """Return whether this is a retry whose failure would park the job.

        Only one of those can count.
        """
        if call.unit.attempt == 1:
            return False
        state = self._run.state
        place = call.batch[0].place
        policy = self._policy()
        ends_stage = rules.on_poison_at(state, place, policy) in ("park", "raise")
        return ends_stage and rules.is_last_attempt(state, place, policy)

    def unwinds_before(self, call: UnitCall) -> bool:
        """Return whether the job function is to run again from the top before this call.

        Jobs rely on that to reopen what their own code has opened, such as a connection.
        """
        if not call.has_failed_here:
            return False
        first = call.batch[0]
        state = self._run.state
        is_last = rules.is_last_attempt(state, first.place, self._policy())
        failed = state.failures_at(first.place)
        is_new = (failed.failures or failed.put_off_seconds >= self._options.retry_for) and (
            failed.fingerprint not in self._proven
        )
        if is_last and is_new:
            self._unwind(f"the job function runs again before the last attempt of {first.place}")
        elif self._needs_new_setup(first):
            self._unwind(f"{first.place} is run again on a new setup= value")
        return self.ends_run

    def _needs_new_setup(self, pending: Pending) -> bool:
        options = self._options
        return bool(options.setup) and rules.needs_new_setup(
            self._run.state,
            pending.place,
            self._policy(),
            idempotent=True,  # otherwise it is new in each run anyway
            has_transient=bool(options.transient),
        )

    def _policy(self) -> ev.Policy:
        tracker = self._run.tracker
        return tracker.policy(self._options, tracker.units_expected)

    def _unwind(self, why: str) -> None:
        self._why_unwind = why
        self.ends_run = True

    def end_run(self) -> None:
        """End the run if `ends_run` says so. No call may be under way."""
        fatal = sorted(self._fatal, key=lambda call: call.unit.number)
        why = self._why_unwind
        self._fatal = []
        self._why_unwind = ""
        if fatal and self._options.idempotent:
            self._blame_first(*fatal)
        elif fatal:
            self._blame_all(fatal)
        elif why:
            self._buffer.save()
            self._run.suspend(ev.Requeued(why=why, stage=self._caller.stage))

    def _blame_first(self, first: UnitCall, *others: UnitCall) -> None:
        """End the run with the first call's failure.

        The others use no attempt, and are run alone next.
        """
        split = None
        if hard := [call for call in others if not self._caller.is_put_off(call)]:
            last = hard[-1].batch[-1].number
            split = ev.Place(
                part="unit", stage=self._caller.stage, unit=hard[0].unit.number, last=last
            )
        self._buffer.save(split)
        self._caller.blame(first, others)

    def _blame_all(self, calls: list[UnitCall]) -> None:
        """Record each failed call, since none may run again unasked.

        The most serious ends the run.
        """
        verdicts = {call: self._caller.judge(call) for call in calls}
        gravest = min(calls, key=lambda call: _mildness(verdicts[call]))
        for call, verdict in verdicts.items():
            if call is not gravest and isinstance(verdict, ev.Failure | ev.Waiting):
                self._record(verdict, call)
        self._buffer.save()
        self._caller.blame(gravest)


def _mildness(verdict: ev.Event | None) -> int:
    if isinstance(verdict, ev.Failure):
        return 1 + ("park", "raise", "defer", "skip", "retry").index(verdict.verdict)
    return 6 if isinstance(verdict, ev.Waiting | ev.Requeued) else 0
