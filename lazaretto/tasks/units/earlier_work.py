"""Taking the outputs that earlier jobs have paid for, by `reuse=` or in a redo."""

from time import monotonic
from typing import Any, Protocol

from pydantic_core import from_json

from lazaretto.errors import Rejected, Unverified
from lazaretto.model.events import Settled
from lazaretto.model.tagged import untagged
from lazaretto.sources.base import Source
from lazaretto.sources.entry import Entry
from lazaretto.storage.reuse.index import Origin
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.reused import Earlier, Inherited, ReusedUnits
from lazaretto.tasks.units.reusing import Reusing
from lazaretto.tasks.units.verifying import hold_to
from lazaretto.values.codec import Codec

# Reused units are saved when there are so many, or they are so large, or so many seconds are up.
_MOST_UNITS = 20_000
_MOST_BYTES = 8 * 2**20
_MOST_SECONDS = 2.0
_NOT_FOUND: Any = object()


class RedoneStage(Protocol):
    """What the unit loop needs of a stage that a redo runs."""

    @property
    def reads_twice(self) -> bool: ...

    def wrap(self, source: Source[Any]) -> Source[Any]:
        """A source whose entries each have their `_inherited`."""

    def first_key(self, key: str) -> str:
        """The idempotency key that the first job gave the unit with this key."""

    def check(self) -> None:
        """Raises if outputs have been copied that may be stale."""


class EarlierWork:
    """Owned by a `Feed`, which gives it each entry before that becomes a unit.

    Reused units are gathered here, and go on with the next unit that has to run. So they cost no
    call and no checkpoint of their own, and do not break up a batch.

    Attributes:
        is_due: they should go on now, by `carrier`.
    """

    def __init__(
        self, run: Run, stage: str, codec: Codec, options: StageOptions, redo: RedoneStage | None
    ) -> None:
        self.redo = redo
        self.is_due = False
        self._stage = stage
        self._codec = codec
        self._options = options
        self._reusing = Reusing(run, stage, options) if options.reuse else None
        self._checks_outputs = codec.annotation is not Any or options.verify is not None
        self._gathered = ReusedUnits()
        # Since the last carrier, whether or not they have gone on.
        self._count = 0
        self._bytes = 0
        self._due_at = monotonic() + _MOST_SECONDS
        # The last entry that was not taken, with its hash.
        self._missed: tuple[Entry[Any] | None, str | None] = None, None

    def takes(self, number: int, entry: Entry[Any]) -> bool:
        """True if the entry has its output now, and is not to be run."""
        inherited: Inherited | None = entry._inherited
        if inherited:
            if inherited.origin and self._copies(number, entry, inherited, inherited.origin):
                return True
            if inherited.is_named or inherited.stays_skipped:
                return False
        if not (reusing := self._reusing) or entry.fault:
            return False
        hashed = reusing.hash_of(entry)
        if hashed and (found := reusing.find(hashed)):
            data, size, origin = found
            if not self._checks_outputs or self._passes(data):
                self._gather(number, entry, data, size, origin)
                return True
        self._missed = entry, hashed
        return False

    def _copies(self, number: int, entry: Entry[Any], given: Inherited, origin: Origin) -> bool:
        data = self.fitting(given.output)
        if data is not _NOT_FOUND:
            self._gather(number, entry, data, len(given.output), origin)
        return data is not _NOT_FOUND

    def fitting(self, text: str) -> Any:
        """An output of the original as JSON data, migrated if it has to be."""
        data = from_json(text)
        if not self._checks_outputs or self._passes(data):
            return data
        try:
            self._codec.decode(data)
        except Rejected:
            if self._options.migrate:
                data = self._codec.encode(self._options.migrate(untagged(data)))
                return data if self._passes(data) else _NOT_FOUND
        return _NOT_FOUND

    def can_copy(self, text: str) -> bool:
        return self.fitting(text) is not _NOT_FOUND

    def _passes(self, data: Any) -> bool:
        try:
            if verify := self._options.verify:
                hold_to(verify, self._codec, data)
            else:
                self._codec.decode(data)
        except (Rejected, Unverified):
            return False
        return True

    def _gather(self, number: int, entry: Entry[Any], data: Any, size: int, origin: Origin) -> None:
        units = self._gathered
        units.numbers.append(number)
        units.keys.append(entry.key)
        units.outputs.append(data)
        units.origins.append(origin)
        units.size += size
        units.cursor = entry.cursor
        if entry._inherited and entry._inherited.key:
            units.idempotency_keys[entry.key] = entry._inherited.key
        self._count += 1
        self._bytes += size
        if self._count >= _MOST_UNITS or self._bytes >= _MOST_BYTES or monotonic() > self._due_at:
            self.is_due = True

    def carrier(self) -> Pending | None:
        """What takes the gathered units on, where no unit that has to run has come to do it."""
        self.is_due = False
        self._count = 0
        self._bytes = 0
        self._due_at = monotonic() + _MOST_SECONDS
        if not (units := self._take()):
            return None
        pending = Pending(self._stage, units.numbers[-1], Entry(units.keys[-1], None, units.cursor))
        pending.earlier = Earlier(before=units, is_reused=True)
        return pending

    def _take(self) -> ReusedUnits | None:
        if not (units := self._gathered).numbers:
            return None
        self._gathered = ReusedUnits()
        return units

    def attach(self, pending: Pending) -> None:
        """For each unit that is not taken."""
        entry = pending.entry
        pending.earlier = earlier = Earlier(before=self._take())
        inherited: Inherited | None = entry._inherited
        if inherited and self.redo:
            earlier.key = inherited.key or self.redo.first_key(entry.key)
            earlier.stores_key = inherited.key is not None
            if inherited.stays_skipped:
                pending.saved = Settled(unit=pending.number, key=entry.key, outcome="skipped")
            elif inherited.objection and not pending.saved:
                earlier.objection = inherited.objection
                pending.has_history = True
                pending.alone = True
        if not (reusing := self._reusing) or entry.fault or pending.saved:
            return
        missed, hashed = self._missed
        earlier.input_hash = hashed if missed is entry else reusing.hash_of(entry)
        if earlier.input_hash:
            reusing.will_run()
            if inherited and inherited.is_named:
                reusing.recall(earlier.input_hash, now=not self._options.shares_checkpoints)

    def close(self) -> None:
        if self._reusing:
            self._reusing.close()
