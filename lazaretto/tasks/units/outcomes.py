"""Bringing a map's outcomes to the buffer in order, whatever order they come in."""

from collections import deque
from typing import Any

from lazaretto.model.events import Settled
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.pending import Pending, UnitCall

# How far the others may get ahead of a slow or waiting unit.
MOST_AHEAD = 10_000
_MOST_BYTES_AHEAD = 64 * 2**20


class Outcomes:
    """Puts the outcomes of a `Scheduler`'s calls into the buffer, in the order of their units.

    Under `concurrency=`, a unit that finishes before earlier ones is saved as early. The cursor
    passes it once those have finished.

    Attributes:
        wants_landmark: units were skipped or deferred, so the next one that is done is to carry a
            checksum of its item, which helps to find them again.
        is_held_up: the next unit was to take the output of an equal one, which has none. Nothing
            more is passed, and it has to be read from the source again.
    """

    def __init__(
        self, log: Log, stage: str, buffer: CheckpointBuffer, options: StageOptions
    ) -> None:
        self.wants_landmark = bool(log.state.failure_index.without_landmark[stage])
        self.is_held_up = False
        self._values = log.reader.values
        self._buffer = buffer
        self._options = options
        self._overlapping = options.concurrency > 1
        # Then a unit that has to be listed is kept apart, so that the rest can be a span.
        self._makes_spans = not self._overlapping and (
            options.shares_checkpoints or options.at_once > 1
        )
        # The units that the cursor has not passed, in order; and the stored bytes of their outputs.
        self._unpassed: deque[Pending] = deque()
        self._bytes_ahead = 0

    @property
    def have_room(self) -> bool:
        """Whether more units may be read."""
        return (
            len(self._unpassed) < MOST_AHEAD + self._options.at_once
            and self._bytes_ahead < _MOST_BYTES_AHEAD
        )

    def expect(self, batch: list[Pending]) -> None:
        """These units are the next in order."""
        if self._overlapping and not batch[0].late:
            self._unpassed += batch
            self._bytes_ahead += sum(map(_room_of_reused, batch))

    def pass_reused_before(self, pending: Pending) -> None:
        """For the next unit in order: add the reused units before it, if all others are done."""
        if not self._unpassed and self._may_pass(pending):
            self._buffer.add_reused_before(pending)

    def add_saved(self, pending: Pending, unit: Settled) -> None:
        """For the next unit in order, which an earlier run did ahead of its turn."""
        self._bytes_ahead += _room_of_reused(pending)
        self._unpassed.append(pending)
        self._hold(pending, unit, len(unit.model_dump_json()))
        self._pass_settled()

    def add(self, calls: list[UnitCall]) -> None:
        """For calls that have their outputs."""
        held: list[Pending] = []
        for call in calls:
            if call.made and call.error is None:
                self._buffer.add_cost(call)
            if self._overlapping and not call.batch[0].late:
                self._store_outputs(call)
                held += call.batch
            else:
                for pending, (output, size) in zip(call.batch, call.outputs, strict=True):
                    self._pass(pending, output, size)
        self._pass_settled()
        for pending in held:
            if pending.outcome and (unit := pending.outcome[0]).outcome == "done":
                early = unit.model_copy(update={"mark": pending.entry.mark})
                self._buffer.add_early(pending, early, pending.outcome[1])

    def take_back(self, pending: Pending) -> None:
        """For a skipped or deferred unit that is to be tried once more."""
        if pending.outcome:
            pending.outcome = None
        else:
            pending.late = True
            pending.alone = True

    def _store_outputs(self, call: UnitCall) -> None:
        """Items and large outputs leave memory here, since their turn may be far off."""
        outputs = [output for output, _ in call.outputs]
        if type(outputs[0]) is Settled:
            self._hold(call.batch[0], outputs[0], 0)
            return
        kept = self._values.keep_all(outputs)
        for pending, (_, size), stored in zip(call.batch, call.outputs, kept, strict=True):
            key = pending.entry.key
            unit = Settled(unit=pending.number, key=key, digest=pending.digest, **vars(stored))
            self._hold(pending, unit, 0 if unit.blob else size)

    def _hold(self, pending: Pending, unit: Settled, size: int) -> None:
        pending.outcome = unit, size
        self._bytes_ahead += size
        pending.entry.item = None
        if unit.outcome == "done":
            pending.pristine = None

    def _may_pass(self, pending: Pending) -> bool:
        if pending.earlier and pending.earlier.before and pending.earlier.before.lack_outputs:
            self.is_held_up = True
        return pending.late or not self.is_held_up

    def _pass_settled(self) -> None:
        unpassed = self._unpassed
        while unpassed and (outcome := unpassed[0].outcome) and self._may_pass(unpassed[0]):
            pending = unpassed.popleft()
            pending.outcome = None
            self._bytes_ahead -= outcome[1] + _room_of_reused(pending)
            self._pass(pending, *outcome)
            if self._buffer.is_full:
                self._buffer.save()

    def _pass(self, pending: Pending, output: Any, size: int) -> None:
        buffer = self._buffer
        if pending.earlier:
            if not self._may_pass(pending):
                return
            buffer.add_reused_before(pending)
            if pending.earlier.is_reused:
                return
        is_set_aside = type(output) is Settled and output.outcome != "done"
        if pending.late or not (is_set_aside or self.wants_landmark):
            buffer.add(pending, output, size)
            return
        self.wants_landmark = is_set_aside
        if not is_set_aside and not pending.entry.mark:
            buffer.add(pending, output, size)
            return
        if not is_set_aside:
            output = self._as_landmark(pending, output)
        # A skipped or deferred unit is found again from the cursor of the checkpoint before it.
        if buffer.count and (is_set_aside or self._makes_spans):
            buffer.end_part()
        buffer.add(pending, output, size)
        if self._makes_spans:
            buffer.end_part()

    def _as_landmark(self, pending: Pending, output: Any) -> Settled:
        if type(output) is not Settled:
            stored = vars(self._values.keep(output))
            output = Settled(unit=pending.number, key=pending.entry.key, **stored)
        unit: Settled = output.model_copy(update={"mark": pending.entry.mark})
        return unit


def _room_of_reused(pending: Pending) -> int:
    return pending.earlier.before.room if pending.earlier and pending.earlier.before else 0
