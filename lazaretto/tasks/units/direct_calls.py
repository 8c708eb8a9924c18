"""Making a call on the thread that runs the job."""

from contextlib import closing
from time import monotonic

from lazaretto.model.position import RUNNING
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoint_policy import CAREFUL_UNITS
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.gate import Gate
from lazaretto.tasks.units.orders import carry_out_orders
from lazaretto.tasks.units.pending import Pending, UnitCall

# Between units that are quicker than this, nothing is looked at but the clock.
_LOOK_EVERY = 0.01


def settle(run: Run, caller: Caller, pending: Pending, options: StageOptions) -> UnitCall:
    """Run a step or a loop's turn, and return the call with its outputs. A failure ends the run.

    Only the job function can make such a unit's arguments again, so it is never retried within the
    same run.
    """
    if pending.alone:
        run.checkpoints.save()
    call = caller.prepare([pending])
    if get_ready(run, caller, call):
        if options.limit:
            _make_when_admitted(run, caller, call, options)
        else:
            make_announced(caller, call, options)
    if call.error is not None:
        caller.blame(call)
    return call


def _make_when_admitted(run: Run, caller: Caller, call: UnitCall, options: StageOptions) -> None:
    with closing(Gate(run, options)) as gate:
        gate.weigh(call, caller.items_of(call))
        if call.error is None:
            while delay := gate.ask(call):
                run.wait(call.batch[0].place, options, delay)
            make_announced(caller, call, options)
            gate.ended([call])


def get_ready(run: Run, caller: Caller, call: UnitCall) -> bool:
    """Do all that comes before a call. False if it has its outcome already, and is not made."""
    first = call.batch[0]
    run.before_unit(first.place)
    if first.alone or first.has_history:
        carry_out_orders(run, caller, call)
        if call.outputs or call.error is not None:
            return False
    run.hooks.found(call.args)
    caller.setup.have_ready(first)
    return True


def make_announced(caller: Caller, call: UnitCall, options: StageOptions) -> None:
    """Make the call under a position of its own, so that a crash is blamed on it."""
    caller.announce(call, once=not options.idempotent)
    caller.make(call)


class SharingCalls:
    """For `checkpoint="auto"`, one call at a time: they share a position and a checkpoint.

    All of `settle_new` is on the path of a unit that may itself last a microsecond.
    """

    def __init__(
        self, run: Run, caller: Caller, buffer: CheckpointBuffer, options: StageOptions
    ) -> None:
        self._run = run
        self._caller = caller
        self._buffer = buffer
        self._options = options
        self._counters = run.hooks.counters
        self._costs_only_time = not (options.cost.ms or options.cost.usd or options.batch_size)
        # When, and at which unit, to look again for a request to stop or a checkpoint that is due.
        self._look_at_time = 0.0
        self._look_at_unit = 0

    def make(self, call: UnitCall) -> None:
        first = call.batch[0]
        if not self._look_at_time:
            self._begin_stretch(first)
        self._counters[RUNNING] = first.number
        self._caller.make(call)
        self._counters[RUNNING] = 0

    def settle_new(self, batch: list[Pending]) -> UnitCall | None:
        """Call units that have no history, and add their outputs. Returns the call if it raised."""
        if not self._costs_only_time:
            self.make(call := self._caller.prepare(batch))
            return self._add(call)
        pending = batch[0]
        if not self._look_at_time:
            self._begin_stretch(pending)
        self._counters[RUNNING] = pending.number
        made = self._caller.make_first(pending)
        self._counters[RUNNING] = 0
        if isinstance(made, UnitCall):
            return self._add(made)
        output, began, ended = made
        is_large = self._buffer.add_plain(pending, output, ended - began)
        if is_large or ended >= self._look_at_time or pending.number >= self._look_at_unit:
            self._save_if_due()
        return None

    def _add(self, call: UnitCall) -> UnitCall | None:
        if call.error is not None:
            return call
        self._buffer.add_call(call)
        self._save_if_due()
        return None

    def _save_if_due(self) -> None:
        self.end_stretch()
        if self._buffer.is_full or self._run.checkpoints.policy.due(self._options):
            self._buffer.save()

    def end_stretch(self) -> None:
        """Something else has happened since the last call, so the next looks at everything."""
        self._look_at_time = 0

    def _begin_stretch(self, first: Pending) -> None:
        self._run.before_unit(first.place)
        self._caller.setup.have_ready(first)
        self._run.tracker.count_from(first.stage, first.number, None, self._options)
        self._look_at_time = monotonic() + _LOOK_EVERY
        self._look_at_unit = first.number + CAREFUL_UNITS - 1 - self._buffer.count % CAREFUL_UNITS
