"""The map at which a redo begins: the original's units, of which only the chosen ones run.

The others are taken from the log and not from the source, which may no longer have them.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lazaretto.errors import SourceChanged
from lazaretto.evidence.masking import Masker, storable
from lazaretto.sources.base import BuiltIn, EarlierKeys, Source
from lazaretto.sources.entry import Entry
from lazaretto.sources.keys import first_key
from lazaretto.tasks.redo.inputs import is_as_it_was
from lazaretto.tasks.redo.original import REDONE, OldUnit
from lazaretto.tasks.redo.verdicts import Verdicts
from lazaretto.tasks.units.buffer import MERGED
from lazaretto.tasks.units.earlier_work import EarlierWork
from lazaretto.tasks.units.entries import read_from

_GONE = "The source has no item with this key now."
_RESTART = "`restart` runs the whole stage on the source as it is now."


class FirstStage:
    """The `RedoneStage` for the first map that has units to run again.

    With `is_trusted`, an operator has confirmed what cannot be checked about the source.
    """

    reads_twice = True

    def __init__(self, verdicts: Verdicts, *, has_key: bool, is_trusted: bool) -> None:
        self.first_key = verdicts.first_key
        self.verdicts = verdicts
        self.has_key = has_key
        self.is_trusted = is_trusted
        self.work: EarlierWork | None = None

    def wrap(self, source: Source[Any]) -> Source[Any]:
        return _Redone(source, self)

    def check(self) -> None:
        """Nothing that it reads has been redone."""


class _Redone(BuiltIn[Any]):
    """The units that the original had passed, and then those that it had not come to.

    A cursor has how many of the first kind are behind it, and the source's own cursor.
    """

    def __init__(self, source: Source[Any], stage: FirstStage) -> None:
        self._source = source
        self._stage = stage
        self._verdicts = stage.verdicts
        self._old = stage.verdicts.old
        # The entries of the units that are to run, and the source's cursor after the last passed.
        self._to_run: dict[str, Entry[Any]] | None = None
        self._cursor: Any = None
        self._mended: set[str] = set()

    @property
    def reference(self) -> str:
        return REDONE + self._source.reference

    def total(self) -> int | None:
        return self._old.passed if self._old.state.sealed else self._source.total()

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        return self.resume(cursor, lambda recent: (), changed=False)

    def read_changed(self, cursor: Any) -> Iterator[Entry[Any]]:
        return self.resume(cursor, lambda recent: (), changed=True)

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Any]]:
        is_in_rest = cursor and "passed" not in cursor
        if cursor and cursor["source"] and not (changed or is_in_rest):
            next(iter(self._source.read(cursor["source"])), None)  # It raises after a change.
        if self._to_run is None:
            self._to_run = self._look_through_source(checking=not (changed or is_in_rest))
        if is_in_rest:
            return self._rest(cursor["source"], earlier, changed=changed)
        return self._from_original(cursor["passed"] if cursor else 0, self._to_run)

    def _from_original(self, after: int, to_run: dict[str, Entry[Any]]) -> Iterator[Entry[Any]]:
        for unit in self._old.units(after, self._old.passed):
            entry = to_run.get(unit.key) or Entry(unit.key, None, None)
            inherited = self._verdicts.same(unit.key, unit.key, may_copy=True, unit=unit)
            if unit.key in self._mended or entry.key != unit.key:
                inherited = self._verdicts.other(entry.key, may_replace_one=False)
            is_gone = unit.key not in to_run and not (inherited.origin or inherited.stays_skipped)
            cursor = {"passed": unit.place, "source": self._cursor}
            fault = _GONE if is_gone else entry.fault
            yield replace(entry, cursor=cursor, fault=fault, mark=None, _inherited=inherited)
        if not self._old.state.sealed:
            yield from self._rest(None, lambda recent: (), changed=False)

    def _rest(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Any]]:
        source = self._source
        if isinstance(source, BuiltIn):
            return self._not_passed(source.resume(cursor, earlier, changed=changed))
        return self._not_passed(read_from(source, cursor, changed=changed))

    def _not_passed(self, entries: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
        taken = {entry.key for entry in (self._to_run or {}).values()}
        for entry in entries:
            unit = self._old.unit(key := storable(entry.key))
            if key not in taken and not (unit and unit.place <= self._old.passed):
                inherited = self._verdicts.same(key, key, may_copy=True, unit=unit)
                yield replace(entry, cursor={"source": entry.cursor}, _inherited=inherited)

    def _must_run(self, unit: OldUnit) -> bool:
        work = self._stage.work
        assert work
        if self._verdicts.is_chosen(unit):
            return True
        return unit.outcome == "done" and not work.can_copy(unit.output)

    def _look_through_source(self, *, checking: bool) -> dict[str, Entry[Any]]:
        old = self._old
        was = old.cursor.source
        if checking and was and was != MERGED and not self._source.resumes(was):
            now = Masker().text(self._source.reference)
            if not self._stage.is_trusted:
                raise SourceChanged(
                    f"The source was {was} in job {old.log.state.id}, and is now {now}. If it has "
                    f"the same items, `retry`. {_RESTART}"
                )
        wanted = {unit.key for unit in old.units(0, old.passed) if self._must_run(unit)}
        found = {}
        by_position = False
        for count, entry in enumerate(self._source.read(None), 1):
            by_position = entry.mark is not None and not self._stage.has_key
            if (key := storable(entry.key)) in wanted:
                found[key] = replace(entry, key=key)
            if by_position and count <= old.passed:
                self._cursor = entry.cursor
            elif by_position or len(found) == len(wanted):
                break
        if self._stage.has_key:
            found |= self._given_a_key(wanted - found.keys())
        if by_position and checking and old.done:
            seems_same = is_as_it_was(self._source, old.cursor)
            if not (seems_same and self._source._checks_all_before):
                self._check_only_mended(wanted, seems_same=seems_same)
        return found

    def _given_a_key(self, missing: set[str]) -> dict[str, Entry[Any]]:
        """A malformed or repeated row had no key. Once fixed it has one, at the same position."""
        keyless = (key for key in missing if key.startswith("#") or first_key(key) != key)
        wanted = {unit.place: unit.key for unit in filter(None, map(self._old.unit, keyless))}
        found = {}
        place = 0
        for entry in self._source.read(None) if wanted else ():
            known = self._old.unit(key := storable(entry.key))
            place = max(place + 1, known.place if known else 0)
            if not known and place in wanted:
                found[wanted[place]] = replace(entry, key=key)
        return found

    def _check_only_mended(self, to_run: set[str], *, seems_same: bool) -> None:
        """Keys are positions, so any other change would pair outputs with the wrong items."""
        old = self._old
        marks = old.marks(self._source)
        changed = f"The source may have changed since job {old.log.state.id}"
        count = 0
        confirmed = 0
        # Whether no unit that is to run comes after the last item that is known to be in its place.
        are_in_place = True
        for entry in self._source.read(None):
            count += 1
            known = marks.get(entry.key)
            are_in_place = known == entry.mark or (are_in_place and entry.key not in to_run)
            if entry.key in to_run:
                self._mended |= {entry.key} if known not in (None, entry.mark) else set()
            elif known not in (None, entry.mark):
                if self._verdicts.was_done(entry.key):
                    raise SourceChanged(f"{changed}: item {entry.key} has changed. {_RESTART}")
            elif known:
                confirmed += self._verdicts.was_done(entry.key)
        if count < old.passed or (old.state.sealed and count != old.passed and not seems_same):
            raise SourceChanged(
                f"{changed}: it had {old.passed} items, and has {count}. {_RESTART}"
            )
        copied = old.done - sum(map(self._verdicts.was_done, to_run))
        if confirmed < copied and not ((seems_same and are_in_place) or self._stage.is_trusted):
            raise SourceChanged(
                f"{changed}, and its checkpoints cannot tell which items differ. If only those of "
                f"the chosen units were changed, `retry`. {_RESTART}"
            )
