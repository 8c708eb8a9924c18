"""`job.loop`: a source whose next item is the output of the unit before."""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import from_json

from lazaretto.errors import CorruptLog, Poison
from lazaretto.evidence.masking import storable
from lazaretto.model.events import Settled, Stored
from lazaretto.sources.base import Entry, Source
from lazaretto.storage.log.rows import latest
from lazaretto.storage.log.values import Chain
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import LoopOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.executors import settle
from lazaretto.tasks.units.feed import EarlierWork, Feed
from lazaretto.tasks.units.unit_loop import buffer_for


class LoopStates(Source[Any]):
    """Yields the state before each turn, for as long as `until` does not hold."""

    def __init__(
        self,
        first: Any,
        until: Callable[[Any], object],
        options: LoopOptions,
        decode: Callable[[Any, int], Any],
    ) -> None:
        self._first = first
        self._until = until
        self._options = options
        self._decode = decode
        # The last turn that has an output, with that output as JSON data.
        self._last: tuple[int, Any] | None = None
        self._chain: Chain = []

    @property
    def reference(self) -> str:
        return "loop"

    def recall(self, run: Run, log: Log, name: str) -> None:
        """Read the last state, and no other."""
        try:
            if isinstance(unit := latest(log, name), Settled):
                values = log.reader.values
                self._chain = values.chain(unit.blob)
                seq = log.state.stages[name].latest
                self._last = (
                    unit.unit,
                    from_json(self._chain[-1][1]) if self._chain else values.read(unit, seq),
                )
        except CorruptLog as damage:
            run.found_damage(log, damage)

    def keep(self, log: Log, turn: int, output: Any) -> Stored:
        """Store a turn's output, which is the next turn's state."""
        stored = log.reader.values.keep_state(output, turn, self._chain)
        self._last = turn, output
        return stored

    @property
    def state(self) -> Any:
        """A copy of its own for each reader, since a turn or `until` may change it in place."""
        return self._decode(self._last[1], self._last[0]) if self._last else self._first

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        turn = cursor or 0
        most = self._options.max_turns
        label = self._options.label
        while not self._until(self.state):
            if turn >= most:
                raise Poison(
                    f"The loop has had its {most} turns, and until= is still false. Increase "
                    "max_turns= and retry, or cancel the job."
                )
            turn += 1
            state = self.state
            key = f"{storable(str(label(state)))[:200]}#{turn}" if label else str(turn)
            yield Entry(key, state, turn)


def run_turns(
    run: Run, turns: LoopStates, caller: Caller, options: LoopOptions, earlier: EarlierWork | None
) -> None:
    feed = Feed(run, caller, turns, options, earlier=earlier)
    buffer = buffer_for(run, caller.stage, options, feed)
    for pending in feed:
        call = settle(run, caller, pending, options)
        if not isinstance(output := call.outputs[0][0], Settled):
            stored = turns.keep(run.log, pending.number, output)
            call.outputs = [
                (Settled(unit=pending.number, key=pending.entry.key, **vars(stored)), 0)
            ]
        buffer.add_call(call)
        run.checkpoints.save_in_time(buffer.take(), options, now=pending.alone)
    buffer.finish_stage()
