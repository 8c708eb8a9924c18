"""A stage's outputs, streamed from its checkpoints."""

from collections.abc import Iterator
from typing import Any, TypeVar

from lazaretto.errors import CorruptLog, Rejected
from lazaretto.model.events import Checkpoint, Settled
from lazaretto.model.state import JobState
from lazaretto.storage.history import History
from lazaretto.tasks.codec import Codec
from lazaretto.tasks.run import Run
from lazaretto.tasks.sources.base import Entry, Source

T = TypeVar("T")


def done_units(
    history: History, state: JobState, name: str, after: tuple[int, int] = (0, 0)
) -> Iterator[tuple[int, int, Settled]]:
    """Each unit that has an output, in order, after the record and the unit in `after`.

    With it come the record that gives its place in the order, and the one that holds its output.
    """
    stage = state.stages[name]
    for record in history.scan(state, max(stage.first, after[0]), stage.last):
        if not isinstance(event := record.event, Checkpoint) or event.stage != name:
            continue
        for unit in event.units:
            late = stage.late.get(unit.unit)
            if unit.unit <= after[1]:
                continue
            if late is None and unit.outcome == "done":
                yield record.seq, record.seq, unit
            elif late and unit.outcome != "done":
                filled = history.read(late).event
                assert isinstance(filled, Checkpoint)
                yield record.seq, late, filled.units[0]
            after = record.seq, unit.unit


class Outputs(Source[T]):
    """What `job.map` returns: ordered, sized and re-iterable, and never all in memory.

    Skipped units are left out, so pair outputs with inputs by `items()`, not by `zip`.
    """

    def __init__(self, run: Run, stage: str, codec: Codec) -> None:
        self._run, self._stage, self._codec = run, stage, codec

    def __len__(self) -> int:
        return self._run.state.stages[self._stage].done

    def items(self) -> Iterator[tuple[str, T]]:
        """Each unit's key with its output."""
        return ((entry.key, entry.item) for entry in self.read(None))

    @property
    def skipped(self) -> list[str]:
        """The keys of the units that have no output."""
        skipped = self._run.state.stages[self._stage].skipped
        return sorted(skipped, key=skipped.__getitem__)

    @property
    def reference(self) -> str:
        return f"outputs of {self._stage}"

    def total(self) -> int:
        return len(self)

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        history = self._run.log.history
        try:
            for at, seq, unit in done_units(
                history, self._run.state, self._stage, cursor or (0, 0)
            ):
                yield Entry(unit.key, self._decode(history.value(unit, seq), unit), [at, unit.unit])
        except CorruptLog as damage:
            # As an exception, the job's code might catch it and go on with half the outputs.
            self._run.suspend(damage)

    def _decode(self, data: Any, unit: Settled) -> Any:
        try:
            return self._codec.decode(data)
        except Rejected as error:
            with self._run.charging(self._run.options):
                raise Rejected(
                    f'The stored output of stage "{self._stage}", unit {unit.unit} is of another '
                    f"type: {error}."
                ) from None
