"""The ways of making a stage's calls one after another."""

from abc import ABC, abstractmethod
from time import monotonic

from lazaretto.model.events import Settled
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoint_policy import CAREFUL_UNITS
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.orders import carry_out_orders
from lazaretto.tasks.units.pending import Pending, UnitCall

# Between units that are quicker than this, nothing is looked at but the clock.
_LOOK_EVERY = 0.01


class Runner(ABC):
    """Decides when a stage's calls are made, and when their outcomes are saved."""

    def __init__(
        self, run: Run, caller: Caller, buffer: CheckpointBuffer, options: StageOptions
    ) -> None:
        self._run = run
        self._caller = caller
        self._buffer = buffer
        self._options = options

    @abstractmethod
    def take(self, batch: list[Pending]) -> None:
        """See to one call. Its outcomes reach the buffer in order, now or later."""

    def finish(self) -> None:
        """Wait for all that was taken, and blame any of it that has failed."""
        return

    def wind_up(self) -> None:
        """Leave no work under way or unsaved."""
        self.finish()
        if self._buffer.has_work or self._run.checkpoints.unsaved:
            self._buffer.save()

    def close(self) -> None:
        """The stage is being left, whether or not it is finished."""
        return

    def _pass(self, pending: Pending) -> None:
        """For a unit that an earlier run did ahead of its turn."""
        self._buffer.add(pending, pending.saved, size_of(pending.saved))
        if self._buffer.is_full:
            self._buffer.save()


class EachSavedRunner(Runner):
    """Each call has a position and a checkpoint of its own.

    This is the default, and how a unit that must run alone is run in any stage.
    """

    def take(self, batch: list[Pending]) -> None:
        if batch[0].saved:
            self._pass(batch[0])
        else:
            self._buffer.add_call(self.settle(batch))
            self._buffer.save()

    def settle(self, batch: list[Pending]) -> UnitCall:
        """The call, with its outputs. If it fails, the run ends here."""
        run = self._run
        caller = self._caller
        first = batch[0]
        if first.alone:
            run.checkpoints.save()
        run.before_unit(first.place)
        call = caller.prepare(batch)
        if first.alone:
            carry_out_orders(run, caller, call)
        if not call.outputs:
            run.hooks.found(call.args)
            if self._options.setup:
                caller.setup.have_ready(first)
            caller.announce(call, once=not self._options.idempotent)
            caller.make(call)
            if call.error is not None:
                caller.blame(call)
        if first.landmark and not isinstance(output := call.outputs[0][0], Settled):
            stored = vars(run.log.reader.values.keep(output))
            unit = Settled(unit=first.number, key=first.entry.key, **stored, mark=first.landmark)
            call.outputs = [(unit, 0)]
        return call


class SharedCheckpointRunner(Runner):
    """For `checkpoint="auto"`: calls share a position and a checkpoint.

    All of `take` is on the path of a unit that may itself last a microsecond.
    """

    # When, and at which unit, to look again for a request to stop or a checkpoint that is due.
    _look_at_time = 0.0
    _look_at_unit = 0

    def take(self, batch: list[Pending]) -> None:
        first = batch[0]
        if first.saved:
            self._pass(first)
            return
        if not self._look_at_time:
            self._begin_stretch(first)
        tracker = self._run.tracker
        call = self._caller.prepare(batch)
        tracker.count_running(first.number)
        self._caller.make(call)
        if call.error is not None:
            self._caller.blame(call)
        tracker.count_running(0)
        if (
            self._buffer.add_call(call)
            or call.began + call.seconds >= self._look_at_time
            or first.number >= self._look_at_unit
        ):
            self._look_at_time = 0
            if self._buffer.is_full or self._run.checkpoints.policy.due(self._options):
                self._buffer.save()

    def _begin_stretch(self, first: Pending) -> None:
        self._run.before_unit(first.place)
        self._caller.setup.have_ready(first)
        self._run.tracker.count_from(first.stage, first.number, None, self._options)
        self._look_at_time = monotonic() + _LOOK_EVERY
        self._look_at_unit = first.number + CAREFUL_UNITS - 1 - self._buffer.count % CAREFUL_UNITS


def size_of(unit: Settled | None) -> int:
    return len(unit.model_dump_json()) if unit else 0
