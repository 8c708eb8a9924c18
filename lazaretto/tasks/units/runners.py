"""The ways of running a stage's units one after another."""

from abc import ABC, abstractmethod
from time import monotonic

from lazaretto.model.events import Settled
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoint_policy import CAREFUL_UNITS
from lazaretto.tasks.run.hooks import RUNNING
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import running
from lazaretto.tasks.units.buffer import MOST_BYTES, CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.feed import Pending

# Between units that are quicker than this, nothing is looked at but the clock.
_GLANCE = 0.01


class Lane(ABC):
    def __init__(
        self, run: Run, caller: Caller, ledger: CheckpointBuffer, options: StageOptions
    ) -> None:
        self._run, self._caller, self._ledger, self._options = run, caller, ledger, options

    @abstractmethod
    def take(self, batch: list[Pending]) -> None:
        """See to one call. Its outcomes reach the ledger in order, now or later."""

    def finish(self) -> None:
        """Wait for all that was taken, and charge any of it that has failed."""
        return

    def wind_up(self) -> None:
        """Leave no work under way or unsaved."""
        self.finish()
        if self._ledger.worked or self._run.unsaved:
            self._ledger.save()

    def close(self) -> None:
        return

    def _enter(self, pending: Pending, outcome: Settled | object, size: int = 0) -> None:
        ledger = self._ledger
        if isinstance(outcome, Settled):
            ledger.add_settled(outcome, size)
        else:
            ledger.add(pending.number, pending.entry.key, outcome, size)
        if not pending.late:
            ledger.passed, ledger.position = pending.number, pending.entry.cursor

    def _pass(self, pending: Pending) -> None:
        """For a unit that an earlier run did ahead of its turn."""
        self._enter(pending, pending.saved, size_of(pending.saved))
        if self._ledger.full:
            self._ledger.save()


class Exact(Lane):
    """Each call has a scene and a checkpoint of its own."""

    def take(self, batch: list[Pending]) -> None:
        if batch[0].saved:
            self._pass(batch[0])
        else:
            self.settle(batch)
            self._ledger.save()

    def settle(self, batch: list[Pending]) -> None:
        if batch[0].alone:
            self._run.save()
        self._run.before_unit(batch[0].place)
        unit = self._caller.unit(batch)
        outcomes = self._caller.settle(batch, unit)
        if called := self._caller.seconds:
            self._ledger.charge(unit, called)
        for pending, outcome in zip(batch, outcomes, strict=True):
            self._enter(pending, *outcome)


class Brisk(Lane):
    """Calls share a scene and a checkpoint. All here is on the path of a unit of a microsecond."""

    def __init__(
        self, run: Run, caller: Caller, ledger: CheckpointBuffer, options: StageOptions
    ) -> None:
        super().__init__(run, caller, ledger, options)
        self._counters, self._batched = run.hooks.counters, bool(options.batch_size)
        self._priced = bool(options.cost.ms or options.cost.usd or options.batch_size)
        self._glance_at, self._last = 0.0, 0

    def take(self, batch: list[Pending]) -> None:
        first, caller, ledger = batch[0], self._caller, self._ledger
        if first.saved:
            return self._pass(first)
        if not self._glance_at:
            self._prepare(first)
        unit, counters = caller.unit(batch), self._counters
        counters[RUNNING] = first.number
        token, began = running.set(unit), monotonic()
        try:
            if self._batched:
                outputs = caller.outputs(batch)
            else:
                output, size = caller.output(first)
        except BaseException as error:
            caller.blame(batch, unit, error, monotonic() - began)
        finally:
            running.reset(token)
            counters[RUNNING] = 0
        now = monotonic()
        if self._batched:
            for pending, outcome in zip(batch, outputs, strict=True):
                self._enter(pending, *outcome)
        else:
            ledger.numbers.append(first.number)
            ledger.keys.append(unit.key)
            ledger.outputs.append(output)
            ledger.size += size
            ledger.passed, ledger.position = first.number, first.entry.cursor
        if self._priced or unit._declarations:
            ledger.charge(unit, now - began)
        else:
            ledger.worked += 1
            ledger.seconds += now - began
            if now < self._glance_at and ledger.size < MOST_BYTES and first.number < self._last:
                return None
        self._glance_at = 0
        if ledger.full or self._run.cadence.due(self._options):
            ledger.save()
        return None

    def _prepare(self, first: Pending) -> None:
        self._run.before_unit(first.place)
        self._caller.set_up(first)
        if not self._run.counting:
            self._run.count_from(first.stage, first.number, None, self._options)
        self._glance_at = monotonic() + _GLANCE
        self._last = first.number + CAREFUL_UNITS - 1 - len(self._ledger.numbers) % CAREFUL_UNITS


def size_of(unit: Settled | None) -> int:
    return len(unit.model_dump_json()) if unit else 0
