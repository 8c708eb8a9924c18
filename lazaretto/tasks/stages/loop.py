"""`job.loop`: a source whose next item is the output of the unit before."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json

from lazaretto.errors import CorruptLog, Poison
from lazaretto.evidence.masking import storable
from lazaretto.model.events import Settled
from lazaretto.sources.base import Entry, Source
from lazaretto.storage.log.rows import latest
from lazaretto.storage.log.values import Chain
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import LoopOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.runners import Exact


class Turns(Source[Any]):
    def __init__(
        self,
        first: Any,
        until: Callable[[Any], object],
        options: LoopOptions,
        decode: Callable[[Any, int], Any],
    ) -> None:
        self._first, self._until, self._options, self._decode = first, until, options, decode
        # The last turn that has an output, with that output as JSON data.
        self.last: tuple[int, Any] | None = None
        self.chain: Chain = []

    @property
    def reference(self) -> str:
        return "loop"

    def recall(self, run: Run, log: Log, name: str) -> None:
        """Read the last state, and no other."""
        try:
            if isinstance(unit := latest(log, name), Settled):
                values = log.reader.values
                self.chain = values.chain(unit.blob)
                seq = log.state.stages[name].latest
                self.last = (
                    unit.unit,
                    from_json(self.chain[-1][1]) if self.chain else values.read(unit, seq),
                )
        except CorruptLog as damage:
            run.found_damage(log, damage)

    @property
    def state(self) -> Any:
        """A copy of its own for each reader, since a turn or `until` may change it in place."""
        return self._decode(self.last[1], self.last[0]) if self.last else self._first

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        turn, most, label = cursor or 0, self._options.max_turns, self._options.label
        while not self._until(self.state):
            if turn >= most:
                raise Poison(
                    f"The loop has had its {most} turns, and until= does not hold yet. Raise "
                    "max_turns= and retry, or cancel the job."
                )
            turn, state = turn + 1, self.state
            key = f"{storable(str(label(state)))[:200]}#{turn}" if label else str(turn)
            yield Entry(key, state, turn)


def run_turns(run: Run, name: str, turns: Turns, caller: Caller, options: LoopOptions) -> None:
    feed = Feed(run, name, turns, options)
    ledger = CheckpointBuffer(run, name, options, feed)
    for pending in feed:
        Exact(run, caller, ledger, options).settle([pending])
        if not isinstance(output := ledger.outputs[-1], Settled):
            stored = run.log.reader.values.keep_state(output, pending.number, turns.chain)
            ledger.outputs[-1] = Settled(unit=pending.number, key=pending.entry.key, **vars(stored))
            turns.last = pending.number, output
        run.save_in_time(ledger.close(), options, now=pending.alone)
    feed.total = feed.reached
    run.save(ledger.close(sealed=True))
