"""Runs the unit loop. A unit goes from the feed, through a call, to the buffer and the log.

`run_map` and `run_step` are the ways in. `Scheduler` decides when each of a map's calls is made,
and when what came of it is saved. A call takes the general path, through `Caller.make`, or else
the fast one, through `QuickCalls`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from time import monotonic

from lazaretto.errors import LookBeforeRetry, WrongForStage
from lazaretto.model import rules
from lazaretto.model.events import Requeued, Settled
from lazaretto.model.limits import Delay
from lazaretto.model.position import REACHED, RUNNING
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoints import CAREFUL_UNITS
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer, Outcomes, SourceFacts
from lazaretto.tasks.units.calling import Caller, Transactions
from lazaretto.tasks.units.executors import (
    MOST_QUICK_THREADS,
    ConcurrentCalls,
    attempt,
    get_ready,
    make_at_own_position,
)
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.gate import Gate
from lazaretto.tasks.units.operator_actions import is_left_out
from lazaretto.tasks.units.pending import Pending, Slot, UnitCall
from lazaretto.tasks.units.pilot_notes import PilotNotes
from lazaretto.tasks.units.quick_calls import QuickCalls
from lazaretto.tasks.units.reading import RowReader
from lazaretto.tasks.units.retries import Backlog, Retries
from lazaretto.tasks.units.rows import NUMBER


def run_map(run: Run, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """Run every unit that the feed has, then finish the stage, unless that was only a pilot."""
    buffer = buffer_for(run, feed.stage, options, feed)
    buffer.pilot = PilotNotes(run.log, caller, options) if feed.pilot else None
    if run.state.intents:
        run.suspend(rules.cut_short(run.state, "its run ended before it had an outcome"))
    with closing(feed):
        with _scheduling(run, caller, buffer, options) as scheduler:
            scheduler.run_all(RowReader(feed, options))
            feed.refuse_if_grown()
        if feed.is_cut_short:
            buffer.save()
        else:
            _finish_stage(run, feed, buffer, options)


def run_step(run: Run, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """Run a step's one unit and finish the stage. A cheap step is saved with what comes next."""
    buffer = buffer_for(run, feed.stage, options, feed)
    for pending in feed:
        if pending.saved:  # A redo leaves it skipped.
            buffer.add(pending, pending.saved)
            break
        call = attempt(run, caller, pending, options)
        if call.error is not None:
            if not (options.idempotent and caller.can_repeat(call)):
                caller.blame(call)
            with _scheduling(run, caller, buffer, options) as scheduler:
                scheduler.retry(call)
            buffer.save()
            continue
        buffer.add_call(call)
        if not (pending.is_behind_cursor or run.state.failures_at(pending.place).fate):
            run.checkpoints.save_in_time(buffer.take(finished=True), options, now=pending.alone)
            return
        buffer.save()
    _finish_stage(run, feed, buffer, options)


@contextmanager
def _scheduling(
    run: Run, caller: Caller, buffer: CheckpointBuffer, options: StageOptions
) -> Iterator["Scheduler"]:
    scheduler = Scheduler(run, caller, buffer, options)
    with closing(scheduler), run.finishing_calls_by(scheduler.finish_and_save):
        yield scheduler


def buffer_for(
    run: Run, stage: str, options: StageOptions, source: SourceFacts
) -> CheckpointBuffer:
    return CheckpointBuffer(run.checkpoints, stage, options, source, run.options.governance)


def _finish_stage(run: Run, feed: Feed, buffer: CheckpointBuffer, options: StageOptions) -> None:
    buffer.move_cursor(feed.reached, feed.cursor)
    if parked := rules.why_stage_cannot_finish(
        run.state, feed.stage, run.tracker.policy(options, feed.reached)
    ):
        # A shard's cursor may have passed others' units, which help to find its own again.
        if run.state.is_shard:
            run.checkpoints.save(buffer.take())
        buffer.save()
        run.suspend(parked)
    buffer.finish_stage()


# While units are being read, how long an output or an intent may wait to share its write.
_GATHER_SECONDS = 0.05
_LOOK_EVERY = 0.1
# Under `concurrency=`, calls take the fast path once so many in a row have been so short.
_QUICK_IN_A_ROW = 32
_QUICK_SECONDS = 0.001
# Units that share a transaction hold their locks for about so long.
_TOGETHER_SECONDS = 0.05


class Scheduler:
    """Holds the units of one map that are ready, running, or waiting until a time.

    It lives on the thread that runs the job. Concurrency 1 is its simplest case: the next unit
    starts only when this one has ended. With more, a call counts towards the concurrency until
    its outcome is saved or shares a checkpoint by choice, and a waiting unit does not count.
    """

    def __init__(
        self,
        run: Run,
        caller: Caller,
        buffer: CheckpointBuffer,
        options: StageOptions,
    ) -> None:
        self._run = run
        self._counters = run.hooks.counters
        self._caller = caller
        self._buffer = buffer
        self._options = options
        self._clock = run.hooks.clock
        self._backlog = Backlog()
        self._outcomes = Outcomes(run.log, caller.stage, buffer, options)
        self._retries = Retries(run, caller, buffer, options, self._backlog, self._outcomes)
        self._gate = Gate(run, options) if options.limit else None
        self._concurrent = None
        self._busy: set[UnitCall] = set()
        if options.concurrency > 1:
            self._concurrent = ConcurrentCalls(run.tracker, caller, options.concurrency)
            self._busy = self._concurrent.busy
            # A unit's own records must not come before those of the steps that made its input.
            run.checkpoints.save()
        self._gathered_at = monotonic()
        # Whether anything of a unit matters but its output and its time.
        is_more = options.batch_size or options.limit or options.cost.ms or options.cost.usd
        most_threads = 1 if options.transaction else MOST_QUICK_THREADS
        self._may_be_quick = options.shares_checkpoints and not (
            is_more or caller.is_async or options.concurrency > most_threads
        )
        # While quick calls are made here: what adds the outputs that they have so far.
        self._pass_finished: Callable[[], None] | None = None
        self._quick_in_a_row = 0
        # Under `transaction=`: the rows whose receipts the log has, and the unit up to which it or
        # the receipts have everything.
        self._free_slots: list[int] = []
        self._safe_up_to = 0
        self._free_saved_slots()
        # A unit that commits by itself should be found out before it shares a transaction.
        self._may_share_transaction = False

    def run_all(self, reader: RowReader) -> None:
        """Run every unit of the feed until it has an outcome."""
        while reader.has_more():
            if not (self._may_be_quick and reader.has_rows and self._is_ready_to_be_quick(reader)):
                self._take(reader.next_batch())
            elif self._caller.transactions:
                self._make_together(reader, self._caller.transactions)
            else:
                self._make_quickly(reader)
        self._work(to_the_end=True)

    def retry(self, call: UnitCall) -> None:
        """Go on with a call that has failed elsewhere, until its unit has an outcome."""
        self._ended([call])
        self._work(to_the_end=True)

    @property
    def _is_idle(self) -> bool:
        """Return whether a new unit has nothing to wait for."""
        retries = self._retries
        return not (self._busy or self._backlog or retries.outages or retries.ends_run)

    def _is_ready_to_be_quick(self, reader: RowReader) -> bool:
        if self._concurrent:
            if self._quick_in_a_row < _QUICK_IN_A_ROW or reader.have_earlier:
                return False
            deadline = monotonic() + QuickCalls.SECONDS
            while self._busy and (left := deadline - monotonic()) > 0:
                self._gather(left)
            if self._busy:  # Beside one slow call, the others must not keep waiting like this.
                self._quick_in_a_row = -CAREFUL_UNITS
        return self._is_idle and self._outcomes.are_all_passed

    def _make_quickly(self, reader: RowReader) -> None:
        """Call the next rows, until a moment has passed or one needs the general path."""
        self._get_ready_to_be_quick(reader.first())
        room = CAREFUL_UNITS - self._buffer.count % CAREFUL_UNITS
        quick = QuickCalls(self._caller, self._counters, on_threads=bool(self._concurrent))
        if self._concurrent:
            rows = reader.read_ahead(self._options.concurrency, room)
            begun = self._concurrent.make_quickly(quick, rows)
            done = len([*takewhile(lambda row: row[NUMBER] in quick.outputs, begun)])
            self._pass_quick(quick, reader, done)
            calls = [*map(quick.call_of, begun[done:])]
            reader.take(len(calls))
            for call in calls:
                self._outcomes.expect(call.batch)
            self._counters[REACHED] = (begun or rows)[-1][NUMBER]
            self._concurrent.adopt(quick, calls)
            self._save_if_due()
            self._work(to_the_end=False)
            return

        def pass_finished() -> None:
            self._pass_quick(quick, reader, len(quick.outputs))

        self._pass_finished = pass_finished
        quick.make(islice(reader, room), RUNNING)
        self._pass_finished = None
        pass_finished()
        if calls := [*quick.unusual.values()]:
            reader.take(1)
            self._ended(calls)
            self._work(to_the_end=False)
        else:
            self._save_if_due()

    def _get_ready_to_be_quick(self, first: Pending) -> None:
        self._run.before_unit(first.place)
        self._caller.setup.have_ready(first)
        self._run.tracker.count_from(first.stage, first.number, None, self._options)

    def _make_together(self, reader: RowReader, transactions: Transactions) -> None:
        """Call the next rows in one transaction. If that is lost, each gets one of its own."""
        rows = reader.read_for_transaction(self._options.most_in_transaction)
        if len(rows) < 2 or not self._may_share_transaction:
            self._take(reader.next_batch())
            return
        slot = self._reserve_slot(rows[0][NUMBER])
        self._get_ready_to_be_quick(reader.first())
        quick = QuickCalls(self._caller, self._counters, _TOGETHER_SECONDS, on_threads=False)
        calls, error = transactions.make_together(quick, rows, reader.take, slot)
        self._may_share_transaction = error is None
        if error is None:
            self._ended_here(calls)
        elif calls and isinstance(error, LookBeforeRetry | WrongForStage):
            first = self._caller.prepare(calls[0].batch[:1])
            first.error = error
            self._ended([first])
        else:
            self._retries.one_by_one(calls)
        self._work(to_the_end=False)

    def _reserve_slot(self, first: int) -> Slot:
        """Return where the receipt goes of the call that begins with this unit."""
        # A receipt that follows outcomes which a crash would lose could not move the cursor.
        has_gap = not self._concurrent and self._buffer.passed != self._safe_up_to
        if has_gap or not self._free_slots:
            self._save()
        return Slot(self._free_slots.pop(), first - 1 if self._concurrent else self._buffer.passed)

    def _free_saved_slots(self) -> None:
        if transactions := self._caller.transactions:
            in_use = {call.slot.number for call in self._busy}
            self._free_slots = [n for n in reversed(range(transactions.slots)) if n not in in_use]
            self._safe_up_to = self._buffer.passed

    def _pass_quick(self, quick: QuickCalls, reader: RowReader, count: int) -> None:
        """Add the outputs of the next so many rows, as if one call had made them all."""
        if count:
            self._outcomes.add([quick.as_one_call(reader.take(count))])
            self._retries.succeeded()

    def _take(self, batch: Sequence[Pending]) -> None:
        """See to the next units of the feed. Returns when there is room for more."""
        first = batch[0]
        if first.earlier:
            self._outcomes.pass_reused_before(first)
            self._start_again_if_held_up()
            if first.earlier.is_reused:
                self._take_reused(first)
                return
        if first.saved:
            self._outcomes.add_saved(first, first.saved)
        else:
            self._counters[REACHED] = first.number if len(batch) == 1 else batch[-1].number
            call = self._caller.prepare(batch)
            self._outcomes.expect(batch)
            if first.has_history:
                self._retries.recall(call)
            if (
                first.is_new
                and self._is_idle
                and not (first.alone or self._gate or self._concurrent)
            ):
                get_ready(self._run, self._caller, call)
                self._make_here(call)
            else:
                self._backlog.add(call)
        self._work(to_the_end=False)

    def _start_again_if_held_up(self) -> None:
        if self._outcomes.is_held_up:
            why = "a unit was to take the output of an equal one, which was left out"
            self._run.suspend(Requeued(why=why, stage=self._caller.stage))

    def _take_reused(self, carrier: Pending) -> None:
        self._outcomes.add_saved(carrier, Settled(unit=carrier.number, key=carrier.entry.key))
        self._save()
        if not self._run.hooks.watches_each_unit:
            self._run.before_unit(carrier.place)
        self._work(to_the_end=False)

    def finish_and_save(self) -> None:
        """Start nothing more, and leave no work under way or unsaved."""
        if self._pass_finished:  # The source has failed, or come to a unit that must run alone.
            self._pass_finished()
        while self._busy:
            self._gather(_LOOK_EVERY)
        self._retries.end_run()
        if self._buffer.has_work:
            self._save()

    def close(self) -> None:
        """Let go of the threads and permits as the stage is left, finished or not."""
        if self._concurrent:
            self._concurrent.close()
        if self._gate:
            self._gate.close()

    def _work(self, *, to_the_end: bool) -> None:
        while self._backlog or self._busy or self._retries.ends_run:
            if self._retries.ends_run:
                self.finish_and_save()
            self._start_again_if_held_up()
            is_overdue = monotonic() - self._gathered_at > _GATHER_SECONDS
            if is_overdue and self._concurrent and self._concurrent.have_ended:
                self._gather(0)
                continue
            # The intents of several units can share a write.
            if not (to_the_end or self._options.idempotent or is_overdue) and self._wants_more():
                return
            delay = self._start_calls()
            if self._retries.ends_run:
                continue
            if not to_the_end and self._wants_more():
                break
            if self._busy:
                self._gather(min(delay.ask_in, _LOOK_EVERY) if delay else _LOOK_EVERY)
            elif delay:
                self._wait(delay)
        self._start_again_if_held_up()

    def _wants_more(self) -> bool:
        """Return whether another unit could start, if it were read from the source."""
        backlog = self._backlog
        if not self._concurrent:
            return not backlog
        if not self._outcomes.have_room:
            return False
        if self._retries.outages:
            return not (self._busy or backlog.lowest(self._retries.is_in_outage))
        ready = backlog.ready
        if self._gate and self._gate.is_paused:  # a unit that was postponed makes a poor probe
            ready = [call for call in ready if not call.was_put_off]
        if any(call.batch[0].alone for call in ready[:1]):
            return False
        return len(self._busy) + len(ready) < self._options.concurrency

    def _start_calls(self) -> Delay | None:
        """Start all calls that can start. Returns the delay of the next one, if it has one."""
        admitted: list[UnitCall] = []
        delay = None
        while not (self._retries.ends_run or self._outcomes.is_held_up):
            self._backlog.wake(self._clock.now())
            call = self._next_call(admitted)
            if not call or call.due:
                delay = self._until_due(call)
                break
            will_be_made = self._get_ready(call)
            if self._retries.ends_run:
                break
            if will_be_made and self._gate and (delay := self._gate.ask(call)):
                break
            self._backlog.ready.remove(call)
            if not will_be_made:
                self._ended([call])
            elif not self._concurrent or call.batch[0].alone:
                self._make_here(call)
            elif self._options.idempotent:
                self._start([call])
            else:
                admitted.append(call)
        if admitted and not self._retries.ends_run:
            for call in admitted:
                self._buffer.add_mid_run(self._caller.intent_of(call))
            self._save()
            self._start(admitted)
        return delay

    def _next_call(self, admitted: list[UnitCall]) -> UnitCall | None:
        """Return the next call, if there is room for it. It may still have to wait."""
        backlog = self._backlog
        retries = self._retries
        under_way = len(self._busy) + len(admitted)
        if not self._concurrent:
            return backlog.lowest(lambda call: True)
        if retries.outages:  # one alone goes on being tried
            return None if under_way else backlog.lowest(retries.is_in_outage)
        if under_way >= self._options.concurrency or not backlog.ready:
            return None
        call = backlog.ready[0]
        if self._gate and self._gate.is_paused:
            call = next((each for each in backlog.ready if not each.was_put_off), call)
        if under_way and call.batch[0].alone:
            return None
        if retries.may_park(call) and any(map(retries.may_park, self._busy)):
            return None
        return call

    def _until_due(self, call: UnitCall | None) -> Delay | None:
        waiting = self._backlog.waiting
        if not (call := call or (waiting[0] if waiting else None)):
            return None
        left = max(0, call.due - self._clock.now())
        return Delay(left, left, f"{call.batch[0].place} waits: {call.waits_for}")

    def _get_ready(self, call: UnitCall) -> bool:
        """Prepare a call, or return False if it has its outcome without being made.

        A limit may have this asked again.
        """
        if call.is_ready:
            self._run.before_unit(call.batch[0].place)
            return True
        if self._retries.unwinds_before(call):
            return False
        if call.batch[0].alone:
            self._save()
        if get_ready(self._run, self._caller, call) and self._gate:
            self._gate.weigh(call, self._caller.items_of(call))
        call.is_ready = not call.outputs and call.error is None
        return call.is_ready

    def _make_here(self, call: UnitCall) -> None:
        if self._caller.transactions:
            call.slot = self._reserve_slot(call.unit.number)
        shares = self._options.shares_checkpoints and not self._caller.is_step
        if shares and not call.batch[0].alone:
            self._run.tracker.count_from(self._caller.stage, call.unit.number, None, self._options)
            self._counters[RUNNING] = call.unit.number
            self._caller.make(call)
            self._counters[RUNNING] = 0
        else:
            if self._buffer.has_unsaved and not self._caller.transactions:
                self._save()
            make_at_own_position(self._caller, call, self._options)
        self._may_share_transaction |= call.error is None
        self._ended_here([call])

    def _ended_here(self, calls: list[UnitCall]) -> None:
        self._ended(calls)
        self._safe_up_to = self._buffer.passed

    def _start(self, calls: list[UnitCall]) -> None:
        assert self._concurrent
        self._count_from_first_unsettled()
        for call in calls:
            if self._caller.transactions:
                call.slot = self._reserve_slot(call.unit.number)
                self._count_from_first_unsettled()
            self._concurrent.start(call)

    def _wait(self, delay: Delay) -> None:
        """Nothing is running, and nothing can start."""
        backlog = self._backlog
        if backlog.waiting and not self._retries.outages:
            left = max(0, backlog.waiting[0].due - self._clock.now())
            delay = delay._replace(ask_in=min(delay.ask_in, left))
        if self._buffer.has_work and self._run.checkpoints.policy.due(self._options):
            self._save()
        first = (backlog.ready or backlog.waiting)[0].batch[0]
        stay = delay.seconds > rules.LONGEST_IDLE and backlog.has_halves
        self._run.wait(first.place, self._options, delay._replace(seconds=0) if stay else delay)

    def _gather(self, timeout: float) -> None:
        assert self._concurrent
        write_seconds = 0 if self._options.saves_in_bulk else self._run.log.write_seconds
        if calls := self._concurrent.collect(timeout, write_seconds):
            self._run.owned.unwind_if_suspended()
            self._ended(calls)
            self._gathered_at = monotonic()
        # A slow unit must not keep the others' outputs unsaved.
        elif self._buffer.has_work and self._run.checkpoints.policy.due(self._options):
            self._save()

    def _ended(self, calls: list[UnitCall]) -> None:
        """Take in what came of these calls. It shares one write, where one is due."""
        retries = self._retries
        if self._gate:
            self._gate.ended(calls)
        done = [call for call in calls if call.error is None]
        failed = [call for call in calls if call.error is not None]
        self._outcomes.add(done)
        ends_outage = not all(map(is_left_out, done)) and retries.succeeded()
        if failed:
            failed.sort(key=lambda call: call.unit.number)
            self._outcomes.add([call for call in failed if retries.handle(call)])
        is_quick = all(call.seconds < _QUICK_SECONDS for call in calls)
        self._quick_in_a_row = self._quick_in_a_row + len(calls) if is_quick else 0
        # A failure is in the store before its unit's next attempt starts.
        if failed or ends_outage or calls[0].batch[0].alone:
            self._save()
        else:
            self._save_if_due()

    def _save_if_due(self) -> None:
        if self._buffer.is_full or self._run.checkpoints.policy.due(self._options):
            self._save()

    def _save(self) -> None:
        self._buffer.save()
        self._retries.saved()
        self._free_saved_slots()
        if self._busy:
            self._count_from_first_unsettled()

    def _count_from_first_unsettled(self) -> None:
        first = self._buffer.passed + 1
        self._run.tracker.count_from(self._caller.stage, first, None, self._options)
