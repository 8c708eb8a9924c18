"""Yields the units that a stage has still to run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import Any, NoReturn, Protocol, cast

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model import rules
from lazaretto.model.events import Place, Settled
from lazaretto.model.fitting import BY_POSITION, BY_SOURCE, fit
from lazaretto.model.parts import PlaceFailures, Stage
from lazaretto.sources.base import (
    Block,
    BuiltIn,
    Entry,
    InBlocks,
    Source,
    checked_entry,
    is_real,
    pieces_of,
    read_from,
    resumed,
)
from lazaretto.sources.iterable import Positional
from lazaretto.sources.text.source import TextSource
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.rows import parts_of
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import key_for
from lazaretto.tasks.units.buffer import SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.released import ReleasedUnits
from lazaretto.tasks.units.repeats import Repeats, earlier_keys
from lazaretto.tasks.units.reused import Earlier
from lazaretto.values.copies import NO_COPY, digest_and_copy
from lazaretto.values.digest import digest

_MOVED = (
    "This unit finished before earlier ones did, and its item has changed since. `retry` runs it "
    "and all later units on their current items, including those that had already finished, which "
    "then have new idempotency keys."
)
# A finished item that is not where it was is looked for among so many more.
_MOST_INSERTED = 1000
_REFILLED = (
    "The source has changed an item and given it again, while an earlier unit may still need it. "
    "Yield a new object for each unit, such as dict(row), or leave out concurrency and batch_size."
)
_GROWN = (
    "The list has grown since its end was read, so its last items have not run. Have units return "
    "what they find, and map over that in another stage."
)


class EarlierWork(Protocol):
    """What a `Feed` needs of `tasks.earlier_work.taking.Taking`, which describes each method."""

    should_flush: bool
    reads_twice: bool
    notice: str

    def wrap(self, source: Source[Any]) -> Source[Any]: ...

    def takes(self, number: int, entry: Entry[Any]) -> bool: ...

    def carrier(self) -> Pending | None: ...

    def attach(self, pending: Pending) -> None: ...

    def close(self) -> None: ...


class Feed(SourceFacts):
    """Yields the skipped or deferred units that were released, then the units after the cursor.

    An error in the source counts against the source, and not against a unit. A shard ignores the
    keys that are not `mine`. Units that `earlier` has an output for are not yielded, and go with
    the next unit that is. A block of the source whose units all need no care is yielded whole.

    Attributes:
        items: the stage's, as it was given them.
        left_in_pilot: how many more units a pilot may read.
        is_cut_short: whether the end of a pilot has left items unread.
        reached: the number of the last unit that was read.
        cursor: the source's own cursor after that unit.
        may_refill: whether the source could change an item that a unit has yet to finish with.
        may_read_ahead: whether reading an item before its turn changes nothing.
    """

    def __init__(
        self,
        run: Run,
        caller: Caller,
        items: Iterable[Any],
        options: StageOptions,
        mine: Callable[[str], bool] | None = None,
        earlier: EarlierWork | None = None,
    ) -> None:
        stage = caller.stage
        known = run.state.stages.get(stage) or Stage(first=0, last=0)
        total = None if known.misaligned else known.total
        super().__init__(known.cursor.source, total, made_from=caller.made_from)
        self.notice = earlier.notice if earlier else ""
        self.stage = stage
        self.reached = known.cursor.unit
        self.cursor = known.cursor.position
        self._run = run
        self.items = items
        self.left_in_pilot = 0.0
        self.is_cut_short = False
        self._makes_rows = isinstance(items, Source) and items._makes_rows
        self.may_refill = options.at_once > 1 and not (self._makes_rows or isinstance(items, Sized))
        self.may_read_ahead = self._makes_rows or isinstance(items, list | tuple | range)
        self._last: tuple[Any, str] = None, ""
        self._length_at_end = 0
        self._options = options
        self._mine = mine
        self._earlier = earlier
        self._known = known
        self._failed_units = run.state.failed_units(stage)
        self._failed_by_key = {each.place.key: each for each in self._failed_units}
        # The keys past the cursor that the log knows, until they have been read.
        self._failed_ahead = {each.place.key for each in self._failed_units if not each.before}
        self._early = dict(known.early)
        self._gone = deque[Settled]()
        # Whether units share a position while they are read, as they do while they run.
        self._in_bulk = False
        self._split = run.state.units_to_run_alone(stage)
        self._split_size = rules.batch_size_in_split(run.state)
        self._early_in = lru_cache(32)(partial(_early_units, run.log.reader, stage))

    def close(self) -> None:
        if self._earlier:
            self._earlier.close()

    @cached_property
    def _is_map(self) -> bool:
        return self.reference not in ("step", "loop")

    def first_entries(self, count: int) -> list[Entry[Any]]:
        """Read the first entries, without running them or moving the cursor."""
        with self._in_source():
            entries = map(checked_entry, self._open(again=False).read(None))
            return [replace(entry, item=None) for entry in islice(entries, count)]

    def __iter__(self) -> Iterator[Pending]:
        """Yield the units of a step or a loop, whose sources have no blocks."""
        return cast(Iterator[Pending], self.units_and_blocks())

    def units_and_blocks(self) -> Iterator[Pending | Block]:
        """Yield the units. Whoever gets a block must read it all, and move `reached` past it."""
        released = [each for each in self._failed_units if each.before and not each.fate]
        with self._in_source():
            source = self._open(again=bool(released))
            # First, so that a change is noticed before any unit is taken from the source.
            entries = self._resume(source)
            if self._known.early:
                entries = self._checked_ahead(entries)
            # An iterable is read from its start each time, and so counts its own keys.
            is_iterable = isinstance(source, Positional)
            counting = bool(self._options.key) and not is_iterable
            repeats = Repeats(self._run.log, self.stage, counting=counting)
        finder = ReleasedUnits(source, self.reached, changed=self._known.accepted)
        for failed in released:
            with self._in_source():
                found = finder.find(failed)
                pending = self._pending(failed.place.unit or 0, found, alone=True)
                pending.is_behind_cursor = True
                if self._earlier:
                    self._earlier.attach(pending)
                self._rekey_if_replaced(pending, failed)
            yield pending
        # Their keys are numbers, and their cursors are of our own making.
        is_trusted = isinstance(source, Positional | TextSource) and not self._options.key
        yield from self._after_cursor(self._checked(entries, repeats, is_trusted))

    def _pending(self, number: int, entry: Entry[Any], alone: bool) -> Pending:
        if self._is_map:
            digested, copy = digest_and_copy(entry.item, is_row=self._makes_rows)
        else:
            digested, copy = digest(entry.item), NO_COPY
        return Pending(self.stage, number, entry, digested, self.keyed(entry), alone, pristine=copy)

    def keyed(self, entry: Entry[Any]) -> str:
        """Return how the entry has got its key. See `Place.keyed`."""
        return self.made_from.key or (BY_POSITION if entry.mark else BY_SOURCE)

    def _checked(
        self, entries: Iterator[Entry[Any]], repeats: Repeats, is_trusted: bool
    ) -> Iterator[Entry[Any] | Block]:
        for piece in pieces_of(entries):
            if not isinstance(piece, Block):
                entry = piece if is_trusted else checked_entry(piece)
                yield repeats.checked(entry, self.reached + 1)
            elif self._needs_no_care(piece) and repeats.has_none(piece):
                yield piece
            else:
                yield from (repeats.checked(each, self.reached + 1) for each in piece.entries())

    def _needs_no_care(self, block: Block) -> bool:
        if self._mine or self._earlier or self._known.displaced or self.pilot:
            return False
        if self._failed_ahead or self._early or self._split.stop > self.reached + 1:
            return False
        return not self._size_alone(self.reached + 1)

    def before_reading(self, number: int) -> None:
        """Say that the run is in the source, for a unit that is not to run alone."""
        if self._in_bulk:
            self._run.tracker.count_reading(self.stage, number, self.total, self._options)
        else:
            self._run.tracker.move_to_source(self.stage, number, self.total, self._options)

    def _after_cursor(self, pieces: Iterator[Entry[Any] | Block]) -> Iterator[Pending | Block]:
        # These are locals because the loop is on the path of every unit that is in no block.
        options = self._options
        mine = self._mine
        run = self._run
        may_need_care = bool(self._split or run.hooks.watches_each_unit or run.state.suspect)
        failed_by_key = self._failed_by_key
        early = self._early
        shares = options.shares_checkpoints or options.at_once > 1 or mine is not None
        self._in_bulk = self._is_map and shares
        earlier = self._earlier
        # After a reused unit the run is still in the source, and need not say so again.
        is_in_source = False
        # How many more units may share the call of the last one, which runs alone.
        followers = 0
        while True:
            while self._gone and self._gone[0].unit <= self.reached + 1:
                yield self._next_gone()
            number = self.reached + 1
            size_alone = followers or (self._size_alone(number) if may_need_care else 0)
            alone = size_alone > 0
            if is_in_source or followers:
                pass
            elif alone:
                run.finish_and_save()
                run.tracker.move_to_source(self.stage, number, self.total, options)
            else:
                self.before_reading(number)
            try:
                entry = next(pieces, None)
                is_ours = isinstance(entry, Entry) and (mine is None or mine(entry.key))
                if is_ours and self.pilot and self._is_past_pilot(entry, number):
                    entry = None
                is_reused = False
                if earlier and isinstance(entry, Entry) and is_ours:
                    failed = failed_by_key.get(entry.key)
                    may_take = not failed or (failed.is_undecided and failed.place.unit == number)
                    is_reused = may_take and entry.key not in early and earlier.takes(number, entry)
            except BaseException as error:
                self.fail(error, number)
            if entry is None:
                self._length_at_end = self._length()
                yield from filter(None, [earlier and earlier.carrier()])
                while self._gone:
                    yield self._next_gone()
                return
            if isinstance(entry, Block):
                yield entry
                continue
            self.reached = number
            self.cursor = entry.cursor
            followers = max(0, size_alone - 1)
            if not is_ours:
                continue
            if is_reused and earlier:
                is_in_source = (alone or not self._in_bulk) and not earlier.should_flush
                if earlier.should_flush:
                    followers = 0
                    yield from filter(None, [earlier.carrier()])
                continue
            is_in_source = False
            pending = self._pending(number, entry, alone)
            if self.may_refill:
                self.refuse_if_refilled(entry.item, pending.digest, number)
            if early and entry.key in early:
                pending.saved = self._done_ahead(pending, early.pop(entry.key))
            if earlier:
                pending.has_history = entry.key in failed_by_key
                try:
                    earlier.attach(pending)
                except Exception as error:
                    self.fail(error, number)
            if failed_by_key or self._known.displaced:
                self._rekey_if_replaced(pending, failed_by_key.get(entry.key))
            if entry.fault or entry.key in failed_by_key:
                failed = failed_by_key.get(entry.key)
                self._failed_ahead.discard(entry.key)
                pending.has_history = True
                pending.alone |= not self._is_map or not (
                    failed is None or self._may_overlap(failed, pending)
                )
            pending.followers = followers = followers if followers and pending.is_new else 0
            yield pending

    def _is_past_pilot(self, entry: Any, number: int) -> bool:
        self.is_cut_short = self.left_in_pilot <= 0
        self.left_in_pilot -= 1
        if self.is_cut_short and self.may_refill:
            self.refuse_if_refilled(entry.item, digest(entry.item), number)
        return self.is_cut_short

    def _next_gone(self) -> Pending:
        """Return the next unit that was done early, and whose item has since left the source."""
        unit = self._gone.popleft()
        self.reached += 1
        self.left_in_pilot -= 1
        del self._early[unit.key]
        pending = Pending(self.stage, self.reached, Entry(unit.key, None, self.cursor))
        pending.saved = unit.model_copy(update={"unit": self.reached, "mark": None})
        if self._earlier:
            self._earlier.attach(pending)
        return pending

    def _rekey_if_replaced(self, pending: Pending, failed: PlaceFailures | None) -> None:
        """Give a unit a new idempotency key if another item has run at its position.

        A provider would otherwise answer as it did for that item.
        """
        key, mark = pending.entry.key, pending.entry.mark
        seq = self._known.displaced.get(key)
        was = self._early_in(seq)[key].mark if seq else failed and failed.first_mark
        if pending.keyed == BY_POSITION and was and was != mark and not pending.saved:
            job = self._run.job_log.state
            pending.earlier = earlier = pending.earlier or Earlier()
            edition = job.restarts.get(self.stage, 0)
            earlier.key = key_for(job.id, self.stage, f"{key} {mark}", edition)
            earlier.stores_key = True

    def fail(self, error: BaseException, number: int) -> NoReturn:
        """End the run for an error in the source, before unit `number`."""
        place = self._run.tracker.position.place
        if (place.part, place.unit) != ("source", number):
            self._run.finish_and_save()
            self._run.tracker.move_to_source(self.stage, number, self.total, self._options)
        self._run.fail(error, self._options)

    def refuse_if_refilled(self, item: Any, digested: str, number: int) -> None:
        """End the run if this is the last item again, with other content."""
        (last, was), self._last = self._last, (item, digested)
        if item is last and fit(was, digested) == "other":
            # Calls under way may have seen the new content, so their outputs are not saved.
            with self._run.finishing_calls_by(lambda: None):
                self.fail(UsageError(_REFILLED), number)

    def refuse_if_grown(self) -> None:
        """End the run if the last units have added items to their list."""
        if self._length() > self._length_at_end and not self.is_cut_short:
            self.fail(UsageError(_GROWN), self.reached + 1)

    def _length(self) -> int:
        return len(self.items) if isinstance(self.items, list) else 0

    def _may_overlap(self, failed: PlaceFailures, pending: Pending) -> bool:
        """Return whether a unit that has failed may run beside others.

        An item that cannot be copied ends the run if it fails again, and all beside it too.
        """
        has_copy = pending.pristine is not NO_COPY or failed.fate is not None
        return has_copy and rules.may_run_beside_others(failed)

    def _size_alone(self, number: int) -> int:
        """Return how many units from this one make a call with nothing beside it, or else 0."""
        run = self._run
        size = self._options.batch_size or 1
        if run.hooks.watches_each_unit:
            return 1
        if number in self._split:
            return min(size, self._split_size, self._split.stop - number)
        if run.state.suspect and not run.checkpoints.policy.has_cleared_enough(self._options):
            return min(size, self._split.start - number) if number < self._split.start else size
        return 0

    def _in_source(self) -> AbstractContextManager[None]:
        self._run.tracker.move_to_source(self.stage, self.reached + 1, self.total, self._options)
        return self._run.charging(self._options)

    def _open(self, *, again: bool) -> Source[Any]:
        items = self.items
        earlier = self._earlier
        source = as_source(
            items, self._options, again=again or bool(earlier and earlier.reads_twice)
        )
        source = earlier.wrap(source) if earlier else source
        was = self.reference
        reference = Masker().text(source.reference)
        if was and not source.resumes(was):
            same_kind = was.split()[0] == reference.split()[0]
            if not (self._known.misaligned and same_kind):
                raise SourceChanged(f"The source was {was}, and is now {reference}.")
        self.reference = reference
        if self.total is None:
            self.total = source.total()
        return source

    def _resume(self, source: Source[Any]) -> Iterator[Entry[Any]]:
        changed = self._known.misaligned
        if (isinstance(source, BuiltIn) and source.can_move) or not self._known.cursor.skip:
            earlier = partial(earlier_keys, self._run.log, self.stage)
            return resumed(source, self.cursor, earlier, changed=changed)
        entries = read_from(source, self.cursor, changed=changed)
        self._pass_inherited(entries)
        return entries

    def _pass_inherited(self, entries: Iterator[Entry[Any]]) -> None:
        """Read past a fork's inherited units, which may end between two saved cursors."""
        saved = self._known.cursor
        key = None
        for entry in map(checked_entry, islice(entries, saved.skip)):
            self.cursor = entry.cursor
            key = entry.key
        if saved.skip and key != saved.key and not self._known.misaligned:
            raise SourceChanged(
                f"Unit {saved.unit} had the key {saved.key!r}, and now has {key!r}."
            )

    def _checked_ahead(self, entries: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
        """Read as far as an earlier run did, to find the items of the units that it did early.

        Where keys are positions, a finished item that has moved up would run again. Under other
        keys an item may be gone, since a unit may well take its own row out of a query's filter.
        """
        early = (self._early_in(seq)[key] for key, seq in self._known.early.items())
        units = sorted(early, key=lambda unit: unit.unit)
        ahead = [*islice(entries, max(0, units[-1].unit - self.reached))]
        marks = {storable(entry.key): entry.mark for entry in ahead}
        for unit in () if self._options.key else units:
            if unit.mark and marks.get(unit.key) != unit.mark:
                place = Place(part="unit", stage=self.stage, unit=unit.unit, key=unit.key)
                self._run.fail_at(place, SourceChanged(_MOVED))
        if missing := [unit for unit in units if unit.key not in marks and is_real(unit.key)]:
            ahead += islice(entries, _MOST_INSERTED)
            gone = {unit.key for unit in missing} - {storable(entry.key) for entry in ahead}
            self._gone += (unit for unit in missing if unit.key in gone)
            entries = (entry for entry in entries if storable(entry.key) not in gone)
        return InBlocks(chain(ahead, pieces_of(entries)))

    def _done_ahead(self, pending: Pending, seq: int) -> Settled:
        unit = self._early_in(seq)[pending.entry.key]
        is_other = (
            fit(unit.digest, pending.digest, may_vary=pending.keyed != BY_POSITION) == "other"
        )
        # A log of format 1 does not say how units were keyed, but outputs never change places.
        has_moved = unit.unit != pending.number and self.reference.startswith("outputs of ")
        if is_other or has_moved or unit.mark != pending.entry.mark:
            self._run.finish_and_save()
            self._run.tracker.move(pending.place, self._options, pending.entry.item)
            self._run.fail(SourceChanged(_MOVED), self._options)
        return unit.model_copy(update={"unit": pending.number, "mark": None})


def as_source(items: Iterable[Any], options: StageOptions, *, again: bool) -> Source[Any]:
    """Return a stage's items as a source with its keys. With `again`, it can be read twice."""
    source = items._unwatched() if isinstance(items, Source) else Positional(items, again=again)
    return source.keyed_by(options.key) if options.key else source


def _early_units(reader: LogReader, stage: str, seq: int) -> dict[str, Settled]:
    return {unit.key: unit for part in parts_of(reader.read(seq), stage) for unit in part.early}
