"""Notes what each call of a pilot has taken, for its checkpoint and so for the forecast."""

from time import monotonic

from lazaretto.model.events import Tried
from lazaretto.model.limits import per_second
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import UnitCall
from lazaretto.values.copies import NO_COPY

# The inputs of so many units are kept, to be shown beside their outputs.
INPUTS_KEPT = 10


class PilotNotes:
    """Describes the calls of one run's pilot. Only the thread that runs the job uses it."""

    def __init__(self, log: Log, caller: Caller, options: StageOptions) -> None:
        self._log = log
        self._caller = caller
        self._options = options
        self._last_ended: float | None = None
        known = log.state.stages.get(caller.stage)
        self._room = INPUTS_KEPT - (known.done - known.reused.units if known else 0)

    def of(self, call: UnitCall, usd: float) -> Tried:
        """Describe a call that has just gone well.

        Its time includes reading its items and saving its outputs.
        """
        options = self._options
        seconds = call.seconds + (0 if options.saves_in_bulk else self._log.write_seconds)
        if self._last_ended and options.concurrency == 1:
            seconds = monotonic() - self._last_ended
        rates = zip(options.limit, call.weights, strict=False)
        paced = (weight / per_second(limit.rate) for limit, weight in rates if limit.rate)
        # Under `concurrency`, the first units need not be the first to end.
        room = INPUTS_KEPT if call.unit.number <= INPUTS_KEPT else max(0, self._room)
        first = call.batch[:room] if room else []
        self._room -= len(first)
        items = {e.entry.key: e.entry.item if e.pristine is NO_COPY else e.pristine for e in first}
        tried = Tried(
            unit=call.unit.number,
            count=len(call.batch),
            ms=round(seconds * 1000, 3),
            limit_ms=round(max(paced, default=0) * 1000, 3),
            usd=usd,
            inputs={key: self._caller.shown_item(item) for key, item in items.items()},
        )
        self._last_ended = monotonic()
        return tried

    def interrupt(self) -> None:
        """Note that the time since the last call was that of a failure, and is in its record."""
        self._last_ended = None
