"""Puts a stage's unsaved outcomes in the order of their units, and makes a checkpoint of them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from pydantic_core import from_json, to_json

from lazaretto.model.events import (
    Audit,
    Checkpoint,
    Cursor,
    MadeFrom,
    MidRunEvent,
    Place,
    Reused,
    Settled,
    Span,
    Tried,
)
from lazaretto.sources.base import Entry
from lazaretto.storage.log.rows import span_of
from lazaretto.storage.log.values import INLINE_BYTES
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import Governance, StageOptions
from lazaretto.tasks.run.checkpoints import CAREFUL_UNITS, CheckpointWriter
from lazaretto.tasks.unit import Declaration, audit_of, usd_in
from lazaretto.tasks.units.pending import Output, Pending, UnitCall
from lazaretto.tasks.units.pilot_notes import PilotNotes
from lazaretto.tasks.units.reused import ReuseNotes
from lazaretto.tasks.units.rows import DIGEST, KEY, NUMBER, Rows

# The reference of a stage whose outputs were gathered from its shards.
MERGED = "shards"
# Begins the reference of a stage that a redo has put together from its original and its source.
REDONE = "redo of "
# Up to this many units are listed one by one, and more go into a span.
_MOST_LISTED = 8
# When a checkpoint is written whatever the work has cost. A list stays inside its record.
_MOST_UNITS = 100_000
_MOST_BYTES = 8 * 2**20
_MOST_LISTED_BYTES = 256 * 2**10
_MOST_PARTS = 250
# Given, because pydantic would make a deep copy of each default.
_NO_REUSE: dict[str, Any] = {"reused": Reused(), "incomplete": []}


@dataclass
class SourceFacts:
    """What a checkpoint says of where its units came from."""

    reference: str = ""
    total: int | None = None
    # Their outputs are those of another job: a shard, or the original of a fork.
    copied: bool = False
    made_from: MadeFrom = field(default_factory=MadeFrom)
    # What operators should know of how the units were read.
    notice: str = ""
    # They are those of a pilot of so many units.
    pilot: int | None = None


def usd_of(call: UnitCall, options: StageOptions) -> float:
    """Return what a call that went well has cost: what it has said, or else the stage's price."""
    usd = usd_in(call.unit._declarations)
    return (options.cost.usd or 0) * len(call.batch) if usd is None else usd


class CheckpointBuffer:
    """Gathers the outcomes of one stage's units, in order, until they are saved.

    Only the thread that runs the job uses it.

    Attributes:
        passed: the number of the unit up to which all have an outcome, saved or not.
        cursor: the source's own cursor after that unit.
        pilot: is set while the stage runs its pilot.
    """

    pilot: PilotNotes | None = None

    def __init__(
        self,
        writer: CheckpointWriter,
        stage: str,
        options: StageOptions,
        source: SourceFacts,
        governance: Governance | None = None,
    ) -> None:
        known = writer.log.state.stages.get(stage)
        self._writer = writer
        self._log = writer.log
        self._stage = stage
        self._options = options
        self._source = source
        self._governance = governance
        # The stage's cursor as it was stored, and as it will be once all this is saved.
        self._stored_cursor = known.cursor if known else Cursor()
        self.passed = self._stored_cursor.unit
        self.cursor = self._stored_cursor.position
        # See `Checkpoint.streak`. It counts on only if the log's last record is this one.
        self._plain_in_a_row = 0
        self._last_plain_seq = 0
        self._clear()

    def _clear(self) -> None:
        self._numbers: list[int] = []
        self._keys: list[str] = []
        self._digests: list[str] = []
        # JSON data, or a whole `Settled` where there is more to store than that.
        self._outputs: list[Any] = []
        self._early: list[Settled] = []
        self._mid_run_events: list[MidRunEvent] = []
        self._must_list = False
        self._bytes = 0
        # What the calls behind these outcomes have cost and declared.
        self._units_called = 0
        self._units_retried = 0
        self._seconds = 0.0
        self._usd = 0.0
        self._audited: list[Declaration] = []
        self._tried: list[Tried] = []
        self._reuse: ReuseNotes | None = None
        self._is_all_reused = False
        self._skipped_by_children: dict[str, int] = {}

    @property
    def count(self) -> int:
        """Return how many units in order are unsaved."""
        return len(self._numbers)

    @property
    def has_outputs(self) -> bool:
        return self._bytes > 0

    @property
    def has_work(self) -> bool:
        """Return whether a crash now would have a call made again."""
        return bool(self._units_called or self._mid_run_events or self._writer.unsaved)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._numbers or self._early or self._mid_run_events or self._writer.unsaved)

    @property
    def is_full(self) -> bool:
        if len(self._audited) >= CAREFUL_UNITS or len(self._writer.unsaved) >= _MOST_PARTS:
            return True
        few = self._must_list or self._options.concurrency > 1 or self._log.state.suspect
        if len(self._numbers) + len(self._early) >= (CAREFUL_UNITS if few else _MOST_UNITS):
            return True
        return self._bytes >= (_MOST_LISTED_BYTES if self._must_list else _MOST_BYTES)

    def add_call(self, call: UnitCall) -> None:
        """Add the outcomes and the cost of the next call in order."""
        if call.made:
            self.add_cost(call)
        for pending, output in zip(call.batch, call.outputs, strict=True):
            self.add(pending, *output)

    def add_rows(self, rows: Rows, outputs: Sequence[Output]) -> None:
        """Add the outcomes of the next units in order, all at once."""
        self._numbers += rows.column(NUMBER)
        self._keys += rows.column(KEY)
        self._digests += rows.column(DIGEST)
        self._outputs += map(itemgetter(0), outputs)
        self._bytes += sum(map(itemgetter(1), outputs))
        self.move_cursor(self._numbers[-1], rows[-1].entry.cursor)

    def add(self, pending: Pending, output: Any, size: int = 0) -> None:
        """Add the outcome of the next unit in order, or of an earlier skipped or deferred one."""
        if pending.earlier:
            self.add_reused_before(pending)
            self._reuse_notes().add(pending.entry.key, pending.earlier, output, size)
        self._numbers.append(pending.number)
        self._keys.append(pending.entry.key)
        self._digests.append(pending.digest)
        self._outputs.append(output)
        self._bytes += size
        if type(output) is Settled:
            self._must_list = True
        if not pending.is_behind_cursor:
            self.passed = pending.number
            self.cursor = pending.entry.cursor

    def add_reused_before(self, pending: Pending) -> None:
        """Add the reused units that go with the next one in order, unless that has been done."""
        if not (pending.earlier and (units := pending.earlier.before)):
            return
        pending.earlier.before = None
        units.take_outputs_of_equals(self._log)
        known = self._log.state.stages.get(self._stage)
        # Where units are listed one by one, many of these are a span in a part of their own.
        lists = self._must_list or self._options.concurrency > 1 or (known and known.early)
        is_apart = lists and len(units.keys) > _MOST_LISTED
        if is_apart and (self._numbers or self._early):
            self.end_part()
        self._numbers += units.numbers
        self._keys += units.keys
        self._digests += units.digests
        self._outputs += units.outputs
        self._bytes += units.size
        self.move_cursor(units.numbers[-1], units.cursor)
        self._reuse_notes().add_reused(units)
        if is_apart:
            self._is_all_reused = True
            self.end_part()

    def _reuse_notes(self) -> ReuseNotes:
        self._reuse = self._reuse or ReuseNotes(self._options.reuse)
        return self._reuse

    def add_early(self, pending: Pending, unit: Settled, size: int) -> None:
        """Add a unit that is done before its turn. It is to be added again when that comes."""
        if pending.earlier:
            self._reuse_notes().add(pending.entry.key, pending.earlier, unit, size)
        self._early.append(unit)
        self._must_list = True
        self._bytes += size

    def add_mid_run(self, event: MidRunEvent) -> None:
        """Add an event, such as a failure, that does not finish its unit."""
        if self._numbers or self._early:
            self.end_part()
        self._mid_run_events.append(event)
        if self.pilot:
            self.pilot.interrupt()

    def end_part(self) -> None:
        """Make a checkpoint of what is here, which shares the next record."""
        self._writer.hold(self.take(room=_MOST_LISTED_BYTES))

    def add_copy(
        self, number: int, key: str, output: Any, digest: str = "", *, skipped: bool = False
    ) -> None:
        """Add the next outcome that came from elsewhere than this stage's source and function."""
        if skipped:
            output = Settled(unit=number, key=key, outcome="skipped")
        size = 0 if type(output) is Settled else len(to_json(output))
        self.add(Pending(self._stage, number, Entry(key, None, self.cursor), digest), output, size)

    def note_skips_of_child(self, child_id: str, count: int) -> None:
        """Note how many units were skipped by the child job whose result has just been added."""
        if count:
            self._skipped_by_children[child_id] = count

    def add_cost(self, call: UnitCall) -> None:
        """Count what a call that went well has cost."""
        cost = self._options.cost
        count = len(call.batch)
        declarations = call.unit._declarations
        usd = usd_of(call, self._options)
        self._audited += [each for each in declarations if not isinstance(each, float)]
        self._units_called += count
        # It was waiting, and so not among the units that a lost worker may have been running.
        self._units_retried += call.batch[0].has_history and self._options.concurrency > 1
        self._seconds += call.seconds
        self._usd += usd
        if self.pilot:
            self._tried.append(self.pilot.of(call, usd))
        if self._options.reuse:
            self._note_price(call, usd)
        self._writer.policy.spent((cost.ms or 0) * count, usd)

    def add_committed_cost(self, call: Tried, audit: Audit | None, *, in_pilot: bool) -> None:
        """Count what units have cost and declared whose outcomes come from their receipt."""
        self._seconds += call.ms / 1000
        self._usd += call.usd
        self._tried += [call] * in_pilot
        self._audited += [*audit.decisions, *audit.accesses] if audit else []

    def _note_price(self, call: UnitCall, usd: float) -> None:
        """Note what a later job will save by reusing each of the call's units."""
        saved = self._log.state.saved_progress_of(call.batch[0].place)
        for earlier in filter(None, (pending.earlier for pending in call.batch)):
            earlier.usd = (usd + (saved.usd if saved else 0)) / len(call.batch)
            earlier.ms = call.seconds * 1000 / len(call.batch)

    def move_cursor(self, passed: int, cursor: Any) -> None:
        """Go past units that have no outcome here, such as those of other shards."""
        self.passed = passed
        self.cursor = cursor

    def save(self, split: Place | None = None) -> None:
        """Store all that was added, and any earlier steps, so that it survives any crash."""
        anything = self._numbers or self._early or self._mid_run_events or split
        self._writer.save(self.take(split=split) if anything else None)

    def finish_stage(self, **changes: Any) -> None:
        """Save the rest, and finish the stage at the unit that was passed last."""
        checkpoint = self.take(finished=True)
        self._writer.save(checkpoint.model_copy(update={"total": self.passed, **changes}))

    def take(
        self, *, finished: bool = False, split: Place | None = None, room: int = INLINE_BYTES
    ) -> Checkpoint:
        """Empty the buffer into a checkpoint, which the caller has to save.

        A span of up to `room` bytes stays inside it.
        """
        state = self._log.state
        writer = self._writer
        known = state.stages.get(self._stage)
        units, span = self._rows(room, has_early=bool(known and known.early))
        left_out = len(units) - [unit.outcome for unit in units].count("done")
        writer.policy.worked(self._units_called - self._units_retried + left_out, self._seconds)
        notice = self._source.notice
        if known and known.notice == notice:
            notice = ""
        odd = left_out or finished or writer.unsaved or notice or self._mid_run_events
        self._count_plain_in_a_row(plain=not odd)
        # A map is saved whole when it ends, so no run can have got past that with work unsaved.
        goes_on = self._source.reference in ("step", "loop") or not finished
        audited = self._audited or self._governance
        checkpoint = Checkpoint(
            stage=self._stage,
            after=None if known else writer.previous_stage,
            units=units,
            span=span,
            early=[unit for unit in self._early if unit.unit > self.passed],
            cursor=self._cursor_to_store(),
            total=self._source.total and max(self._source.total, self.passed),
            sealed=finished,
            streak=self._plain_in_a_row,
            ms=float(f"{self._seconds * 1000:.3g}"),
            usd=self._usd,
            audit=audit_of(self._audited, self._governance) if audited else None,
            copied=self._source.copied,
            split=split,
            notice=notice,
            made_from=writer.made_from(self._stage, self._source.made_from),
            steps=[],
            in_place=self._mid_run_events,
            skipped_by_children=self._skipped_by_children,
            tried=self._tried,
            wary=state.suspect and goes_on and writer.policy.within_reach(self._options),
            **(self._reuse.fields(self._log.reader.values) if self._reuse else _NO_REUSE),
        )
        self._clear()
        return checkpoint

    def _count_plain_in_a_row(self, *, plain: bool) -> None:
        seq = self._log.state.seq
        plain = plain and self._numbers[-1:] == [self.passed]
        self._plain_in_a_row = (
            self._plain_in_a_row + 1 if plain and seq == self._last_plain_seq else 0
        )
        self._last_plain_seq = seq + 1 if plain else 0

    def _cursor_to_store(self) -> Cursor:
        if self._stored_cursor.skip and self._stored_cursor.unit == self.passed:
            return self._stored_cursor  # that of a fork, which has not got beyond it
        return Cursor(
            unit=self.passed,
            source=self._source.reference,
            position=from_json(to_json(self.cursor)),
        )

    def _rows(self, room: int, *, has_early: bool) -> tuple[list[Settled], Span | None]:
        numbers = self._numbers
        must_list = self._must_list or has_early or len(numbers) <= _MOST_LISTED
        if must_list and not self._is_all_reused:
            return [*map(self.listed, numbers, self._keys, self._digests, self._outputs)], None
        values = self._log.reader.values
        return [], span_of(numbers, self._keys, self._digests, self._outputs, values, room)

    def listed(self, number: int, key: str, digest: str, output: Any) -> Settled:
        """Return a unit as a checkpoint lists it. A large output is stored here."""
        if type(output) is not Settled:
            stored = vars(self._log.reader.values.keep(output))
            return Settled(unit=number, key=key, digest=digest, **stored)
        unit: Settled = output
        return unit if unit.digest or not digest else unit.model_copy(update={"digest": digest})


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
        self._makes_spans = not self._overlapping and (options.saves_in_bulk or options.at_once > 1)
        # The units that the cursor has not passed, in order; and the stored bytes of their outputs.
        self._unpassed: deque[Pending] = deque()
        self._bytes_ahead = 0

    @property
    def have_room(self) -> bool:
        """Return whether more units may be read."""
        return (
            len(self._unpassed) < MOST_AHEAD + self._options.at_once
            and self._bytes_ahead < _MOST_BYTES_AHEAD
        )

    @property
    def are_all_passed(self) -> bool:
        """Return whether the next unit needs only a place in the buffer."""
        return not (self._unpassed or self.wants_landmark or self.is_held_up)

    def expect(self, batch: Sequence[Pending]) -> None:
        """Note that these units are the next in order."""
        if self._overlapping and not batch[0].is_behind_cursor:
            self._unpassed += batch
            self._bytes_ahead += sum(map(_room_of_reused, batch))

    def pass_reused_before(self, pending: Pending) -> None:
        """Add the reused units before the next one in order, if all others are done."""
        if not self._unpassed and self._may_pass(pending):
            self._buffer.add_reused_before(pending)

    def add_saved(self, pending: Pending, unit: Settled) -> None:
        """Add the next unit in order, which an earlier run finished early."""
        self._bytes_ahead += _room_of_reused(pending)
        self._unpassed.append(pending)
        self._hold(pending, unit, len(unit.model_dump_json()))
        self._pass_settled()

    def add(self, calls: list[UnitCall]) -> None:
        """Add the outcomes of calls that have their outputs."""
        held: list[Pending] = []
        for call in calls:
            if call.made and call.error is None:
                self._buffer.add_cost(call)
            if isinstance(call.batch, Rows) and self._may_pass_at_once(call.batch, call.outputs):
                self._buffer.add_rows(call.batch, call.outputs)
            elif self._overlapping and not call.batch[0].is_behind_cursor:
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

    def _may_pass_at_once(self, rows: Rows, outputs: Sequence[Output]) -> bool:
        return self.are_all_passed and not rows.have_earlier and type(outputs[0][0]) is not Settled

    def take_back(self, pending: Pending) -> None:
        """Withdraw the outcome of a skipped or deferred unit that is to be tried once more."""
        if pending.outcome:
            pending.outcome = None
        else:
            pending.is_behind_cursor = True
            pending.alone = True

    def _store_outputs(self, call: UnitCall) -> None:
        """Let a call's items and large outputs leave memory, since their turn may be far off."""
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
        return pending.is_behind_cursor or not self.is_held_up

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
        was_left_out = type(output) is Settled and output.outcome != "done"
        if pending.is_behind_cursor or not (was_left_out or self.wants_landmark):
            buffer.add(pending, output, size)
            return
        self.wants_landmark = was_left_out
        if not was_left_out and not pending.entry.mark:
            buffer.add(pending, output, size)
            return
        if not was_left_out:
            unit = buffer.listed(pending.number, pending.entry.key, "", output)
            output = unit.model_copy(update={"mark": pending.entry.mark})
        # A skipped or deferred unit is found again from the cursor of the checkpoint before it.
        if buffer.count and (was_left_out or self._makes_spans):
            buffer.end_part()
        buffer.add(pending, output, size)
        if self._makes_spans:
            buffer.end_part()


def _room_of_reused(pending: Pending) -> int:
    return pending.earlier.before.room if pending.earlier and pending.earlier.before else 0
