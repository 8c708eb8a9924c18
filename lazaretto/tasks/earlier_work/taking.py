"""Giving units the outputs that were paid for before, by `reuse=` or in a redo."""

from time import monotonic
from typing import Any, Protocol

from pydantic_core import from_json

from lazaretto.errors import Rejected, Unverified
from lazaretto.model.events import Settled
from lazaretto.model.tagged import untagged
from lazaretto.sources.base import Source
from lazaretto.sources.entry import Entry
from lazaretto.tasks.earlier_work.reuse import Reuse
from lazaretto.tasks.earlier_work.verdicts import Verdict, Verdicts
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.reused import Earlier, Origin, ReusedUnits
from lazaretto.tasks.units.verifying import hold_to
from lazaretto.values.codec import Codec
from lazaretto.values.digest import digest

# Reused units are saved when there are so many, or they are so large, or so many seconds are up.
_MOST_UNITS = 20_000
_MOST_BYTES = 8 * 2**20
_MOST_SECONDS = 2.0
_NOT_KNOWN_YET = Origin("", 0, 0)


class RedoneStage(Protocol):
    """A stage that a redo runs."""

    verdicts: Verdicts

    def wrap(self, source: Source[Any]) -> Source[Any]:
        """Return a source whose entries each have a `Verdict` as their `_inherited`."""


def passes(data: Any, codec: Codec, options: StageOptions) -> bool:
    """Whether a stored output fits the stage's type and its `verify=`."""
    try:
        if options.verify:
            hold_to(options.verify, codec, data)
        else:
            codec.decode(data)
    except (Rejected, Unverified):
        return False
    return True


def copy_of(text: str, codec: Codec, options: StageOptions) -> tuple[Any] | None:
    """Return an original's output as JSON data, migrated if need be, or None if it is unfit."""
    data = from_json(text)
    if passes(data, codec, options):
        return (data,)
    try:
        codec.decode(data)
    except Rejected:
        if options.migrate:
            data = codec.encode(options.migrate(untagged(data)))
            return (data,) if passes(data, codec, options) else None
    return None


class Taking:
    """Is given each entry by its `Feed`, before that becomes a unit.

    Reused units are gathered here, and go on with the next unit that has to run. So they cost no
    call and no checkpoint of their own, and do not break up a batch.

    Attributes:
        should_flush: enough reused outputs have gathered to be saved, by `carrier`.
        reads_twice: an iterator has to be kept, so that it can be read again.
        notice: what operators should know of the reuse.
    """

    def __init__(
        self, run: Run, caller: Caller, options: StageOptions, redo: RedoneStage | None
    ) -> None:
        self._run = run
        self._stage = caller.stage
        self._codec = caller.codec
        self._options = options
        self._redo = redo
        self._reuse = Reuse(run, caller, options) if options.reuse else None
        self.should_flush = False
        self.reads_twice = redo is not None
        self.notice = self._reuse.notice if self._reuse else ""
        self._gathered = ReusedUnits()
        # Since the last carrier, whether or not they have gone on.
        self._count = 0
        self._bytes = 0
        self._due_at = monotonic() + _MOST_SECONDS
        # The last entry that was not taken, with its hash.
        self._missed: tuple[Entry[Any] | None, str | None] = None, None

    def wrap(self, source: Source[Any]) -> Source[Any]:
        """Return the source that the stage is really to read."""
        return self._redo.wrap(source) if self._redo else source

    def takes(self, number: int, entry: Entry[Any]) -> bool:
        """Return True if the entry needs no call of its own."""
        verdict: Verdict | None = entry._inherited
        if verdict:
            if verdict.origin and (copy := copy_of(verdict.output, self._codec, self._options)):
                size = len(verdict.output)
                self._gather(number, entry, verdict.digest, copy[0], size, verdict.origin)
                self._gathered.ran += [entry.key] * verdict.has_moved
                return True
            if verdict.stays_skipped:
                return False
        if not (reuse := self._reuse) or entry.fault:
            return False
        hashed = reuse.hash_of(entry)
        self._missed = entry, hashed
        if not hashed:
            return False
        found = None if verdict and verdict.is_fresh else reuse.find(hashed, entry)
        if not (found and passes(found[0], self._codec, self._options)):
            found = reuse.find_own(hashed)
        if not found and (equal := reuse.under_way(hashed, entry)):
            self._gathered.equals[len(self._gathered.numbers)] = equal
            found = None, 0, _NOT_KNOWN_YET
        if found:
            self._gather(number, entry, digest(entry.item), *found)
            self._gathered.ran += [entry.key] * (verdict is not None)
        return found is not None

    def _gather(
        self, number: int, entry: Entry[Any], made_from: str, data: Any, size: int, origin: Origin
    ) -> None:
        units = self._gathered
        units.numbers.append(number)
        units.keys.append(entry.key)
        units.digests.append(made_from)
        units.outputs.append(data)
        units.origins.append(origin)
        units.size += size
        units.cursor = entry.cursor
        if entry._inherited and entry._inherited.key:
            units.idempotency_keys[entry.key] = entry._inherited.key
        self._count += 1
        self._bytes += size
        if self._count >= _MOST_UNITS or self._bytes >= _MOST_BYTES or monotonic() > self._due_at:
            self.should_flush = True

    def carrier(self) -> Pending | None:
        """Return what takes the gathered units on, where no unit that runs has come to do it."""
        self.should_flush = False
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
        """Give a unit that was not taken all that is known of it from other jobs."""
        entry = pending.entry
        pending.earlier = earlier = Earlier(before=self._take())
        verdict: Verdict | None = entry._inherited
        if verdict and self._redo:
            earlier.key = verdict.key or self._redo.verdicts.first_key(entry.key)
            earlier.stores_key = verdict.key is not None
            if verdict.stays_skipped:
                pending.saved = Settled(unit=pending.number, key=entry.key, outcome="skipped")
                pending.digest = verdict.digest
            elif verdict.objection and not pending.saved:
                earlier.objection = verdict.objection
                pending.has_history = True
                pending.alone = True
            elif verdict.doubt:
                has_asked = self._run.state.failures_at(pending.place).cause == "source_changed"
                earlier.doubt = "" if has_asked else verdict.doubt
        if not (reuse := self._reuse) or entry.fault or pending.saved:
            return
        missed, hashed = self._missed
        earlier.input_hash = hashed if missed is entry else reuse.hash_of(entry)
        if earlier.input_hash:
            reuse.will_run(earlier, is_ordinary=missed is entry and not pending.has_history)
            if verdict and verdict.is_named:
                reuse.recall(earlier.input_hash, now=not self._options.shares_checkpoints)

    def close(self) -> None:
        """The stage is being left, whether or not it is finished."""
        if self._reuse:
            self._reuse.close()
