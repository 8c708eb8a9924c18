"""The units that a stage has still to settle."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model.events import Place, Settled
from lazaretto.model.parts import PlaceFailures, Stage
from lazaretto.sources.base import BuiltIn, Entry, Source
from lazaretto.sources.iterable import Positional
from lazaretto.sources.keys import as_repeat, first_key
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.rows import parts_of
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.hooks import REACHED
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import Origin
from lazaretto.tasks.units.repeats import Repeats, earlier_keys

GONE = "This unit cannot be found where it was in the source. Patch, supply or skip it."
_MOVED = (
    "A unit at this place was done ahead of its turn, and the item here is now another. Retry runs "
    "this one and all after it as they are now, those that were done ahead too."
)

_LONGEST_KEY = 2000
# How far past its old place a unit that was set aside is looked for.
_SEARCH = 10_000


@dataclass(slots=True)
class Pending:
    stage: str
    number: int
    entry: Entry[Any]
    # It has failed, or may be why something did: nothing else is to be under way or unsaved.
    alone: bool = False
    # It was set aside, and the cursor is past it.
    late: bool = False
    landmark: str | None = None
    # It was done ahead of its turn, by an earlier run.
    saved: Settled | None = None
    _place: Place | None = None

    @property
    def place(self) -> Place:
        if self._place is None:
            key, mark = self.entry.key, None if self.late else self.entry.mark
            self._place = Place(part="unit", stage=self.stage, unit=self.number, key=key, mark=mark)
        return self._place


class Feed(Origin):
    """First the units that were set aside and have been released, then those after the cursor.

    Whatever goes wrong in the source is charged to its position, not to a unit. A shard passes
    over the keys that are not `mine`.
    """

    def __init__(
        self,
        run: Run,
        stage: str,
        items: Iterable[Any],
        options: StageOptions,
        mine: Callable[[str], bool] | None = None,
    ) -> None:
        self._run, self.stage, self._items, self._options = run, stage, items, options
        self._known = known = run.state.stages.get(stage) or Stage(first=0, last=0)
        super().__init__(known.cursor.source, known.total)
        self.reached, self.position = known.cursor.unit, known.cursor.position
        self._failed_units, self._mine = run.state.failed_units(stage), mine
        self._early_in = lru_cache(32)(partial(_early_units, run.log.reader, stage))
        self._split = run.state.units_to_run_alone(stage)

    def notice(self) -> str:
        return self._items.notice(self.position) if isinstance(self._items, BuiltIn) else ""

    def __iter__(self) -> Iterator[Pending]:
        return chain.from_iterable(self._stretches())

    def _stretches(self) -> Iterator[Iterable[Pending]]:
        released = [each for each in self._failed_units if each.before and not each.fate]
        with self._in_source():
            source = self._open(again=bool(released))
            # First, so that a change is noticed before any unit is taken from the source.
            entries = self._resume(source)
            repeats = Repeats(self._run, self.stage, counting=self._counts_keys(source))
        for failed in released:
            with self._in_source():
                found = self._find(source, failed)
            yield [Pending(self.stage, failed.place.unit or 0, found, alone=True, late=True)]
        if self._options.key or not isinstance(source, Positional):
            entries = map(_checked, entries)
        if repeats.possible:
            entries = (repeats.checked(entry, self.reached + 1) for entry in entries)
        yield self._after_cursor(entries)

    def _after_cursor(self, entries: Iterator[Entry[Any]]) -> Iterator[Pending]:
        run, options, mine, counters = (
            self._run,
            self._options,
            self._mine,
            self._run.hooks.counters,
        )
        holes = {each.place.unit for each in self._failed_units}
        failed_keys, early = (
            {each.place.key for each in self._failed_units},
            dict(self._known.early),
        )
        in_bulk = options.shares_checkpoints or options.at_once > 1 or mine is not None
        in_bulk, after_hole = (
            in_bulk and self.reference not in ("step", "loop"),
            self.reached in holes,
        )
        split, stage = self._split or None, self.stage
        while True:
            number = self.reached + 1
            alone = (split is not None and number in split) or (
                run.careful and run.must_announce(options)
            )
            if alone or not in_bulk:
                with self._in_source(alone):
                    entry = next(entries, None)
            else:
                counters[REACHED] = number
                if not run.counting:
                    run.count_from(self.stage, number, self.total, options)
                try:
                    entry = next(entries, None)
                except BaseException:
                    with self._in_source(alone=True):
                        raise
            if entry is None:
                return
            self.reached, self.position = number, entry.cursor
            if self.total and number > self.total:
                self.total = number
            if mine and not mine(entry.key):
                continue
            pending = Pending(stage, number, entry, alone)
            if after_hole or entry.fault or entry.key in failed_keys:
                pending.alone, pending.landmark = True, entry.mark if after_hole else None
                after_hole = entry.key in failed_keys
            if early and entry.key in early:
                pending.saved = self._done_ahead(pending, early.pop(entry.key))
            yield pending

    def _resume(self, source: Source[Any]) -> Iterator[Entry[Any]]:
        changed = self._known.misaligned
        if isinstance(source, BuiltIn) and (source.can_move or not self._known.cursor.skip):
            earlier = partial(earlier_keys, self._run, self.stage)
            changed = changed and self.position is not None
            return iter(source.resume(self.position, earlier, changed=changed))
        entries = self._read(source, self.position, changed=changed)
        self._pass_inherited(entries)
        return entries

    def _pass_inherited(self, entries: Iterator[Entry[Any]]) -> None:
        """A fork may begin between two of the cursors that its original had saved."""
        cursor, key = self._known.cursor, None
        for entry in map(_checked, islice(entries, cursor.skip)):
            self.position, key = entry.cursor, entry.key
        if cursor.skip and key != cursor.key and not self._known.misaligned:
            raise SourceChanged(
                f"Unit {cursor.unit} had the key {cursor.key!r}, and now has {key!r}."
            )

    def _done_ahead(self, pending: Pending, seq: int) -> Settled:
        unit = self._early_in(seq)[pending.entry.key]
        if unit.mark != pending.entry.mark:
            self._run.wind_up()
            with self._run.at(pending.place, self._options, pending.entry.item):
                raise SourceChanged(_MOVED)
        return unit.model_copy(update={"unit": pending.number, "mark": pending.landmark})

    def first_entries(self, count: int) -> list[Entry[Any]]:
        """Only a look: none of them is settled."""
        with self._in_source():
            entries = map(_checked, self._open(again=False).read(None))
            return [replace(entry, item=None) for entry in islice(entries, count)]

    def _counts_keys(self, source: Source[Any]) -> bool:
        """An iterable is read from its start each time, and so counts its own."""
        return bool(self._options.key) and not isinstance(source, Positional)

    def _in_source(self, alone: bool = False) -> AbstractContextManager[None]:
        if alone:
            self._run.wind_up()
        self._run.show_progress(self.stage, self.total)
        place = Place(part="source", stage=self.stage, unit=self.reached + 1)
        return self._run.at(place, self._options)

    def _open(self, *, again: bool) -> Source[Any]:
        items, key, was = self._items, self._options.key, self.reference
        source = items if isinstance(items, Source) else Positional(items, again=again)
        source = source.keyed_by(key) if key else source
        reference = Masker().text(source.reference)
        if was and not source.resumes(was):
            same_kind = was.split()[0] == reference.split()[0]
            if not (self._known.misaligned and same_kind):
                raise SourceChanged(f"The source was {was}, and is now {reference}.")
        self.reference = reference
        if self.total is None:
            self.total = source.total()
        return source

    def _read(self, source: Source[Any], position: Any, *, changed: bool) -> Iterator[Entry[Any]]:
        return iter(
            source.read_changed(position)
            if changed and position is not None
            else source.read(position)
        )

    def _find(self, source: Source[Any], failed: PlaceFailures) -> Entry[Any]:
        assert failed.before and failed.place.key is not None
        key = failed.place.key
        entries = self._read(source, failed.before.position, changed=self._known.accepted)
        entries = islice(entries, failed.before.skip, None)
        nearby, gone = map(_checked, islice(entries, _SEARCH)), Entry(key, None, 0, fault=GONE)
        # A shard's cursor may have stopped short of other shards' units.
        between = max(0, (failed.place.unit or 0) - failed.before.unit - 1) if failed.mark else 0
        first = next(islice(nearby, between, None), gone)
        if first.mark is None:
            found = next(
                (e for e in chain([first], nearby) if e.key in (key, first_key(key))), gone
            )
        else:
            found = first if first.mark == failed.mark or self._mended(failed, nearby) else gone
        if found is gone and isinstance(source, BuiltIn) and source.can_move:
            found = next((e for e in map(_checked, source.read(None)) if e.key == key), gone)
        return (
            as_repeat(found, key) if key != found.key == first_key(key) else replace(found, key=key)
        )

    def _mended(self, failed: PlaceFailures, following: Iterator[Entry[Any]]) -> bool:
        """Whether an item that differs stands between the neighbours of the old one."""
        if failed.landmark:
            distance, mark = failed.landmark
            return [entry.mark for entry in islice(following, distance - 1, distance)] == [mark]
        return sum(1 for _ in following) == self.reached - (failed.place.unit or 0)


def _early_units(reader: LogReader, stage: str, seq: int) -> dict[str, Settled]:
    return {unit.key: unit for part in parts_of(reader.read(seq), stage) for unit in part.early}


def _checked(entry: Entry[Any]) -> Entry[Any]:
    """With its key fit to store, and its cursor as a resume would see it."""
    if not isinstance(entry, Entry) or not isinstance(entry.key, str) or entry.cursor is None:
        raise UsageError("A source must yield Entry(key, item, cursor), with a text key.")
    if len(entry.key) > _LONGEST_KEY:
        raise UsageError(f"A key may have {_LONGEST_KEY} characters; this has {len(entry.key)}.")
    try:
        position = from_json(to_json(entry.cursor))
    except PydanticSerializationError:
        position = None
    if position != entry.cursor:
        raise UsageError("A source's cursor must be JSON data: text, numbers, lists and dicts.")
    return Entry(storable(entry.key), entry.item, position, entry.fault, entry.due, entry.mark)
